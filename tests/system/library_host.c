/* A program around libmuon, with signal handlers and perhaps MPI of its own. */
#include <mpi.h>
#include <muon.h>

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                               \
    do {                                                                               \
        if (!(condition)) {                                                            \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, muon_error()); \
            exit(3);                                                                   \
        }                                                                              \
    } while (0)

#define REFUSED(call, words) CHECK(!(call) && strstr(muon_error(), words))

static float weights[2][3] = {{1, 2, 3}, {4, 5, 6}}, loaded[2][3];
static const int64_t shape[] = {2, 3};
static muon_tensor *tensor;
static enum { RAISE, FAIL, NEST } behaviour;

static void on_signal(int number)
{
    (void)number;
}

static double loss(muon_batch *batch, void *model)
{
    CHECK(muon_batch_get(batch, (muon_batch_property)99) == -1);
    if (behaviour == RAISE)
        raise(SIGTERM);
    if (behaviour == FAIL)
        muon_batch_set_gradient(batch, NULL, weights);
    if (behaviour == NEST)
        CHECK(muon_run(model, 0, NULL) == 1);
    muon_batch_set_gradient(batch, tensor, weights);
    return 1;
}

static void *place(const char *name, muon_dtype dtype, int dimensions, const int64_t *sizes,
                   void *count)
{
    CHECK(dtype == MUON_FLOAT32 && dimensions == 2 && memcmp(sizes, shape, sizeof shape) == 0);
    ++*(int *)count;
    return strcmp(name, "tied") == 0 ? loaded : NULL;
}

static muon_tensor *add(muon_model *model, const char *name, muon_role role, void *data)
{
    return muon_model_add(model, name, role, MUON_FLOAT32, 2, shape, data);
}

static muon_model *declare(int argc, char **argv)
{
    REFUSED(muon_model_create("gpu", NULL), "cuda:N");
    muon_model *model = muon_model_create("cpu", NULL);
    CHECK(muon_run(model, argc, argv) == 78 && muon_run(NULL, argc, argv) == 78);
    CHECK((tensor = add(model, "weights", MUON_MATRIX, weights)));
    CHECK(add(model, "tied", MUON_MATRIX, weights) == tensor);
    REFUSED(add(model, "weights", MUON_MATRIX, loaded), "has this name");
    REFUSED(add(model, "part", MUON_MATRIX, weights[1]), "shares memory with weights");
    REFUSED(add(model, "flat", MUON_STACK, loaded), "3 to 16 dimensions");
    REFUSED(add(model, "\xff", MUON_MATRIX, loaded), "UTF-8");
    REFUSED(add(model, "odd", (muon_role)99, loaded), "unknown");
    REFUSED(add(model, "absent", MUON_MATRIX, NULL), "no memory");
    CHECK(muon_model_set_loss(model, MUON_TRAINING, 0, loss, model) == -1);
    CHECK(muon_model_set_loss(model, MUON_TRAINING, 50, loss, model) == 0);
    return model;
}

static void check_handlers(void)
{
    static const int taken[] = {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGPIPE, SIGXFSZ};
    struct sigaction action;
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    CHECK(!sigismember(&blocked, SIGCONT));
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++) {
        sigaction(taken[i], NULL, &action);
        CHECK(action.sa_handler == on_signal);
    }
}

/* The last argument is the run's folder. */
int main(int argc, char **argv)
{
    if (getenv("HOST_USES_MPI"))
        MPI_Init(&argc, &argv);
    for (int number = 1; number <= SIGXFSZ; number++) {
        if (number != SIGSEGV && number != SIGABRT && number != SIGCHLD)
            signal(number, on_signal);
    }
    muon_model *model = declare(argc, argv);
    cpu_set_t before, after;
    CHECK(sched_getaffinity(0, sizeof before, &before) == 0);
    static const int statuses[] = {[RAISE] = 75, [FAIL] = 1, [NEST] = 0};
    for (behaviour = RAISE; behaviour <= NEST; behaviour++) {
        CHECK(muon_run(model, argc, argv) == statuses[behaviour]);
        check_handlers();
        CHECK(sched_getaffinity(0, sizeof after, &after) == 0 && CPU_EQUAL(&before, &after));
    }
    int count = 0;
    CHECK(muon_load(argv[argc - 1], place, &count) == 0 && count == 2);
    for (int i = 0; i < 6; i++)
        CHECK(loaded[i / 3][i % 3] == weights[i / 3][i % 3] && weights[i / 3][i % 3] != i + 1.0);
    muon_model_destroy(model);
    if (getenv("HOST_USES_MPI"))
        CHECK(MPI_Finalize() == MPI_SUCCESS);
    return 0;
}
