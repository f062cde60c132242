#include "daemon/commands/operations.h"

#include "base/host.h"
#include "cli/print.h"
#include "config/config.h"
#include "device/open.h"
#include "device/self_test/model_cases.h"
#include "device/self_test/oracle.h"
#include "lm/lm.h"
#include "lm/model/parameters.h"

/* Resolves each "auto" as a new run on this device would. */
static mu_model_shapes shapes_of(const mu_config *config, const mu_device *device)
{
    const mu_settings *settings = &config->settings;
    const mu_transformer_config model = mu_transformer_config_bind(config->model_values);
    mu_dtype dtype = settings->train.dtype, momentum_dtype = settings->momentum_dtype;
    if (dtype == MU_AUTO_DTYPE)
        dtype = device->is_host ? MU_FP32 : MU_BF16;
    if (momentum_dtype == MU_AUTO_DTYPE)
        momentum_dtype = dtype == MU_BF16 ? MU_BF16 : MU_FP32;
    bool fused = settings->train.attention != MU_ATTENTION_UNFUSED &&
                 mu_attention_can_fuse(dtype, model.head_dim);
    int indices[MU_LAYER_PARTS];
    mu_transformer_layer_indices(&model, indices);
    return (mu_model_shapes){
        .dtype = dtype,
        .momentum_dtype = momentum_dtype,
        .attention = {.samples =
                          mu_min(settings->train.micro_batch_size, settings->train.batch_size),
                      .seq_len = settings->data.seq_len,
                      .heads = model.heads,
                      .kv_heads = model.kv_heads,
                      .head_dim = model.head_dim},
        .method = fused ? MU_ATTENTION_FUSED : MU_ATTENTION_UNFUSED,
        .layers = model.layers,
        .hidden = model.hidden_size,
        .intermediate = model.intermediate_size,
        .vocabulary = model.vocab_size,
        .logit_rows = device->logit_rows,
        .qkv_bias = indices[MU_LAYER_Q_BIAS] != MU_ABSENT,
        .qk_norm = indices[MU_LAYER_Q_NORM] != MU_ABSENT,
    };
}

typedef struct {
    mu_device *device;
    mu_oracle oracle;
    mu_model_shapes model;
    const mu_model_case *which;
} bench;

static void run_once(mu_test_case *test, const void *context)
{
    const bench *b = context;
    mu_model_case_execute(b->which, &b->model, test, MU_CASE_ONCE);
}

static bool test_case(const bench *b, mu_error *error)
{
    double worst = 0;
    mu_test_case test = {.device = b->device, .dtype = b->model.dtype};
    bool ok = mu_oracle_check(&b->oracle, &test, run_once, b, &worst, error);
    if (ok)
        printf("%-30s ok, within %.0f%% of the tolerance\n", b->which->name.text, 100 * worst);
    else
        mu_print_line(stdout, "%-30s FAILED: %s", b->which->name.text, error->text);
    return ok;
}

static bool time_case(const bench *b, mu_error *error)
{
    mu_test_case test = {.device = b->device, .dtype = b->model.dtype, .pool = b->oracle.pool};
    mu_operation_cost cost = mu_model_case_execute(b->which, &b->model, &test, MU_CASE_TIMED);
    mu_test_free(&test);
    if (test.failure.code != MU_OK) {
        *error = test.failure;
        return false;
    }
    printf("{\"name\": \"%s\", \"calls\": %" PRId64
           ", \"flops\": %.0f, \"bytes\": %.0f, \"seconds\": %.4g}\n",
           b->which->name.text, b->which->calls, cost.flops, cost.bytes, cost.seconds);
    return true;
}

/* Goes on after a failure, so that one use of a GPU finds the faults of all operations. */
static bool run_cases(bench *b, bool (*run)(const bench *, mu_error *), mu_error *error)
{
    mu_model_cases cases;
    mu_model_cases_list(&cases, &b->model);
    bool ok = true, usable = true;
    for (int i = 0; usable && i < cases.count; i++) {
        mu_error fault;
        b->which = &cases.items[i];
        if (!run(b, &fault) && ok) {
            *error = fault;
            ok = mu_fail_within(error, "%s fails in %s", b->device->name.text, b->which->name.text);
        }
        fflush(stdout);
        usable = b->device->ops->finish(b->device, ok ? error : &fault);
    }
    return ok && usable;
}

static bool run_on_device(const mu_options *options, const mu_config *config, mu_error *error)
{
    const mu_settings *settings = &config->settings;
    int threads = settings->train.threads ? (int)settings->train.threads : mu_host_cpus();
    /* A test must not pass because "auto" found no GPU, and the CPU agrees with itself. */
    bool needs_gpu = options->test_operations && strcmp(settings->device, "auto") == 0;
    bench b = {.device = mu_device_open(needs_gpu ? "cuda" : settings->device, 0, threads, error)};
    if (!b.device)
        return false;
    b.device->timeout = settings->train.hang_seconds;
    b.model = shapes_of(config, b.device);
    if (options->test_operations)
        mu_print_line(stdout, "%s (%s), in %s", b.device->name.text, b.device->kind.text,
                      mu_dtype_name(b.model.dtype));
    bool ok = mu_oracle_open(&b.oracle, threads, error) &&
              run_cases(&b, options->test_operations ? test_case : time_case, error);
    mu_oracle_close(&b.oracle);
    mu_device_close(b.device);
    return ok;
}

bool mu_operations_run(const mu_options *options, const mu_comm *comm, mu_error *error)
{
    if (comm->world_size > 1)
        return mu_fail(error, MU_CONFIG,
                       "operations are tested and timed on one rank; use no launcher");
    json_t *given = mu_config_read(options->config, options->set, error);
    if (!given)
        return false;
    mu_config config;
    bool ok = mu_config_parse(&config, &mu_language_model, given,
                              mu_path_parent(options->config).text, error) ||
              mu_fail_within(error, "%s", options->config);
    ok = ok && run_on_device(options, &config, error);
    mu_config_free(&config);
    json_decref(given);
    return ok;
}
