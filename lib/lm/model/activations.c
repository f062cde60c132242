#include "lm/model/activations.h"

static mu_buffer per_token(const mu_transformer *model, mu_memory *memory, int64_t width)
{
    return mu_memory_take(memory, MU_MEMORY_ACTIVATIONS, model->options.dtype,
                          model->options.max_samples * model->options.seq_len * width);
}

static int64_t workspace_bytes(const mu_transformer *model)
{
    const mu_transformer_config *config = &model->config;
    const mu_device *device = model->options.device;
    int64_t tokens = model->options.max_samples * model->options.seq_len;
    mu_attention_shape attention = {.samples = model->options.max_samples,
                                    .seq_len = model->options.seq_len,
                                    .heads = config->heads,
                                    .kv_heads = config->kv_heads,
                                    .head_dim = config->head_dim};
    mu_rmsnorm_shape stream = {.rows = tokens, .segments = 1, .width = config->hidden_size};
    mu_rmsnorm_shape heads = {.rows = tokens, .segments = config->heads, .width = config->head_dim};
    return mu_max(device->ops->attention_workspace(device, attention, model->options.attention),
                  mu_max(device->ops->rmsnorm_workspace(device, stream),
                         device->ops->rmsnorm_workspace(device, heads)));
}

static void take_decoder_scratch(mu_transformer *model, mu_memory *memory, int64_t inner,
                                 int64_t qkv)
{
    mu_dtype dtype = model->options.dtype;
    int64_t tokens = model->options.max_samples * model->options.seq_len;
    mu_memory_begin_phase(memory);
    model->inner = mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, tokens * inner);
    model->qkv_gradient = mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, tokens * qkv);
    model->workspace = mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE, workspace_bytes(model));
    mu_memory_end_phase(memory);
}

static void take_logits(mu_transformer *model, mu_memory *memory)
{
    mu_dtype dtype = model->options.dtype;
    int64_t tokens = model->options.max_samples * model->options.seq_len;
    int64_t logits = mu_min(tokens, model->options.device->logit_rows) * model->logit_stride;
    mu_memory_begin_phase(memory);
    model->logits = mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, logits);
    model->logit_gradient = dtype == MU_FP32
                                ? model->logits
                                : mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, logits);
    mu_memory_end_phase(memory);
}

void mu_transformer_take_memory(mu_transformer *model, mu_memory *memory)
{
    const mu_transformer_config *config = &model->config;
    int64_t tokens = model->options.max_samples * model->options.seq_len,
            hidden = config->hidden_size;
    int64_t queries = config->heads * config->head_dim,
            qkv = queries + 2 * config->kv_heads * config->head_dim;

    /* The layers before the lowest trained one have no backward pass, so they keep nothing. */
    int64_t lowest = mu_layout_lowest_trained(model->options.layout) - 1;
    mu_activations saved = {0};
    for (int64_t layer = 0; layer <= config->layers; layer++) {
        saved.input = per_token(model, memory, hidden);
        if (layer == 0 || (!model->options.recompute && layer > lowest && layer < config->layers)) {
            saved.qkv = per_token(model, memory, qkv);
            saved.projected = model->indices[MU_LAYER_Q_NORM] == MU_ABSENT
                                  ? saved.qkv
                                  : per_token(model, memory, qkv);
            saved.lse =
                mu_memory_take(memory, MU_MEMORY_ACTIVATIONS, MU_FP32, tokens * config->heads);
            saved.attended = per_token(model, memory, queries);
            if (layer == 0 || !model->options.recompute_mlp) {
                if (config->family->post_norms)
                    saved.attention_out = per_token(model, memory, hidden);
                saved.middle = per_token(model, memory, hidden);
                saved.gate_up = per_token(model, memory, 2 * config->intermediate_size);
            }
            if (config->family->post_norms)
                saved.mlp_out = per_token(model, memory, hidden);
        }
        model->saved[layer] = saved;
    }
    model->normed = per_token(model, memory, hidden);
    model->normed_gradient = per_token(model, memory, hidden);
    model->stream_gradient = per_token(model, memory, hidden);
    model->vector_gradient =
        mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, mu_max(qkv, hidden));
    int64_t ranks = MU_MAX_LINEAR_MATRICES * model->options.lora.rank;
    model->adapters.reduced = per_token(model, memory, ranks);
    model->adapters.reduced_gradient = per_token(model, memory, ranks);
    take_decoder_scratch(model, memory, mu_max(config->intermediate_size, queries), qkv);
    take_logits(model, memory);

    int64_t angles = model->options.seq_len * config->head_dim;
    model->angles = model->local_angles =
        mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, angles);
    if (config->local_rope_theta > 0)
        model->local_angles = mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, angles);
    model->inputs = mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE,
                                         model->options.max_samples * model->layers.input_bytes);
    model->targets = mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE,
                                          model->options.max_samples * model->layers.target_bytes);
    model->layers.losses = mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, tokens);
}
