#include "optim/muon.h"

#include "base/c_locale.h"
#include "base/json.h"
#include "optim/numbers.h"

#include <strings.h>

/* From Amsel, Persson, Musco and Gower, "The Polar Express", with its safety factor. */
static const char polar_express[] =
    "[[8.156554524902461, -22.48329292557795, 15.878769915207462],"
    "[4.042929935166739, -2.808917465908714, 0.5000178451051316],"
    "[3.8916678022926607, -2.772484153217685, 0.5060648178503393],"
    "[3.285753657755655, -2.3681294933425376, 0.46449024233003106],"
    "[2.3465413258596377, -1.7097828382687081, 0.42323551169305323]]";

static json_t *canonical_coefficients(json_t *value, mu_error *error)
{
    MU_USE_C_LOCALE();
    const double limit = 1e6;
    if (json_is_string(value) && strcasecmp(json_string_value(value), "polar_express") == 0)
        return mu_json_from(polar_express);
    json_t *single = mu_numbers_canonical(value, 3, -limit, limit);
    if (single)
        return json_pack("[o]", single);
    json_t *table = json_array();
    size_t rows = json_array_size(value);
    for (size_t i = 0; i < rows && i < MU_MAX_NS_STEPS; i++)
        json_array_append_new(table,
                              mu_numbers_canonical(json_array_get(value, i), 3, -limit, limit));
    if (rows > 0 && json_array_size(table) == rows)
        return table;
    json_decref(table);
    mu_error_set(error, MU_CONFIG, "\"polar_express\" or a list of up to %d rows [a, b, c]",
                 MU_MAX_NS_STEPS);
    return NULL;
}

static void bind_coefficients(const json_t *table, void *field)
{
    double(*rows)[3] = field;
    size_t last = json_array_size(table) - 1;
    for (size_t i = 0; i < MU_MAX_NS_STEPS; i++)
        mu_numbers_bind(json_array_get(table, i < last ? i : last), rows[i]);
}

#define ROW_SCHEMA MU_NUMBERS_SCHEMA(3, "")
#define COEFFICIENTS_SCHEMA                                    \
    "{\"anyOf\": [{\"const\": \"polar_express\"}, " ROW_SCHEMA \
    ", {\"type\": \"array\", \"minItems\": 1, \"items\": " ROW_SCHEMA "}]}"
#define FIELD(name) offsetof(mu_muon_settings, name)

static const mu_key keys[] = {
    {"lr", MU_KEY_NUMBER, FIELD(lr), "0.02", MU_RULE_TUNING, .max = 1e38,
     .help = "the learning rate"},
    {"momentum", MU_KEY_NUMBER, FIELD(momentum), "0.95", MU_RULE_TUNING, .max = 0.999999,
     .help = "the decay of the gradient's average"},
    {"momentum_start", MU_KEY_NUMBER, FIELD(momentum_start), "0.85", MU_RULE_TUNING,
     .max = 0.999999, .help = "the momentum at the start of its warm-up"},
    {"momentum_warmup_steps", MU_KEY_INTEGER, FIELD(momentum_warmup_steps), "0", MU_RULE_TUNING,
     .max = 1e10, .help = "updates over which momentum_start becomes momentum; 0 is off"},
    {"nesterov", MU_KEY_BOOL, FIELD(nesterov), "true", MU_RULE_ALGORITHM,
     .help = "whether the update looks ahead"},
    {"weight_decay", MU_KEY_NUMBER, FIELD(weight_decay), "0", MU_RULE_TUNING, .max = 1e6,
     .help = "decoupled weight decay"},
    {"cautious_decay", MU_KEY_BOOL, FIELD(cautious_decay), "false", MU_RULE_TUNING,
     .help = "decay only the weights that the update also moves towards zero"},
    {"normuon_beta", MU_KEY_NUMBER, FIELD(normuon_beta), "0", MU_RULE_ALGORITHM, .max = 0.999999,
     .help = "the decay of NorMuon's second moment; 0 is off"},
    {"eps", MU_KEY_NUMBER, FIELD(ns.eps), "1e-15", MU_RULE_TUNING, .min = 1e-37, .max = 1,
     .help = "the least norm that a block is divided by"},
    {"ns_steps", MU_KEY_INTEGER, FIELD(ns.steps), "5", MU_RULE_ALGORITHM, .min = 1,
     .max = MU_MAX_NS_STEPS, .help = "Newton-Schulz iterations"},
    {"ns_coefficients", MU_KEY_CUSTOM, FIELD(ns.coefficients), "[[3.4445, -4.775, 2.0315]]",
     MU_RULE_ALGORITHM, .canonical = canonical_coefficients, .bind = bind_coefficients,
     .schema = COEFFICIENTS_SCHEMA, .help = "a row per iteration, of which the last repeats"},
    {"ns_method", MU_KEY_CHOICE, FIELD(ns.method), "\"gram\"", MU_RULE_ALGORITHM,
     MU_CHOICES("standard", "gram"),
     .help = "the form of the iteration; gram needs fewer operations"},
    {"adjust_lr", MU_KEY_CHOICE, FIELD(ns.adjust_lr), "\"original\"", MU_RULE_ALGORITHM,
     MU_CHOICES("original", "match_rms_adamw", "spectral_unclamped"),
     .help = "how a block's shape scales its update"},
    {"orthogonalize", MU_KEY_CHOICE, FIELD(orthogonalize), "\"exact\"", MU_RULE_ALGORITHM,
     MU_CHOICES("exact", "local", "per_head"),
     .help = "whole matrices, blocks of rows, or attention heads"},
    {"blocks", MU_KEY_INTEGER, FIELD(blocks), MU_OPTIONAL, MU_RULE_ALGORITHM, .min = 1,
     .max = MU_MAX_RANKS,
     .help = "blocks per matrix under local; by default the run's first rank count"},
    {0},
};

static const mu_legacy_default legacy_defaults[] = {
    {"orthogonalize", "\"local\""}, {"blocks", NULL},
    {"ns_method", "\"standard\""},  {"momentum_start", "0.85"},
    {"momentum_warmup_steps", "0"}, {"cautious_decay", "false"},
    {"normuon_beta", "0.0"},        {0},
};

static mu_muon_settings settings_of(const json_t *group)
{
    mu_muon_settings settings;
    mu_keys_bind(keys, (json_t *)group, &settings);
    return settings;
}

/* `blocks` is saved as the world size under "local" unless it is set, and else as 1. */
static void settle(json_t *group, int64_t world_size)
{
    mu_muon_settings settings = settings_of(group);
    if (settings.orthogonalize != MU_LOCAL)
        json_object_set_new(group, "blocks", json_integer(1));
    else if (!settings.blocks)
        json_object_set_new(group, "blocks", json_integer(world_size));
}

static const char *derived_key(const json_t *group)
{
    return settings_of(group).orthogonalize != MU_LOCAL ? "blocks" : NULL;
}

static bool is_matrix(const mu_parameter *parameter)
{
    return !mu_parameter_is_vector(parameter);
}

static bool uses_normuon(const void *settings)
{
    return ((const mu_muon_settings *)settings)->normuon_beta > 0;
}

enum { MOMENTUM, SECOND_MOMENT };

static const mu_state_spec states[] = {
    [MOMENTUM] = {"momentum", MU_PER_ELEMENT, MU_SHARDED_MOMENTUM},
    [SECOND_MOMENT] = {"second_moment", MU_PER_BLOCK_LINE, MU_REPLICATED, .is_kept = uses_normuon},
    {0},
};

/* For the update that has `earlier` ones before it. */
static double momentum_at(const mu_muon_settings *settings, int64_t earlier)
{
    if (earlier >= settings->momentum_warmup_steps)
        return settings->momentum;
    double progress = (double)earlier / (double)settings->momentum_warmup_steps;
    return settings->momentum_start + (settings->momentum - settings->momentum_start) * progress;
}

/* Replaces the gradient with the direction to orthogonalise. */
static void advance_momentum(const mu_shard_update *update)
{
    const mu_muon_settings *settings = update->settings;
    double beta = momentum_at(settings, update->updates - 1);
    mu_momentum_step step = {
        .gradient_scale = (float)update->gradient_scale,
        .beta = (float)beta,
        .rest = (float)(1 - beta),
        .nesterov = settings->nesterov,
    };
    update->device->ops->momentum(update->device, update->states[MOMENTUM], update->gradient, &step,
                                  update->rows.count * update->columns);
}

static int64_t block_height(const void *settings, const mu_parameter *parameter)
{
    const mu_muon_settings *muon = settings;
    if (muon->orthogonalize == MU_PER_HEAD && parameter->row_blocks.head)
        return parameter->row_blocks.head;
    return mu_divide_up(mu_parameter_matrix_rows(parameter), muon->blocks);
}

static double block_cost(const void *settings, int64_t rows, int64_t columns)
{
    return mu_ns_cost(&((const mu_muon_settings *)settings)->ns, rows, columns);
}

typedef struct {
    mu_ns_workspace ns;
    double *squares; /* NorMuon's, of each line */
    float *factors;
} muon_workspace;

static void take_workspace(void *workspace, mu_memory *memory, mu_dtype run_dtype,
                           mu_block_extent extent)
{
    int64_t lines = mu_max(extent.rows, extent.columns);
    muon_workspace *work = workspace;
    work->ns = mu_ns_take_memory(memory, mu_ns_dtype(memory->device, run_dtype), extent);
    work->squares =
        mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE, lines * (int64_t)sizeof(double));
    work->factors = mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, lines).data;
}

static void normalize_lines(const mu_block_update *block)
{
    const mu_muon_settings *settings = block->settings;
    const muon_workspace *work = block->workspace;
    mu_device *device = block->device;
    int64_t rows = block->rows, columns = block->columns;
    if (rows >= columns)
        device->ops->row_squares(device, work->squares, block->values, rows, columns);
    else
        device->ops->column_squares(device, work->squares, block->values, rows, columns);
    mu_normuon_step step = {settings->normuon_beta, mu_ns_scale(&settings->ns, rows, columns)};
    device->ops->normuon(device, block->values, block->states[SECOND_MOMENT], work->squares,
                         work->factors, &step, rows, columns);
}

static void orthogonalize(const mu_block_update *block)
{
    const mu_muon_settings *settings = block->settings;
    mu_ns_workspace work = ((const muon_workspace *)block->workspace)->ns;
    mu_newton_schulz(block->device, &settings->ns, block->values, block->rows, block->columns,
                     work);
    if (block->residuals)
        mu_ns_residuals(block, &settings->ns, work);
    if (uses_normuon(settings))
        normalize_lines(block);
}

static void apply_direction(const mu_shard_update *update)
{
    const mu_muon_settings *settings = update->settings;
    double lr = settings->lr * update->lr_factor;
    mu_descent_step step = {.lr = (float)lr,
                            .decay = (float)(1 - lr * settings->weight_decay),
                            .cautious = settings->cautious_decay};
    update->device->ops->descend(update->device, update->weights, update->gradient, &step,
                                 update->rows.count * update->columns);
}

static const mu_block_ops block_ops = {
    .height = block_height,
    .cost = block_cost,
    .workspace_size = sizeof(muon_workspace),
    .take_workspace = take_workspace,
    .transform = orthogonalize,
    .orthogonalizes = true,
};

const mu_algorithm mu_muon = {
    .name = "muon",
    .title = "Muon",
    .keys = keys,
    .settings_size = sizeof(mu_muon_settings),
    .legacy_defaults = legacy_defaults,
    .settle = settle,
    .derived_key = derived_key,
    .accepts = is_matrix,
    .accepted = "matrices",
    .states = states,
    .prepare = advance_momentum,
    .blocks = &block_ops,
    .apply = apply_direction,
};
