#include "lm/lm.h"

#include "base/json.h"
#include "lm/data/data.h"
#include "lm/huggingface/folder.h"
#include "lm/huggingface/tokenizer.h"
#include "lm/model/rope_keys.h"
#include "lm/model/transformer.h"

static mu_text describe(json_t *values)
{
    mu_transformer_config config = mu_transformer_config_bind(values);
    return mu_text_of("%s, %" PRId64 " layer%s of width %" PRId64,
                      mu_json_get_text(values, "model_type"), config.layers,
                      mu_text_plural(config.layers), config.hidden_size);
}

static bool make_layout(const mu_model *table, json_t *values, mu_layout *layout, mu_error *error)
{
    mu_transformer_config config = mu_transformer_config_bind(values);
    return mu_transformer_layout(&config, layout, error);
}

static void initial_values(json_t *values, const mu_parameter *parameter, uint64_t seed,
                           mu_normal_sampler *normal, mu_range elements, float *weights)
{
    mu_transformer_config config = mu_transformer_config_bind(values);
    mu_transformer_initial_values(&config, parameter, seed, normal, elements, weights);
}

static json_t *read_pretrained_config(const char *folder, json_t *changes, mu_error *error)
{
    json_t *config = mu_huggingface_read_config(folder, error);
    if (!config || mu_transformer_config_override(config, changes, error))
        return config;
    json_decref(config);
    return NULL;
}

static mu_layers *create_layers(const mu_model *table, json_t *values, const mu_layout *layout,
                                const mu_settings *settings, mu_device *device, mu_error *error)
{
    mu_transformer_config config = mu_transformer_config_bind(values);
    mu_transformer_options options = {.device = device,
                                      .layout = layout,
                                      .lora = settings->lora,
                                      .dtype = settings->train.dtype,
                                      .max_samples = settings->train.micro_batch_size,
                                      .seq_len = settings->data.seq_len,
                                      .recompute = settings->train.recompute,
                                      .recompute_mlp = settings->train.recompute_mlp,
                                      .attention = settings->train.attention};
    mu_transformer *transformer = mu_transformer_create(&config, options, error);
    return transformer ? &transformer->layers : NULL;
}

static double flops(json_t *values, const mu_settings *settings)
{
    mu_transformer_config config = mu_transformer_config_bind(values);
    int64_t seq_len = settings->data.seq_len;
    return mu_transformer_flops_per_token(&config, seq_len) * (double)seq_len;
}

/* The CPU has one way to compute attention, so there no value of the key changes the bits. */
static json_t *settle(json_t *values, const mu_settings *settings, bool on_gpu)
{
    int64_t head_dim = mu_transformer_config_bind(values).head_dim;
    bool fused = settings->train.attention == MU_ATTENTION_AUTO
                     ? mu_attention_can_fuse(settings->train.dtype, head_dim)
                     : settings->train.attention == MU_ATTENTION_FUSED;
    const char *method = fused ? "fused" : "unfused";
    return json_pack("{ss}", "train.attention", on_gpu ? method : "auto");
}

static mu_data *open_data(const mu_model *table, json_t *values, const mu_settings *settings,
                          const mu_data_request *request, mu_error *error)
{
    mu_token_data_config config = {.key = request->key,
                                   .files = request->list,
                                   .folder = request->folder,
                                   .token_dtype = settings->data.token_dtype,
                                   .seq_len = settings->data.seq_len,
                                   .vocab_size = mu_transformer_config_bind(values).vocab_size,
                                   .shuffle = request->shuffle,
                                   .seed = (uint64_t)settings->seed};
    return mu_token_data_open(&config, error);
}

/* Text is read as bytes, which is a mistake if the model has a tokenizer. */
static bool suits_text(json_t *values, const char *folder, mu_token_content train,
                       mu_token_content val, mu_error *warning)
{
    enum { BYTES_AND_SPECIAL_TOKENS = 512 };
    if (mu_transformer_config_bind(values).vocab_size <= BYTES_AND_SPECIAL_TOKENS)
        return true;
    if (!train.has_text && !val.has_text)
        return true;
    bool has_tokenizer = folder[0] && mu_tokenizer_exists(folder);
    if (!has_tokenizer && !train.has_tokens && !val.has_tokens)
        return true;
    const char *subject = val.has_text ? "data.train and data.val have" : "data.train has";
    return mu_fail(warning, MU_DATA,
                   "%s text, which is read as bytes and not as this model's tokens; turn it into "
                   "those with: muontool prepare --tokenizer '%s' --out FOLDER FILE",
                   train.has_text ? subject : "data.val has", has_tokenizer ? folder : "NAME");
}

static bool suits_data(json_t *values, const char *folder, const mu_data *train_data,
                       const mu_data *val_data, mu_error *warning)
{
    mu_token_content train = mu_token_data_content(train_data);
    mu_token_content val = val_data ? mu_token_data_content(val_data) : (mu_token_content){0};
    if (train.looks_wider || val.looks_wider)
        return mu_fail(warning, MU_DATA,
                       "read as uint16, every second token at the start of %s is 0 or nearly so, "
                       "which suggests that its tokens are wider; if they are, set "
                       "data.token_dtype to \"uint32\"",
                       train.looks_wider ? train.looks_wider : val.looks_wider);
    return suits_text(values, folder, train, val, warning);
}

static const mu_pretrained_ops huggingface_folder = {
    .read_config = read_pretrained_config,
    .check = mu_huggingface_check,
    .load = mu_huggingface_load,
};

const mu_model mu_language_model = {
    .usage = "a Hugging Face config.json object, or {\"from\": FOLDER}",
    .canonical = mu_transformer_config_canonical,
    .initializer_key = "initializer_range",
    .describe = describe,
    .adjustable = {.keys = mu_rope_keys,
                   .names = (const char *const[]){"rope", "rope_scaling", "rope_parameters", NULL}},
    .layout = make_layout,
    .initial_values = initial_values,
    .pretrained = &huggingface_folder,
    .create_layers = create_layers,
    .flops = flops,
    .supports_lora = true,
    .settle = settle,
    .open_data = open_data,
    .suits_data = suits_data,
};
