#include "config/settings.h"

#include "base/c_locale.h"
#include "base/text.h"
#include "config/data_list.h"

#include <ctype.h>
#include <fnmatch.h>

#define FIELD(name) offsetof(mu_settings, name)
#define DTYPES MU_CHOICES("fp32", "bf16", "fp16", "auto")
#define MAX_STEPS MU_MAX_TRAIN_STEPS

static bool is_device_name(const char *name)
{
    if (strncmp(name, "cuda:", 5) == 0) {
        size_t digits = strspn(name + 5, "0123456789");
        return digits >= 1 && digits <= 3 && !name[5 + digits];
    }
    return strcmp(name, "auto") == 0 || strcmp(name, "cpu") == 0 || strcmp(name, "cuda") == 0;
}

static json_t *canonical_device(json_t *value, mu_error *error)
{
    MU_USE_C_LOCALE();
    mu_text name = mu_text_of("%s", json_is_string(value) ? json_string_value(value) : "");
    for (char *c = name.text; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    if (is_device_name(name.text))
        return json_string(name.text);
    mu_error_set(error, MU_CONFIG, "\"auto\", \"cpu\", \"cuda\" or \"cuda:N\"");
    return NULL;
}

#define GPUS_SCHEMA                                                  \
    "{\"type\": \"array\", \"minItems\": 1, \"uniqueItems\": true, " \
    "\"items\": {\"type\": \"integer\", \"minimum\": 0, \"maximum\": 63}}"

static json_t *canonical_gpus(json_t *value, mu_error *error)
{
    enum { MAX_GPUS = 64 };
    uint64_t listed = 0;
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *item = json_array_get(value, i);
        json_int_t gpu = json_is_integer(item) ? json_integer_value(item) : -1;
        listed |= gpu >= 0 && gpu < MAX_GPUS ? (uint64_t)1 << gpu : 0;
    }
    if (listed && (size_t)__builtin_popcountll(listed) == json_array_size(value))
        return json_incref(value);
    mu_error_set(error, MU_CONFIG, "a list of different GPU numbers, such as [0, 1]");
    return NULL;
}

#define PROGRAM_SCHEMA "{\"type\": \"array\", \"minItems\": 1, \"items\": {\"type\": \"string\"}}"

/* env would take a first word with "=" for a variable, and mpirun a ":" for the command's end. */
static json_t *canonical_program(json_t *value, mu_error *error)
{
    const char *name = json_string_value(json_array_get(value, 0));
    bool ok = name && name[0] && name[0] != '-' && !strchr(name, '=');
    for (size_t i = 0; ok && i < json_array_size(value); i++) {
        const char *word = json_string_value(json_array_get(value, i));
        ok = word && strcmp(word, ":") != 0;
    }
    if (ok)
        return json_incref(value);
    mu_error_set(error, MU_CONFIG,
                 "a list of words, such as [\"python3\", \"train.py\"], without \"=\" in the first "
                 "and without the word \":\"");
    return NULL;
}

const mu_key mu_setting_keys[] = {
    {"run_dir", MU_KEY_TEXT, FIELD(run_dir), MU_OPTIONAL,
     .help = "the folder for checkpoints, metrics and status"},
    {"seed", MU_KEY_INTEGER, FIELD(seed), "0", MU_RULE_DATA, .max = 0x1p53,
     .help = "decides the first weights and the sample order"},
    {"device", MU_KEY_TEXT, FIELD(device), "\"auto\"", .canonical = canonical_device,
     .help = "auto, cpu, cuda or cuda:N"},
    {"program", MU_KEY_CUSTOM, FIELD(program), MU_OPTIONAL, .canonical = canonical_program,
     .schema = PROGRAM_SCHEMA,
     .help = "for --node: the command to start as each rank, in place of muond"},

    {"data.train", MU_KEY_CUSTOM, FIELD(data.train), NULL, MU_RULE_DATA,
     .canonical = mu_data_list_canonical, .schema = mu_data_list_schema,
     .help = "the training files"},
    {"data.val", MU_KEY_CUSTOM, FIELD(data.val), MU_OPTIONAL, .canonical = mu_data_list_canonical,
     .schema = mu_data_list_schema, .help = "the validation files"},
    {"data.seq_len", MU_KEY_INTEGER, FIELD(data.seq_len), NULL, MU_RULE_DATA, 1, 1 << 22,
     .help = "the tokens in a sample"},
    {"data.shuffle", MU_KEY_BOOL, FIELD(data.shuffle), "true", MU_RULE_DATA,
     .help = "whether each epoch has its own random order"},
    {"data.token_dtype", MU_KEY_CHOICE, FIELD(data.token_dtype_choice), MU_OPTIONAL,
     MU_CHOICES("uint16", "uint32"), .help = "the width of tokens in bare .bin files"},

    {"train.steps", MU_KEY_INTEGER, FIELD(train.steps), MU_OPTIONAL, MU_RULE_TUNING, 1, MAX_STEPS,
     .help = "the length of the run; give this or train.epochs"},
    {"train.epochs", MU_KEY_NUMBER, FIELD(train.epochs), MU_OPTIONAL, MU_RULE_TUNING, 1e-6, 1e6,
     .help = "the length of the run, in passes over data.train"},
    {"train.batch_size", MU_KEY_INTEGER, FIELD(train.batch_size), NULL, MU_RULE_BITS, 1, 1 << 22,
     .help = "the samples in a step, over all ranks"},
    {"train.micro_batch_size", MU_KEY_INTEGER, FIELD(train.micro_batch_size), NULL, MU_RULE_BITS, 1,
     1 << 16, .help = "the samples that a rank takes at once"},
    {"train.dtype", MU_KEY_CHOICE, FIELD(train.dtype), "\"auto\"", MU_RULE_BITS, DTYPES,
     .help = "of working weights, activations and exchanged gradients; auto is bf16 on a GPU, else "
             "fp32"},
    {"train.attention", MU_KEY_CHOICE, FIELD(train.attention), "\"auto\"", MU_RULE_BITS,
     MU_CHOICES("auto", "fused", "unfused"),
     .help = "how a GPU computes attention; auto is fused where the dtype and the head size allow"},
    {"train.zero_stage", MU_KEY_INTEGER, FIELD(train.zero_stage), "2", .min = 1, .max = 3,
     .help = "1 shards optimizer state, 2 also gradients, 3 also weights"},
    {"train.sum_group", MU_KEY_INTEGER, FIELD(train.sum_group), MU_OPTIONAL, MU_RULE_ALGORITHM, 1,
     1 << 22,
     .help =
         "how many micro-batches' gradients are added first; by default from the run's first size"},
    {"train.freeze", MU_KEY_TEXTS, FIELD(train.freeze), "[]", MU_RULE_ALGORITHM,
     .help = "globs on the names of the parameters that are not trained"},
    {"train.recompute", MU_KEY_BOOL, FIELD(train.recompute), "false",
     .help = "keep only each layer's input, and redo its forward pass"},
    {"train.recompute_mlp", MU_KEY_BOOL, FIELD(train.recompute_mlp), "false",
     .help = "redo the MLP's input and its gate and up projections, instead of keeping them"},
    {"train.grad_clip", MU_KEY_NUMBER, FIELD(train.grad_clip), "1", MU_RULE_TUNING, .max = 1e30,
     .help = "the largest gradient norm; 0 is off"},
    {"train.z_loss", MU_KEY_NUMBER, FIELD(train.z_loss), "0", MU_RULE_TUNING, .max = 1,
     .help = "the weight of the logits' squared logsumexp in the loss; 0 is off"},
    {"train.threads", MU_KEY_INTEGER, FIELD(train.threads), MU_OPTIONAL, .min = 1, .max = 1024,
     .help = "compute threads per rank; by default an equal part of the cores"},
    {"train.placement", MU_KEY_CHOICE, FIELD(train.placement), "\"auto\"",
     MU_CHOICES("auto", "off"),
     .help = "whether ranks and threads are bound to cores and NUMA nodes"},
    {"train.eval_every", MU_KEY_INTEGER, FIELD(train.eval_every), "0", MU_RULE_TUNING,
     .max = MAX_STEPS, .help = "steps between validations; the last step always has one"},
    {"train.eval_samples", MU_KEY_INTEGER, FIELD(train.eval_samples), MU_OPTIONAL, MU_RULE_TUNING,
     1, 1e12, .help = "the samples in a validation; by default all"},
    {"train.max_skipped", MU_KEY_INTEGER, FIELD(train.max_skipped), "20", MU_RULE_TUNING,
     .max = MAX_STEPS, .help = "skipped steps in a row that end the run as diverged; 0 is never"},
    {"train.verify_every", MU_KEY_INTEGER, FIELD(train.verify_every), "0", MU_RULE_TUNING,
     .max = MAX_STEPS,
     .help = "steps between checks of one micro-batch by a second rank; 0 is off"},
    {"train.diagnostics_every", MU_KEY_INTEGER, FIELD(train.diagnostics_every), "0", MU_RULE_TUNING,
     .max = MAX_STEPS, .help = "steps between lines of diagnostics.jsonl; 0 is off"},
    {"train.hang_seconds", MU_KEY_NUMBER, FIELD(train.hang_seconds), "600", .min = 1, .max = 1e8,
     .help = "how long the job may make no progress before it is ended for a restart"},

    {"lora.rank", MU_KEY_INTEGER, FIELD(lora.rank), MU_OPTIONAL, MU_RULE_MODEL, 1, MU_MAX_LORA_RANK,
     .help = "train adapters of this rank, and none of the model's own weights"},
    {"lora.alpha", MU_KEY_NUMBER, FIELD(lora.alpha), MU_OPTIONAL, MU_RULE_MODEL, 1e-6, 1e6,
     .help = "an adapter is scaled by alpha / rank; by default the rank"},
    {"lora.targets", MU_KEY_TEXTS, FIELD(lora.targets), "[\"*\"]", MU_RULE_MODEL, .min = 1,
     .help = "globs on the names of the matrices that get an adapter"},

    {"optimizer.matrices", MU_KEY_CHOICE, FIELD(matrices), "\"muon\"", MU_RULE_ALGORITHM,
     MU_CHOICES("muon", "adamw"),
     .help = "the group of the layers' matrices; adamw gives a baseline without Muon"},
    {"optimizer.qk_clip", MU_KEY_NUMBER, FIELD(qk_clip), "0", MU_RULE_TUNING, .max = 1e30,
     .help = "shrink the heads whose attention logits pass this limit; 0 is off"},
    {"optimizer.tail_average_steps", MU_KEY_INTEGER, FIELD(tail_average.steps), "0",
     MU_RULE_ALGORITHM, .max = 1e6,
     .help = "the memory of an average of the last weights, which is validated and exported; 0 is "
             "off"},
    {"optimizer.tail_average_share", MU_KEY_NUMBER, FIELD(tail_average.share), "0.6",
     MU_RULE_TUNING, .max = 1, .help = "that average's share in its blend with the latest weights"},
    {"optimizer.momentum_dtype", MU_KEY_CHOICE, FIELD(momentum_dtype), "\"auto\"", MU_RULE_BITS,
     DTYPES, .help = "of Muon's momentum; auto is bf16 in a bf16 run, else fp32"},

    {"loss_scale.initial_scale_power", MU_KEY_INTEGER, FIELD(loss_scale.initial_scale_power), "16",
     .max = 100, .help = "an fp16 run's first loss scale is 2 to this power"},
    {"loss_scale.window", MU_KEY_INTEGER, FIELD(loss_scale.window), "1000", MU_RULE_TUNING, 1,
     MAX_STEPS, .help = "clean steps after which the scale doubles"},
    {"loss_scale.hysteresis", MU_KEY_INTEGER, FIELD(loss_scale.hysteresis), "2", MU_RULE_TUNING, 1,
     1000, .help = "overflows after which the scale halves"},
    {"loss_scale.min", MU_KEY_NUMBER, FIELD(loss_scale.min), "1", MU_RULE_TUNING, 1e-10, 1e30,
     .help = "the lowest scale"},

    {"schedule.kind", MU_KEY_CHOICE, FIELD(schedule.kind), "\"constant\"", MU_RULE_TUNING,
     MU_CHOICES("constant", "linear", "cosine", "wsd"), .help = "how the learning rates fall"},
    {"schedule.warmup_steps", MU_KEY_INTEGER, FIELD(schedule.warmup_steps), "0", MU_RULE_TUNING,
     .max = MAX_STEPS, .help = "updates over which the rates rise"},
    {"schedule.warmup_kind", MU_KEY_CHOICE, FIELD(schedule.warmup_kind), "\"linear\"",
     MU_RULE_TUNING, MU_CHOICES("linear", "log"), .help = "how the learning rates rise"},
    {"schedule.final_fraction", MU_KEY_NUMBER, FIELD(schedule.final_fraction), "0.1",
     MU_RULE_TUNING, .max = 1, .help = "the fraction of the rates that is left at the end"},
    {"schedule.decay_steps", MU_KEY_INTEGER, FIELD(schedule.decay_steps), MU_OPTIONAL,
     MU_RULE_TUNING, 1, MAX_STEPS, .help = "the length of wsd's decay"},

    {"checkpoint.every_steps", MU_KEY_INTEGER, FIELD(checkpoint.every_steps), "0", MU_RULE_TUNING,
     .max = MAX_STEPS, .help = "save at multiples of this step; 0 is off"},
    {"checkpoint.every_seconds", MU_KEY_NUMBER, FIELD(checkpoint.every_seconds), "300",
     MU_RULE_TUNING, .max = 1e9, .help = "save this long after the last save; 0 is off"},
    {"checkpoint.adaptive", MU_KEY_BOOL, FIELD(checkpoint.adaptive), "true", MU_RULE_TUNING,
     .help = "after hard losses, save sooner than checkpoint.every_seconds"},
    {"checkpoint.keep", MU_KEY_INTEGER, FIELD(checkpoint.keep), "3", MU_RULE_TUNING, 1, 1e9,
     .help = "how many distinct steps keep a checkpoint"},
    {"checkpoint.keep_every", MU_KEY_INTEGER, FIELD(checkpoint.keep_every), "0", MU_RULE_TUNING,
     .max = MAX_STEPS, .help = "save at multiples of this step, and keep those for good; 0 is off"},
    {"checkpoint.background", MU_KEY_BOOL, FIELD(checkpoint.background), "true",
     .help = "write while training goes on, from a copy in memory"},
    {"checkpoint.state_dtype", MU_KEY_CHOICE, FIELD(checkpoint.state_dtype), "\"native\"",
     MU_CHOICES("native", "fp32"), .help = "fp32 widens the optimizer's state on disk"},

    {"resume.from", MU_KEY_TEXT, FIELD(resume.from), MU_OPTIONAL,
     .help = "a checkpoint to branch from while run_dir has none"},
    {"resume.override", MU_KEY_TEXTS, FIELD(resume.override), "[]",
     .help = "the keys for which the config wins over the checkpoint"},
    {"resume.data_position", MU_KEY_CHOICE, FIELD(resume.data_position), "\"restart\"",
     MU_CHOICES("restart", "continue"),
     .help = "after an override of data.seq_len, whether the data goes on from the tokens taken"},

    {"cluster.nodes", MU_KEY_TEXTS, FIELD(cluster.nodes), MU_OPTIONAL,
     .help = "for --node: the host names or IPv4 addresses of all nodes, or auto"},
    {"cluster.size", MU_KEY_INTEGER, FIELD(cluster.size), MU_OPTIONAL, .min = 1, .max = 512,
     .help = "with nodes auto: the full number of nodes"},
    {"cluster.address", MU_KEY_TEXT, FIELD(cluster.address), MU_OPTIONAL,
     .help = "with nodes auto: this node's address or its subnet, if it has several"},
    {"cluster.min_nodes", MU_KEY_INTEGER, FIELD(cluster.min_nodes), MU_OPTIONAL, .min = 1,
     .max = 512, .help = "the fewest nodes that train; by default more than half"},
    {"cluster.key_file", MU_KEY_TEXT, FIELD(cluster.key_file), MU_OPTIONAL,
     .help = "the secret that all nodes share; needed with more than one"},
    {"cluster.port", MU_KEY_INTEGER, FIELD(cluster.port), "7746", .min = 1, .max = 65535,
     .help = "the TCP port of the node daemons"},
    {"cluster.timeout_seconds", MU_KEY_NUMBER, FIELD(cluster.timeout_seconds), "4", .min = 1,
     .max = 3600, .help = "how long a node may be silent before it counts as lost"},
    {"cluster.gpus", MU_KEY_CUSTOM, FIELD(cluster.gpus), MU_OPTIONAL, .canonical = canonical_gpus,
     .schema = GPUS_SCHEMA, .help = "the numbers of the GPUs that this node uses; by default all"},
    {"cluster.ranks_per_node", MU_KEY_INTEGER, FIELD(cluster.ranks_per_node), MU_OPTIONAL, .min = 1,
     .max = 1024, .help = "this node's ranks; by default one per GPU, or one"},

    {"storage.credential_command", MU_KEY_TEXTS, FIELD(storage.credential_command), MU_OPTIONAL,
     .help = "a program and its arguments, which print the credentials for buckets as JSON"},

    {"preemption.notice", MU_KEY_CHOICE, FIELD(preemption.notice), "\"off\"",
     MU_CHOICES("off", "aws", "gcp", "azure"),
     .help = "the cloud whose warning of a preemption makes this machine save and leave"},
    {"preemption.url", MU_KEY_TEXT, FIELD(preemption.url), MU_OPTIONAL,
     .help = "the base URL that replaces that of the cloud's metadata service"},
    {0},
};

mu_settings mu_settings_bind(json_t *values)
{
    mu_settings settings = {0};
    mu_keys_bind(mu_setting_keys, values, &settings);
    settings.train.micro_batch_size =
        mu_min(settings.train.micro_batch_size, settings.train.batch_size);
    settings.data.token_dtype = json_string_value(json_object_get(values, "data.token_dtype"));
    if (settings.lora.alpha == 0)
        settings.lora.alpha = (double)settings.lora.rank;
    return settings;
}

bool mu_settings_check(const mu_settings *settings, mu_error *error)
{
    if (!settings->train.steps && settings->train.epochs == 0)
        return mu_fail(error, MU_CONFIG, "train.steps is missing: give it, or train.epochs");
    const char *url = settings->preemption.url;
    if (url && fnmatch("http?(s)://?*", url, FNM_EXTMATCH) != 0)
        return mu_fail(error, MU_CONFIG, "preemption.url must start with http:// or https://");
    if (settings->schedule.kind == MU_WSD && !settings->schedule.decay_steps)
        return mu_fail(error, MU_CONFIG,
                       "schedule.kind is \"wsd\", which needs schedule.decay_steps");
    if (settings->schedule.kind != MU_WSD || !settings->train.steps)
        return true;
    if (settings->schedule.decay_steps > settings->train.steps)
        return mu_fail(error, MU_CONFIG,
                       "schedule.decay_steps (%" PRId64 ") is more than train.steps (%" PRId64 ")",
                       settings->schedule.decay_steps, settings->train.steps);
    return true;
}

bool mu_setting_is_open(const json_t *value)
{
    return json_is_null(value) ||
           (json_is_string(value) && strcmp(json_string_value(value), "auto") == 0);
}

bool mu_setting_affects_training(const char *name)
{
    static const char *const prefixes[] = {"checkpoint.", "train.eval_", "train.verify_",
                                           "train.diagnostics_", "train.max_skipped"};
    for (int i = 0; i < MU_COUNT(prefixes); i++) {
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return false;
    }
    return true;
}

int64_t mu_settings_micro_batches(const mu_settings *settings)
{
    return mu_divide_up(settings->train.batch_size, settings->train.micro_batch_size);
}

bool mu_settings_is_milestone(const mu_settings *settings, int64_t step)
{
    return settings->checkpoint.keep_every && step > 0 &&
           step % settings->checkpoint.keep_every == 0;
}
