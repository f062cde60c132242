#include "engine/mlp.h"

#include "base/json.h"
#include "base/random.h"
#include "shard/pass.h"

#include <math.h>

enum { MAX_LAYERS = 8, SAMPLES_PER_EPOCH = 1000 };

typedef struct {
    int64_t width, layers, classes;
} mlp_config;

static const mu_key keys[] = {
    {"width", MU_KEY_INTEGER, offsetof(mlp_config, width), .min = 8, .max = 1024,
     .help = "the size of a sample and of each layer's output"},
    {"layers", MU_KEY_INTEGER, offsetof(mlp_config, layers), .min = 1, .max = MAX_LAYERS,
     .help = "the number of layers before the head"},
    {"classes", MU_KEY_INTEGER, offsetof(mlp_config, classes), .min = 2, .max = 8,
     .help = "the number of classes"},
    {0},
};

static json_t *canonical(json_t *given, mu_error *error)
{
    return mu_keys_refuse_unknown(keys, NULL, "model.", given, error)
               ? mu_keys_complete(keys, "model.", given, NULL, error)
               : NULL;
}

static mlp_config config_of(json_t *values)
{
    mlp_config config;
    mu_keys_bind(keys, values, &config);
    return config;
}

static mu_text describe(json_t *values)
{
    return mu_text_of("an MLP of width %" PRId64, config_of(values).width);
}

static bool make_layout(const mu_model *table, json_t *values, mu_layout *layout, mu_error *error)
{
    mlp_config config = config_of(values);
    int count = (int)config.layers + 1;
    if (!mu_layout_reserve(layout, count, 2 * config.layers + 1, error))
        return false;
    for (int i = 0; i < config.layers; i++) {
        mu_pass_begin_layer(layout, count, MU_UNTIED);
        mu_layout_add(layout, mu_text_of("layers.%d.weight", i).text, MU_ROLE_MATRIX,
                      2 * config.width, config.width);
        mu_layout_add(layout, mu_text_of("layers.%d.bias", i).text, MU_ROLE_BIAS, 2 * config.width,
                      1);
    }
    mu_pass_begin_layer(layout, count, MU_UNTIED);
    mu_layout_add(layout, "head.weight", MU_ROLE_TABLE, config.classes, config.width);
    return true;
}

/* With biases of 1, each layer starts close to a linear one. */
static void initial_values(json_t *values, const mu_parameter *parameter, uint64_t seed,
                           mu_normal_sampler *normal, mu_range elements, float *weights)
{
    normal(mu_random_key(seed, parameter->name), elements.first, elements.count,
           0.5 / sqrt((double)config_of(values).width), weights);
    for (int64_t i = 0; parameter->role == MU_ROLE_BIAS && i < elements.count; i++)
        weights[i] += 1;
}

static double flops(json_t *values, const mu_settings *settings)
{
    mlp_config config = config_of(values);
    return 6 * (double)(config.width * (2 * config.width * config.layers + config.classes));
}

typedef struct {
    mu_layers layers;
    mlp_config config;
    const mu_layout *layout;
    mu_device *device;
    mu_dtype dtype;
    int64_t max_samples;

    mu_buffer features; /* fp32, as the data gives them */
    int32_t *targets;
    mu_buffer inputs[MAX_LAYERS + 1], gate_ups[MAX_LAYERS];
    mu_buffer gradient; /* of the output of the layer whose backward pass comes next */
    mu_buffer logits, logit_gradient;
} mlp;

static void destroy(mu_layers *layers)
{
    free(layers);
}

static mu_buffer per_sample(const mlp *m, mu_memory *memory, mu_dtype dtype, int64_t width)
{
    return mu_memory_take(memory, MU_MEMORY_ACTIVATIONS, dtype, m->max_samples * width);
}

static void take_memory(mu_layers *layers, mu_memory *memory)
{
    mlp *m = (mlp *)layers;
    int64_t width = m->config.width;
    for (int i = 0; i <= m->config.layers; i++)
        m->inputs[i] = per_sample(m, memory, m->dtype, width);
    for (int i = 0; i < m->config.layers; i++)
        m->gate_ups[i] = layers->recompute && i > 0 ? m->gate_ups[0]
                                                    : per_sample(m, memory, m->dtype, 2 * width);
    m->features = per_sample(m, memory, MU_FP32, width);
    m->targets =
        mu_memory_take_bytes(memory, MU_MEMORY_ACTIVATIONS, m->max_samples * layers->target_bytes);
    m->gradient = per_sample(m, memory, m->dtype, width);
    m->logits = per_sample(m, memory, MU_FP32, m->config.classes);
    m->logit_gradient = per_sample(m, memory, m->dtype, m->config.classes);
    layers->losses = per_sample(m, memory, MU_FP32, 1);
}

/* y[samples, outputs] = x w', where x is the layer's input and w is its first parameter. */
static void linear_forward(const mlp *m, const mu_layer *layer, mu_buffer y, int64_t outputs)
{
    int64_t width = m->config.width;
    m->device->ops->matmul(m->device,
                           &(mu_matmul){.m = layer->batch->samples,
                                        .n = outputs,
                                        .k = width,
                                        .a = {m->inputs[layer->index], width},
                                        .b = {layer->own.weights, width, .transposed = true},
                                        .out = y,
                                        .alpha = 1});
}

/* The gradient of the layer's weight (0) or bias (1). It is absent if that is frozen. */
static mu_buffer gradient_of(const mlp *m, const mu_layer *layer, int parameter)
{
    int first = m->layout->layers[layer->index].first;
    return mu_parameter_gradient(layer->own, &m->layout->parameters[first + parameter]);
}

/* dw = dy' x, and dx = dy w. */
static void linear_backward(const mlp *m, const mu_layer *layer, mu_buffer dy, int64_t outputs)
{
    int64_t samples = layer->batch->samples, width = m->config.width;
    mu_buffer dw = gradient_of(m, layer, 0);
    if (dw.data)
        m->device->ops->matmul(m->device, &(mu_matmul){.m = outputs,
                                                       .n = width,
                                                       .k = samples,
                                                       .a = {dy, outputs, .transposed = true},
                                                       .b = {m->inputs[layer->index], width},
                                                       .out = dw,
                                                       .alpha = 1});
    if (!layer->is_lowest)
        m->device->ops->matmul(m->device, &(mu_matmul){.m = samples,
                                                       .n = width,
                                                       .k = outputs,
                                                       .a = {dy, outputs},
                                                       .b = {layer->own.weights, width},
                                                       .out = m->gradient,
                                                       .alpha = 1});
}

static void upload(const mlp *m, const mu_micro_batch *batch)
{
    mu_device *device = m->device;
    device->ops->upload_pinned(device, m->features.data, batch->inputs,
                               batch->samples * m->layers.input_bytes);
    device->ops->upload_pinned(device, m->targets, batch->targets,
                               batch->samples * m->layers.target_bytes);
    device->ops->convert(device, m->inputs[0], m->features, batch->samples * m->config.width);
}

static void forward(mu_layers *layers, const mu_layer *layer)
{
    const mlp *m = (mlp *)layers;
    int64_t samples = layer->batch->samples, width = m->config.width;
    mu_buffer gate_up = m->gate_ups[layer->index];
    if (layer->index == 0 && !layer->recomputing)
        upload(m, layer->batch);
    linear_forward(m, layer, gate_up, 2 * width);
    m->device->ops->add_bias(m->device, gate_up,
                             mu_buffer_at(layer->own.weights, 2 * width * width), samples,
                             2 * width);
    if (!layer->recomputing)
        m->device->ops->swiglu(m->device, m->inputs[layer->index + 1], gate_up, samples, width);
}

static void backward(mu_layers *layers, const mu_layer *layer)
{
    const mlp *m = (mlp *)layers;
    int64_t samples = layer->batch->samples, width = m->config.width;
    mu_buffer gate_up = m->gate_ups[layer->index];
    m->device->ops->swiglu_backward(m->device, m->gradient, gate_up, samples, width);
    if (gradient_of(m, layer, 1).data)
        m->device->ops->bias_backward(m->device, gradient_of(m, layer, 1), gate_up, samples,
                                      2 * width);
    linear_backward(m, layer, gate_up, 2 * width);
}

static void loss(mu_layers *layers, const mu_layer *layer)
{
    const mlp *m = (mlp *)layers;
    int64_t classes = m->config.classes;
    bool trains = layer->own.gradients.data;
    linear_forward(m, layer, m->logits, classes);
    m->device->ops->cross_entropy(m->device, layers->losses,
                                  trains ? m->logit_gradient : (mu_buffer){0}, m->logits,
                                  m->targets, layer->batch->samples, classes, classes,
                                  layer->batch->scale, layer->batch->z_loss);
    if (trains)
        linear_backward(m, layer, m->logit_gradient, classes);
}

static mu_layers *create_layers(const mu_model *table, json_t *values, const mu_layout *layout,
                                const mu_settings *settings, mu_device *device, mu_error *error)
{
    static const mu_layers_ops ops = {
        .destroy = destroy,
        .take_memory = take_memory,
        .forward = forward,
        .backward = backward,
        .loss = loss,
    };
    mlp_config config = config_of(values);
    mlp *m = mu_allocate(1, sizeof *m, error);
    if (!m)
        return NULL;
    *m = (mlp){.layers = {.ops = &ops,
                          .input_bytes = config.width * (int64_t)sizeof(float),
                          .target_bytes = sizeof(int32_t),
                          .losses_per_sample = 1,
                          .recompute = settings->train.recompute},
               .config = config,
               .layout = layout,
               .device = device,
               .dtype = settings->train.dtype,
               .max_samples = settings->train.micro_batch_size};
    return &m->layers;
}

typedef struct {
    mu_data data;
    mlp_config config;
    mu_text name;
    uint64_t key;
} vectors;

static void close_vectors(mu_data *data)
{
    free(data);
}

static int64_t count_vectors(const mu_data *data)
{
    return SAMPLES_PER_EPOCH;
}

static bool read_vectors(const mu_data *data, mu_range positions, void *inputs, void *targets,
                         mu_error *error)
{
    const vectors *v = (const vectors *)data;
    int64_t width = v->config.width;
    for (int64_t i = 0; i < positions.count; i++) {
        float *features = (float *)inputs + i * width;
        mu_random_normal(v->key, (positions.first + i) % SAMPLES_PER_EPOCH * width, width, 1,
                         features);
        int32_t largest = 0;
        for (int32_t place = 1; place < v->config.classes; place++)
            largest = features[place] > features[largest] ? place : largest;
        ((int32_t *)targets)[i] = largest;
    }
    return true;
}

static json_t *record_vectors(const mu_data *data, int64_t samples)
{
    return json_pack("{sI ss}", "samples", (json_int_t)samples, "name",
                     ((const vectors *)data)->name.text);
}

static bool compare_vectors(const mu_data *data, json_t *record, mu_data_match *match,
                            mu_error *error)
{
    bool same = strcmp(mu_json_get_text(record, "name"), ((const vectors *)data)->name.text) == 0;
    *match = same ? MU_DATA_SAME : MU_DATA_OTHER;
    return true;
}

static mu_data *open_data(const mu_model *table, json_t *values, const mu_settings *settings,
                          const mu_data_request *request, mu_error *error)
{
    static const mu_data_ops ops = {
        .close = close_vectors,
        .size = count_vectors,
        .read = read_vectors,
        .record = record_vectors,
        .compare = compare_vectors,
    };
    const char *name = json_string_value(json_array_get(request->list, 0));
    if (!name) {
        mu_error_set(error, MU_DATA, "%s must be a name", request->key);
        return NULL;
    }
    vectors *v = mu_allocate(1, sizeof *v, error);
    if (!v)
        return NULL;
    *v = (vectors){.data.ops = &ops,
                   .config = config_of(values),
                   .name = mu_text_of("%s", name),
                   .key = mu_random_key((uint64_t)settings->seed, name)};
    return &v->data;
}

const mu_model mlp_model = {
    .usage = "an object with width, layers and classes",
    .canonical = canonical,
    .describe = describe,
    .layout = make_layout,
    .initial_values = initial_values,
    .create_layers = create_layers,
    .flops = flops,
    .open_data = open_data,
};
