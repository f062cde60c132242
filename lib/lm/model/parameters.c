#include "lm/model/parameters.h"

#include "base/text.h"
#include "shard/pass.h"

typedef struct {
    const char *name;
    mu_role role;
    int64_t rows, columns; /* no rows if the model lacks it */
} part;

static part layer_part(const mu_transformer_config *config, mu_layer_part index)
{
    int64_t hidden = config->hidden_size, inner = config->intermediate_size;
    int64_t queries = config->heads * config->head_dim, keys = config->kv_heads * config->head_dim;
    const mu_family *family = config->family;
    bool o_bias = family->biases == MU_BIASES_BY_KEY && config->attention_bias;
    bool qkv_bias = family->biases == MU_BIASES_ON_QKV || o_bias;
    bool qk_norm = family->qk_norm, post_norms = family->post_norms;
    /* Where a norm follows attention, it takes the name that the MLP's has elsewhere. */
    const char *after_attention = "post_attention_layernorm.weight";
    const char *before_mlp = post_norms ? "pre_feedforward_layernorm.weight" : after_attention;
    const part parts[MU_LAYER_PARTS] = {
        [MU_LAYER_Q] = {"self_attn.q_proj.weight", MU_ROLE_MATRIX, queries, hidden},
        [MU_LAYER_K] = {"self_attn.k_proj.weight", MU_ROLE_MATRIX, keys, hidden},
        [MU_LAYER_V] = {"self_attn.v_proj.weight", MU_ROLE_MATRIX, keys, hidden},
        [MU_LAYER_O] = {"self_attn.o_proj.weight", MU_ROLE_MATRIX, hidden, queries},
        [MU_LAYER_GATE] = {"mlp.gate_proj.weight", MU_ROLE_MATRIX, inner, hidden},
        [MU_LAYER_UP] = {"mlp.up_proj.weight", MU_ROLE_MATRIX, inner, hidden},
        [MU_LAYER_DOWN] = {"mlp.down_proj.weight", MU_ROLE_MATRIX, hidden, inner},
        [MU_LAYER_ATTENTION_NORM] = {"input_layernorm.weight", MU_ROLE_GAIN, hidden, 1},
        [MU_LAYER_MLP_NORM] = {before_mlp, MU_ROLE_GAIN, hidden, 1},
        [MU_LAYER_Q_BIAS] = {"self_attn.q_proj.bias", MU_ROLE_BIAS, qkv_bias * queries, 1},
        [MU_LAYER_K_BIAS] = {"self_attn.k_proj.bias", MU_ROLE_BIAS, qkv_bias * keys, 1},
        [MU_LAYER_V_BIAS] = {"self_attn.v_proj.bias", MU_ROLE_BIAS, qkv_bias * keys, 1},
        [MU_LAYER_O_BIAS] = {"self_attn.o_proj.bias", MU_ROLE_BIAS, o_bias * hidden, 1},
        [MU_LAYER_Q_NORM] = {"self_attn.q_norm.weight", MU_ROLE_GAIN, qk_norm * config->head_dim,
                             1},
        [MU_LAYER_K_NORM] = {"self_attn.k_norm.weight", MU_ROLE_GAIN, qk_norm * config->head_dim,
                             1},
        [MU_LAYER_ATTENTION_POST_NORM] = {after_attention, MU_ROLE_GAIN, post_norms * hidden, 1},
        [MU_LAYER_MLP_POST_NORM] = {"post_feedforward_layernorm.weight", MU_ROLE_GAIN,
                                    post_norms * hidden, 1},
    };
    return parts[index];
}

void mu_transformer_layer_indices(const mu_transformer_config *config, int indices[MU_LAYER_PARTS])
{
    int count = 0;
    for (mu_layer_part index = 0; index < MU_LAYER_PARTS; index++)
        indices[index] = layer_part(config, index).rows > 0 ? count++ : MU_ABSENT;
}

bool mu_transformer_layout(const mu_transformer_config *config, mu_layout *layout, mu_error *error)
{
    int layers = (int)config->layers + 2;
    mu_tying tying = config->tied ? MU_TIED : MU_UNTIED;
    if (!mu_layout_reserve(layout, layers, config->layers * MU_LAYER_PARTS + 3, error))
        return false;
    mu_pass_begin_layer(layout, layers, tying);
    mu_layout_add(layout, "model.embed_tokens.weight", MU_ROLE_TABLE, config->vocab_size,
                  config->hidden_size);
    for (int layer = 0; layer < config->layers; layer++) {
        mu_pass_begin_layer(layout, layers, tying);
        for (mu_layer_part index = 0; index < MU_LAYER_PARTS; index++) {
            part next = layer_part(config, index);
            if (next.rows == 0)
                continue;
            mu_layout_add(layout, mu_text_of("model.layers.%d.%s", layer, next.name).text,
                          next.role, next.rows, next.columns);
            if (index <= MU_LAYER_V)
                mu_layout_last(layout)->row_blocks.head = config->head_dim;
        }
    }
    mu_pass_begin_layer(layout, layers, tying);
    if (!config->tied)
        mu_layout_add(layout, "lm_head.weight", MU_ROLE_TABLE, config->vocab_size,
                      config->hidden_size);
    mu_layout_add(layout, "model.norm.weight", MU_ROLE_GAIN, config->hidden_size, 1);
    return true;
}

void mu_transformer_initial_values(const mu_transformer_config *config,
                                   const mu_parameter *parameter, uint64_t seed,
                                   mu_normal_sampler *normal, mu_range elements, float *values)
{
    if (!mu_parameter_is_vector(parameter)) {
        normal(mu_random_key(seed, parameter->name), elements.first, elements.count,
               config->initializer_range, values);
        return;
    }
    for (int64_t i = 0; i < elements.count; i++)
        values[i] = parameter->role == MU_ROLE_GAIN ? 1 - config->family->gain_offset : 0;
}

/* How many keys a query sees on average. */
static double keys_seen(const mu_transformer_config *config, int64_t layer, int64_t seq_len)
{
    double window = (double)(config->slides[layer] ? mu_min(config->window, seq_len) : seq_len);
    return window - window * (window - 1) / 2 / (double)seq_len;
}

double mu_transformer_flops_per_token(const mu_transformer_config *config, int64_t seq_len)
{
    int64_t multiplications = 0;
    for (mu_layer_part index = MU_LAYER_Q; index <= MU_LAYER_DOWN; index++)
        multiplications += layer_part(config, index).rows * layer_part(config, index).columns;
    double total =
        (double)(multiplications * config->layers + config->vocab_size * config->hidden_size);
    for (int64_t layer = 0; layer < config->layers; layer++) /* scores and mixing */
        total += 2 * (double)(config->heads * config->head_dim) * keys_seen(config, layer, seq_len);
    return 6 * total;
}
