#include "lm/model/layer.h"

static mu_device *device_of(const mu_transformer_layer *layer)
{
    return layer->model->options.device;
}

static int64_t tokens_of(const mu_transformer_layer *layer)
{
    return layer->samples * layer->model->options.seq_len;
}

static bool has(const mu_transformer_layer *layer, mu_layer_part part)
{
    return layer->model->indices[part] != MU_ABSENT;
}

static const mu_parameter *parameter_of(const mu_transformer_layer *layer, mu_layer_part part)
{
    return &layer->parameters[layer->model->indices[part]];
}

static mu_buffer weight(const mu_transformer_layer *layer, mu_layer_part part)
{
    return mu_parameter_weights(layer->buffers, parameter_of(layer, part));
}

/* A norm's backward pass yields its gain's gradient on the way, so a frozen one's is discarded. */
static mu_buffer gain_gradient(const mu_transformer_layer *layer, const mu_parameter *gain)
{
    mu_buffer gradient = mu_parameter_gradient(layer->buffers, gain);
    return gradient.data ? gradient : layer->model->vector_gradient;
}

static mu_buffer gradient(const mu_transformer_layer *layer, mu_layer_part norm)
{
    return gain_gradient(layer, parameter_of(layer, norm));
}

static int64_t qkv_width(const mu_transformer_config *config)
{
    return (config->heads + 2 * config->kv_heads) * config->head_dim;
}

static mu_linear linear_of(const mu_transformer_layer *layer, const mu_parameter *first, int count)
{
    return (mu_linear){.device = device_of(layer),
                       .adapters = &layer->model->adapters,
                       .layer = layer->buffers,
                       .matrices = first,
                       .count = count,
                       .tokens = tokens_of(layer)};
}

static mu_linear projection(const mu_transformer_layer *layer, mu_layer_part part)
{
    int count = part == MU_LAYER_Q ? 3 : part == MU_LAYER_GATE ? 2 : 1;
    return linear_of(layer, parameter_of(layer, part), count);
}

/* Of the adjacent biases from `first` to `last`, which act as one. */
static void bias_backward(const mu_transformer_layer *layer, mu_layer_part first,
                          mu_layer_part last, mu_buffer dy)
{
    mu_device *device = device_of(layer);
    const mu_parameter *begin = parameter_of(layer, first), *end = parameter_of(layer, last) + 1;
    mu_buffer sums = layer->model->vector_gradient;
    int64_t width = 0;
    bool trained = false;
    for (const mu_parameter *bias = begin; bias < end; bias++) {
        width += bias->rows;
        trained |= bias->status == MU_TRAINED;
    }
    if (trained)
        device->ops->bias_backward(device, sums, dy, tokens_of(layer), width);
    for (const mu_parameter *bias = begin; bias < end; bias++) {
        if (bias->status == MU_TRAINED)
            device->ops->convert(device, mu_parameter_gradient(layer->buffers, bias),
                                 mu_buffer_at(sums, bias->offset - begin->offset), bias->rows);
    }
}

static mu_rmsnorm_shape stream_shape(const mu_transformer_layer *layer)
{
    const mu_transformer_config *config = &layer->model->config;
    return (mu_rmsnorm_shape){.rows = tokens_of(layer),
                              .segments = 1,
                              .width = config->hidden_size,
                              .stride = config->hidden_size,
                              .eps = (float)config->norm_eps,
                              .weight_offset = config->family->gain_offset};
}

/* Both halves of a layer begin so: y = projection(norm(x)). */
static void norm_and_project(const mu_transformer_layer *layer, mu_layer_part norm,
                             mu_layer_part part, mu_buffer y, mu_buffer x)
{
    mu_device *device = device_of(layer);
    device->ops->rmsnorm(device, layer->model->normed, x, weight(layer, norm), stream_shape(layer));
    mu_linear_forward(projection(layer, part), y, layer->model->normed, (mu_buffer){0});
}

/* Adds dx to the stream's gradient. The norm is cheaper to redo than to keep. */
static void norm_and_project_backward(const mu_transformer_layer *layer, mu_layer_part norm,
                                      mu_layer_part part, mu_buffer dy, mu_buffer x)
{
    const mu_transformer *model = layer->model;
    mu_device *device = device_of(layer);
    bool ends_here = layer->is_lowest && norm == MU_LAYER_ATTENTION_NORM &&
                     parameter_of(layer, norm)->status != MU_TRAINED;
    mu_linear_input_backward(projection(layer, part),
                             ends_here ? (mu_buffer){0} : model->normed_gradient, dy);
    device->ops->rmsnorm(device, model->normed, x, weight(layer, norm), stream_shape(layer));
    mu_linear_weight_backward(projection(layer, part), dy, model->normed, MU_SET_GRADIENT);
    if (!ends_here)
        device->ops->rmsnorm_backward(device, model->stream_gradient, true, gradient(layer, norm),
                                      model->normed_gradient, x, weight(layer, norm),
                                      stream_shape(layer), model->workspace);
}

/*
 * Both halves end so: sum = residual + projection(x). With a post-norm, the projection's result is
 * kept in `branch`, and goes through that norm first. `sum` is absent if only `branch` is needed.
 */
static void project_and_add(const mu_transformer_layer *layer, mu_layer_part part,
                            mu_layer_part post_norm, mu_buffer sum, mu_buffer branch, mu_buffer x,
                            mu_buffer residual)
{
    const mu_transformer *model = layer->model;
    mu_device *device = device_of(layer);
    int64_t tokens = tokens_of(layer), hidden = model->config.hidden_size;
    bool normed = has(layer, post_norm);
    mu_buffer y = normed ? branch : sum;
    mu_linear_forward(projection(layer, part), y, x, normed ? (mu_buffer){0} : residual);
    if (part == MU_LAYER_O && has(layer, MU_LAYER_O_BIAS))
        device->ops->add_bias(device, y, weight(layer, MU_LAYER_O_BIAS), tokens, hidden);
    if (!normed || !sum.data)
        return;
    device->ops->rmsnorm(device, model->normed, branch, weight(layer, post_norm),
                         stream_shape(layer));
    device->ops->axpby(device, sum, 1, model->normed, 1, residual, tokens * hidden);
}

/* Returns the gradient of the projection's result, which without a post-norm is the stream's. */
static mu_buffer post_norm_backward(const mu_transformer_layer *layer, mu_layer_part post_norm,
                                    mu_buffer branch)
{
    const mu_transformer *model = layer->model;
    mu_device *device = device_of(layer);
    if (!has(layer, post_norm))
        return model->stream_gradient;
    device->ops->rmsnorm_backward(device, model->normed_gradient, false, gradient(layer, post_norm),
                                  model->stream_gradient, branch, weight(layer, post_norm),
                                  stream_shape(layer), model->workspace);
    return model->normed_gradient;
}

/* The heads that a QK-norm acts on. Sets `first` to where they begin in a row of qkv. */
static mu_rmsnorm_shape head_shape(const mu_transformer_layer *layer, mu_layer_part norm,
                                   int64_t *first)
{
    const mu_transformer_config *config = &layer->model->config;
    *first = norm == MU_LAYER_Q_NORM ? 0 : config->heads * config->head_dim;
    return (mu_rmsnorm_shape){.rows = tokens_of(layer),
                              .segments =
                                  norm == MU_LAYER_Q_NORM ? config->heads : config->kv_heads,
                              .width = config->head_dim,
                              .stride = qkv_width(config),
                              .eps = (float)config->norm_eps,
                              .weight_offset = config->family->gain_offset};
}

static void norm_heads(const mu_transformer_layer *layer, const mu_activations *saved)
{
    mu_device *device = device_of(layer);
    device->ops->convert(device, saved->qkv, saved->projected,
                         tokens_of(layer) * qkv_width(&layer->model->config));
    for (mu_layer_part norm = MU_LAYER_Q_NORM; norm <= MU_LAYER_K_NORM; norm++) {
        int64_t first;
        mu_rmsnorm_shape shape = head_shape(layer, norm, &first);
        device->ops->rmsnorm(device, mu_buffer_at(saved->qkv, first),
                             mu_buffer_at(saved->projected, first), weight(layer, norm), shape);
    }
}

static void norm_heads_backward(const mu_transformer_layer *layer, const mu_activations *saved,
                                mu_buffer qkv_gradient)
{
    mu_device *device = device_of(layer);
    for (mu_layer_part norm = MU_LAYER_Q_NORM; norm <= MU_LAYER_K_NORM; norm++) {
        int64_t first;
        mu_rmsnorm_shape shape = head_shape(layer, norm, &first);
        mu_buffer heads = mu_buffer_at(qkv_gradient, first);
        device->ops->rmsnorm_backward(device, heads, false, gradient(layer, norm), heads,
                                      mu_buffer_at(saved->projected, first), weight(layer, norm),
                                      shape, layer->model->workspace);
    }
}

static mu_attention attention_of(const mu_transformer_layer *layer, const mu_activations *saved)
{
    const mu_transformer *model = layer->model;
    const mu_transformer_config *config = &model->config;
    bool slides = config->slides[layer->index];
    mu_buffer angles = slides ? model->local_angles : model->angles;
    return (mu_attention){
        .shape = {.samples = layer->samples,
                  .seq_len = model->options.seq_len,
                  .heads = config->heads,
                  .kv_heads = config->kv_heads,
                  .head_dim = config->head_dim},
        .method = model->options.attention,
        .window = slides ? config->window : 0,
        .document_starts = layer->document_starts,
        .qkv = saved->qkv,
        .out = saved->attended,
        .lse = saved->lse,
        .angles = config->lacks_rope[layer->index] ? (mu_buffer){0} : angles,
        .workspace = model->workspace,
    };
}

/* From attention's result to the gate and up projections. This is what `recompute_mlp` repeats. */
static void begin_mlp(const mu_transformer_layer *layer, const mu_activations *saved)
{
    project_and_add(layer, MU_LAYER_O, MU_LAYER_ATTENTION_POST_NORM, saved->middle,
                    saved->attention_out, saved->attended, saved->input);
    norm_and_project(layer, MU_LAYER_MLP_NORM, MU_LAYER_GATE, saved->gate_up, saved->middle);
}

void mu_decoder_forward(const mu_transformer_layer *layer, const mu_activations *saved,
                        mu_buffer output)
{
    const mu_transformer *model = layer->model;
    const mu_transformer_config *config = &model->config;
    mu_device *device = device_of(layer);
    mu_attention attention = attention_of(layer, saved);
    int64_t tokens = tokens_of(layer);

    norm_and_project(layer, MU_LAYER_ATTENTION_NORM, MU_LAYER_Q, saved->projected, saved->input);
    if (has(layer, MU_LAYER_Q_BIAS))
        device->ops->add_bias(device, saved->projected, weight(layer, MU_LAYER_Q_BIAS), tokens,
                              qkv_width(config));
    if (has(layer, MU_LAYER_Q_NORM))
        norm_heads(layer, saved);
    if (attention.angles.data)
        device->ops->rope(device, saved->qkv, attention.angles, attention.document_starts,
                          attention.shape, false);
    if (layer->max_logits.data)
        device->ops->max_logits(device, &attention, layer->max_logits);
    device->ops->attention(device, &attention);

    begin_mlp(layer, saved);
    if (!output.data && !has(layer, MU_LAYER_MLP_POST_NORM))
        return;
    (config->family->gelu ? device->ops->geglu : device->ops->swiglu)(
        device, model->inner, saved->gate_up, tokens, config->intermediate_size);
    project_and_add(layer, MU_LAYER_DOWN, MU_LAYER_MLP_POST_NORM, output, saved->mlp_out,
                    model->inner, saved->middle);
}

/* Whether a later layer's forward pass has overwritten what begin_mlp left. */
static bool must_repeat_mlp(const mu_transformer_layer *layer)
{
    const mu_transformer *model = layer->model;
    return model->options.recompute_mlp && !model->options.recompute &&
           layer->index < model->config.layers - 1;
}

void mu_decoder_backward(const mu_transformer_layer *layer, const mu_activations *saved)
{
    const mu_transformer *model = layer->model;
    const mu_transformer_config *config = &model->config;
    mu_device *device = device_of(layer);
    mu_attention attention = attention_of(layer, saved);
    mu_buffer qkv = model->qkv_gradient;
    int64_t tokens = tokens_of(layer);

    if (must_repeat_mlp(layer))
        begin_mlp(layer, saved);
    mu_buffer dy = post_norm_backward(layer, MU_LAYER_MLP_POST_NORM, saved->mlp_out);
    mu_linear_input_backward(projection(layer, MU_LAYER_DOWN), model->inner, dy);
    (config->family->gelu ? device->ops->geglu_backward : device->ops->swiglu_backward)(
        device, model->inner, saved->gate_up, tokens, config->intermediate_size);
    mu_linear_weight_backward(projection(layer, MU_LAYER_DOWN), dy, model->inner, MU_SET_GRADIENT);
    norm_and_project_backward(layer, MU_LAYER_MLP_NORM, MU_LAYER_GATE, saved->gate_up,
                              saved->middle);

    dy = post_norm_backward(layer, MU_LAYER_ATTENTION_POST_NORM, saved->attention_out);
    if (has(layer, MU_LAYER_O_BIAS))
        bias_backward(layer, MU_LAYER_O_BIAS, MU_LAYER_O_BIAS, dy);
    mu_linear_input_backward(projection(layer, MU_LAYER_O), model->inner, dy);
    mu_linear_weight_backward(projection(layer, MU_LAYER_O), dy, saved->attended, MU_SET_GRADIENT);
    device->ops->attention_backward(device, &attention, qkv, model->inner);
    if (has(layer, MU_LAYER_Q_NORM))
        norm_heads_backward(layer, saved, qkv);
    if (has(layer, MU_LAYER_Q_BIAS))
        bias_backward(layer, MU_LAYER_Q_BIAS, MU_LAYER_V_BIAS, qkv);
    norm_and_project_backward(layer, MU_LAYER_ATTENTION_NORM, MU_LAYER_Q, qkv, saved->input);
}

/* A few rows of logits at a time, each tile forward and at once backward. */
void mu_head_pass(const mu_transformer_layer *norm, const mu_transformer_layer *table,
                  mu_buffer input, const mu_micro_batch *batch)
{
    const mu_transformer *model = norm->model;
    mu_device *device = device_of(norm);
    int64_t hidden = model->config.hidden_size, vocabulary = model->config.vocab_size;
    mu_buffer gain = mu_parameter_weights(norm->buffers, norm->parameters);
    bool backward = norm->buffers.gradients.data;
    bool goes_on = backward && (!norm->is_lowest || norm->parameters->status == MU_TRAINED);

    device->ops->rmsnorm(device, model->normed, input, gain, stream_shape(norm));
    for (int64_t first = 0; first < tokens_of(norm); first += device->logit_rows) {
        mu_linear head = linear_of(table, table->parameters, 1);
        head.tokens = mu_min(device->logit_rows, tokens_of(norm) - first);
        head.padding = model->logit_stride - vocabulary;
        mu_buffer normed = mu_buffer_at(model->normed, first * hidden);
        mu_linear_forward(head, model->logits, normed, (mu_buffer){0});
        device->ops->cross_entropy(device, mu_buffer_at(model->layers.losses, first),
                                   backward ? model->logit_gradient : (mu_buffer){0}, model->logits,
                                   model->targets + first, head.tokens, vocabulary,
                                   model->logit_stride, batch->scale, batch->z_loss);
        if (backward) {
            mu_buffer dx = mu_buffer_at(model->normed_gradient, first * hidden);
            mu_linear_input_backward(head, goes_on ? dx : (mu_buffer){0}, model->logit_gradient);
            mu_linear_weight_backward(head, model->logit_gradient, normed,
                                      first > 0 ? MU_ADD_TO_GRADIENT : MU_SET_GRADIENT);
        }
    }
    if (goes_on)
        device->ops->rmsnorm_backward(device, model->stream_gradient, false,
                                      gain_gradient(norm, norm->parameters), model->normed_gradient,
                                      input, gain, stream_shape(norm), model->workspace);
}
