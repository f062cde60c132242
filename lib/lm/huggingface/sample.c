#include "lm/huggingface/sample.h"

#include "base/elementary.h"
#include "base/random.h"
#include "lm/model/transformer.h"
#include "shard/pass.h"

#include <assert.h>
#include <math.h>

typedef struct {
    mu_comm comm;
    mu_sharding sharding;
    mu_memory memory;
    mu_weights weights;
    mu_transformer *model;
    int32_t *tokens; /* the end of the text so far, and zeros for the rest of a sample's inputs */
    int64_t length;
} sampler;

static void take_memory(sampler *s)
{
    mu_weights_take_memory(&s->weights, &s->memory);
    mu_transformer_take_memory(s->model, &s->memory);
    s->tokens = mu_memory_take_bytes(&s->memory, MU_MEMORY_HOST, s->model->layers.input_bytes);
}

static bool load(sampler *s, mu_trained *trained, int64_t seq_len, mu_error *error)
{
    mu_transformer_options options = {.device = s->sharding.device,
                                      .layout = &trained->layout,
                                      .dtype = s->sharding.dtype,
                                      .max_samples = 1,
                                      .seq_len = seq_len,
                                      .recompute = true};
    if (!mu_trained_check_base(trained, error) ||
        !mu_weights_init(&s->weights, &s->sharding, &trained->layout, error) ||
        !(s->model = mu_transformer_create(&trained->config, options, error)))
        return false;
    take_memory(s);
    if (!mu_memory_allocate(&s->memory, error))
        return false;
    take_memory(s);
    for (int i = 0; i < trained->weights.count; i++) {
        if (!mu_trained_read(trained, i, trained->weights.items[i].held, s->weights.masters[i].data,
                             error))
            return false;
    }
    return mu_layers_prepare(&s->model->layers, error);
}

static void append(sampler *s, int32_t token)
{
    if (s->length == s->model->options.seq_len)
        memmove(s->tokens, s->tokens + 1, (size_t)--s->length * sizeof *s->tokens);
    s->tokens[s->length++] = token;
}

/* The largest of the logits plus Gumbel noise is a draw from their softmax. */
static int32_t draw(const sampler *s, double temperature, uint64_t key)
{
    const mu_transformer_config *config = &s->model->config;
    int head_index = config->tied ? 0 : s->sharding.layout->parameter_count - 2;
    const float *head = s->weights.masters[head_index].data;
    const float *state =
        (const float *)s->model->normed.data + (s->length - 1) * config->hidden_size;
    int32_t best = 0;
    double best_score = -INFINITY;
    for (int32_t token = 0; token < mu_min(config->vocab_size, MU_BYTE_TOKENS); token++) {
        double uniform = ((double)(mu_random(key, (uint64_t)token) >> 12) + 0.5) * 0x1p-52;
        double score = -temperature * mu_ln(-mu_ln(uniform));
        for (int64_t i = 0; i < config->hidden_size; i++)
            score += (double)head[token * config->hidden_size + i] * state[i];
        if (score > best_score) {
            best = token;
            best_score = score;
        }
    }
    return best;
}

static bool generate(sampler *s, const mu_sample_request *request, mu_error *error)
{
    mu_device *device = s->sharding.device;
    for (const uint8_t *byte = (const uint8_t *)request->prompt; *byte; byte++) {
        if (*byte >= s->model->config.vocab_size)
            return mu_fail(error, MU_CONFIG,
                           "the prompt has the byte %d, outside the model's vocabulary", *byte);
        append(s, *byte);
    }
    mu_pass pass = {.layers = &s->model->layers,
                    .weights = &s->weights,
                    .batch = {.samples = 1, .inputs = s->tokens, .targets = s->tokens}};
    uint64_t key = mu_random_key(request->seed, "sample");
    for (int64_t i = 0; i < request->count; i++) {
        mu_pass_queue(&pass);
        if (!device->ops->finish(device, error))
            return false;
        int32_t token = draw(s, request->temperature, mu_random(key, (uint64_t)i));
        if (token == 0 || !request->emit(request->context, (char)token))
            break;
        append(s, token);
    }
    return true;
}

bool mu_sample(mu_trained *trained, mu_device *device, const mu_sample_request *request,
               mu_error *error)
{
    assert(device->is_host && request->prompt[0]);
    if (!trained->byte_level)
        return mu_fail(error, MU_CONFIG,
                       "the model's %" PRId64 " tokens are not bytes; write it out with muonctl "
                       "export, and generate with transformers",
                       trained->config.vocab_size);
    int64_t whole = (int64_t)strlen(request->prompt) + request->count;
    sampler s = {.comm = mu_comm_alone(0, 1), .memory.device = device};
    s.sharding = (mu_sharding){.device = device,
                               .comm = &s.comm,
                               .layout = &trained->layout,
                               .dtype = MU_FP32,
                               .stage = 2};
    bool ok =
        load(&s, trained, trained->seq_len ? mu_min(trained->seq_len, whole) : whole, error) &&
        generate(&s, request, error);
    mu_memory_release(&s.memory);
    if (s.model)
        mu_layers_destroy(&s.model->layers);
    mu_weights_free(&s.weights);
    return ok;
}
