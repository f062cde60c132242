#include "comm/mpi.h"

#include "base/common.h"
#include "base/yield.h"

#include <limits.h>
#include <mpi.h>
#include <string.h>

enum { ALARM_TAG = MU_CHANNELS }; /* a transfer's tag is its channel */

typedef struct {
    MPI_Request *requests;
    int count, capacity;
} request_list;

typedef struct {
    mu_comm comm;
    MPI_Comm world; /* a copy of MPI's, so that no message meets one of the program's own */
    bool owns_mpi;  /* false if the program had initialized it */
    request_list channels[MU_CHANNELS];
    mu_error alarm; /* stays until it is sent */
} mpi_comm;

static MPI_Comm world_of(const mu_comm *comm)
{
    return ((const mpi_comm *)comm)->world;
}

static bool check(mu_comm *comm, int result, const char *call)
{
    if (result != MPI_SUCCESS && comm->failure.code == MU_OK) {
        char text[MPI_MAX_ERROR_STRING];
        int length;
        MPI_Error_string(result, text, &length);
        mu_error_set(&comm->failure, MU_INTERRUPTED, "%s failed on rank %d: %s", call, comm->rank,
                     text);
    }
    return result == MPI_SUCCESS;
}

/* Makes the call unless an earlier one failed. */
#define CALL(comm, function, ...) \
    ((comm)->failure.code == MU_OK && check(comm, function(__VA_ARGS__), #function))

/* MPI's own waits spin for ever. This one gives way to other ranks, and naps if it takes long. */
static void complete(mu_comm *comm, MPI_Request *requests, int count)
{
    const double timeout = 0.002;
    double began = mu_now();
    int done = 0;
    comm->waiting = true;
    while (CALL(comm, MPI_Testall, count, requests, &done, MPI_STATUSES_IGNORE) && !done) {
        if (comm->ops->while_waiting)
            comm->ops->while_waiting(comm);
        double waited = mu_now() - began;
        if (waited >= timeout || !mu_try_yield())
            nanosleep(&(struct timespec){.tv_nsec = waited < 10 * timeout ? 20000 : 500000}, NULL);
    }
    comm->waiting = false;
    comm->waited += mu_now() - began;
}

static void all_reduce(mu_comm *comm, int64_t *values, int count)
{
    MPI_Request request;
    if (CALL(comm, MPI_Iallreduce, MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_SUM,
             world_of(comm), &request))
        complete(comm, &request, 1);
}

static void all_gather_v(mu_comm *comm, const void *mine, void *all, const int64_t *sizes)
{
    int *counts = mu_allocate(2 * (int64_t)comm->world_size, sizeof *counts, &comm->failure);
    if (!counts)
        return;
    int *offsets = counts + comm->world_size;
    int64_t total = 0;
    for (int rank = 0; rank < comm->world_size; total += sizes[rank++]) {
        counts[rank] = (int)sizes[rank];
        offsets[rank] = (int)total;
    }
    if (total > INT_MAX)
        mu_error_set(&comm->failure, MU_FAILED, "a control message is over 2 GiB");
    MPI_Request request;
    if (CALL(comm, MPI_Iallgatherv, mine, counts[comm->rank], MPI_BYTE, all, counts, offsets,
             MPI_BYTE, world_of(comm), &request))
        complete(comm, &request, 1);
    free(counts);
}

static MPI_Request *next_request(mu_comm *comm, request_list *list)
{
    if (list->count == list->capacity) {
        int capacity = 2 * list->capacity + 64;
        MPI_Request *requests = realloc(list->requests, (size_t)capacity * sizeof(MPI_Request));
        if (!requests) {
            mu_error_set(&comm->failure, MU_FAILED, "out of memory for MPI requests");
            return NULL;
        }
        list->requests = requests;
        list->capacity = capacity;
    }
    return &list->requests[list->count++];
}

/* MPI counts in int, so a long transfer goes in pieces. */
static void post(mu_comm *comm, mu_channel channel, mu_transfer transfer)
{
    for (int64_t at = 0; at < transfer.bytes; at += MU_GIB) {
        char *data = (char *)transfer.data + at;
        int bytes = (int)mu_min(transfer.bytes - at, MU_GIB);
        MPI_Request *request = next_request(comm, &((mpi_comm *)comm)->channels[channel]);
        bool posted = transfer.sends ? CALL(comm, MPI_Isend, data, bytes, MPI_BYTE, transfer.peer,
                                            (int)channel, world_of(comm), request)
                                     : CALL(comm, MPI_Irecv, data, bytes, MPI_BYTE, transfer.peer,
                                            (int)channel, world_of(comm), request);
        if (!posted)
            return;
    }
}

/* A transfer in host memory starts when it is posted. */
static void start(mu_comm *comm, mu_channel channel)
{
}

static void wait_for(mu_comm *comm, mu_channel channel)
{
    request_list *list = &((mpi_comm *)comm)->channels[channel];
    if (list->count > 0)
        complete(comm, list->requests, list->count);
    list->count = 0;
}

static void raise_alarm(mu_comm *comm, const mu_error *cause)
{
    mu_error *alarm = &((mpi_comm *)comm)->alarm;
    mu_error_set(alarm, cause->code, "rank %d: %s", comm->rank, cause->text);
    for (int peer = 0; peer < comm->world_size; peer++) {
        MPI_Request request;
        if (peer != comm->rank && CALL(comm, MPI_Isend, alarm, sizeof *alarm, MPI_BYTE, peer,
                                       ALARM_TAG, world_of(comm), &request))
            MPI_Request_free(&request);
    }
}

static bool hear_alarm(mu_comm *comm, mu_error *cause)
{
    int found = 0;
    MPI_Status status;
    return CALL(comm, MPI_Iprobe, MPI_ANY_SOURCE, ALARM_TAG, world_of(comm), &found, &status) &&
           found &&
           CALL(comm, MPI_Recv, cause, sizeof *cause, MPI_BYTE, status.MPI_SOURCE, ALARM_TAG,
                world_of(comm), MPI_STATUS_IGNORE);
}

bool mu_mpi_launched(void)
{
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
}

static bool find_topology(mu_comm *comm)
{
    MPI_Comm node;
    if (!CALL(comm, MPI_Comm_dup, MPI_COMM_WORLD, &((mpi_comm *)comm)->world) ||
        !CALL(comm, MPI_Comm_set_errhandler, world_of(comm), MPI_ERRORS_RETURN) ||
        !CALL(comm, MPI_Comm_rank, world_of(comm), &comm->rank) ||
        !CALL(comm, MPI_Comm_size, world_of(comm), &comm->world_size) ||
        !CALL(comm, MPI_Comm_split_type, world_of(comm), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL,
              &node) ||
        !CALL(comm, MPI_Comm_rank, node, &comm->local_rank) ||
        !CALL(comm, MPI_Comm_size, node, &comm->local_world_size) ||
        !CALL(comm, MPI_Comm_free, &node))
        return false;
    int64_t nodes = comm->local_rank == 0;
    all_reduce(comm, &nodes, 1);
    comm->nodes = (int)nodes;
    return comm->failure.code == MU_OK;
}

mu_comm *mu_mpi_open(mu_error *error)
{
    static const mu_comm_ops ops = {.all_reduce = all_reduce,
                                    .all_gather_v = all_gather_v,
                                    .post = post,
                                    .start = start,
                                    .wait = wait_for,
                                    .raise_alarm = raise_alarm,
                                    .hear_alarm = hear_alarm};
    mpi_comm *self = mu_allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    self->comm.ops = &ops;
    int initialized = 0, provided;
    MPI_Initialized(&initialized);
    self->owns_mpi = !initialized;
    if ((initialized ||
         CALL(&self->comm, MPI_Init_thread, NULL, NULL, MPI_THREAD_FUNNELED, &provided)) &&
        find_topology(&self->comm))
        return &self->comm;
    *error = self->comm.failure;
    free(self);
    return NULL;
}

void mu_mpi_close(mu_comm *comm)
{
    int64_t barrier = 0;
    if (((mpi_comm *)comm)->owns_mpi) {
        all_reduce(comm, &barrier, 1);
        if (comm->failure.code == MU_OK)
            MPI_Finalize();
    }
    for (int channel = 0; channel < MU_CHANNELS; channel++)
        free(((mpi_comm *)comm)->channels[channel].requests);
    free(comm);
}

mu_text mu_mpi_library(void)
{
    char text[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    MPI_Get_library_version(text, &(int){0});
    return mu_text_of("%.*s", (int)strcspn(text, ",\n"), text);
}
