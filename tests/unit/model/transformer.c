/* The model on the CPU against the reference, and the reference against finite differences. */
#include "base/random.h"
#include "device/open.h"
#include "lm/data/header.h"
#include "lm/data/micro_batch.h"
#include "model/reference.h"
#include "shard/pass.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* More tokens than the head takes at once, and fewer samples than the model has room for. */
enum { SAMPLES = 3, SEQ_LEN = 37, TOKENS = SAMPLES * SEQ_LEN, LOGIT_ROWS = 48, VOCABULARY = 41 };

typedef struct {
    mu_transformer_config config;
    mu_layout layout;
    reference_model reference;
    bool packed;
    int32_t inputs[MU_TOKEN_INPUTS * TOKENS], targets[TOKENS];
    mu_micro_batch batch;
} example;

typedef struct {
    mu_dtype dtype;
    int threads, stage;
    bool recompute, recompute_mlp;
} settings;

typedef struct {
    mu_comm comm;
    mu_sharding sharding;
    mu_memory memory;
    mu_transformer *model;
    mu_weights weights;
    mu_gradients gradients;
} engine;

static int64_t size_of(const example *e, int parameter)
{
    return e->layout.parameters[parameter].rows * e->layout.parameters[parameter].columns;
}

/* Gains and biases are random too. All values are exact in 16 bits. */
static void fill_weights(example *e)
{
    for (int i = 0; i < e->layout.parameter_count; i++) {
        for (int64_t at = 0; at < size_of(e, i); at++)
            e->reference.weights[i][at] =
                (e->layout.parameters[i].role == MU_ROLE_GAIN && e->config.type != MU_GEMMA3) +
                ((double)(mu_random((uint64_t)i, (uint64_t)at) % 65) - 32) / 128;
    }
}

/* If the example is packed, a sixth of the tokens start a document, and as many are untrained. */
static void fill_batch(example *e, int64_t seq_len)
{
    int32_t tokens[TOKENS + 1];
    for (uint64_t i = 0; i <= TOKENS; i++) {
        static const uint32_t marks[6] = {MU_STARTS_DOCUMENT, MU_UNTRAINED};
        uint32_t mark = e->packed ? marks[mu_random(98, i) % 6] : 0;
        tokens[i] = (int32_t)(mu_random(99, i) % VOCABULARY | mark);
    }
    mu_token_batch batch = mu_token_batch_in(e->inputs, e->targets, SAMPLES, seq_len);
    for (int sample = 0; sample < SAMPLES; sample++)
        mu_token_batch_fill(&batch, sample, tokens + sample * seq_len);
    e->reference.seq_len = seq_len;
    e->batch = (mu_micro_batch){
        .samples = SAMPLES, .inputs = e->inputs, .targets = e->targets, .scale = 0.5f};
}

/* The state comes in as the config keys that set this example apart. */
static int set_up(void **state)
{
    mu_error error;
    json_t *given = json_pack("{si si si si si si si}", "vocab_size", VOCABULARY, "hidden_size", 20,
                              "intermediate_size", 35, "num_hidden_layers", 3,
                              "num_attention_heads", 4, "num_key_value_heads", 2, "head_dim", 10);
    assert_int_equal(json_object_update_new(given, json_loads(*state, 0, NULL)), 0);
    json_t *canonical = mu_transformer_config_canonical(given, &error);
    assert_non_null(canonical);
    example *e = *state = test_calloc(1, sizeof *e);
    e->config = mu_transformer_config_bind(canonical);
    e->packed = json_object_get(given, "packed");
    json_decref(canonical);
    json_decref(given);
    assert_true(mu_transformer_layout(&e->config, &e->layout, &error));
    e->reference = reference_create(&e->config, &e->layout, SEQ_LEN);
    fill_weights(e);
    fill_batch(e, SEQ_LEN);
    return 0;
}

static int tear_down(void **state)
{
    example *e = *state;
    reference_free(&e->reference);
    mu_layout_free(&e->layout);
    test_free(e);
    return 0;
}

static void take_memory(engine *fixture)
{
    mu_transformer_take_memory(fixture->model, &fixture->memory);
    mu_weights_take_memory(&fixture->weights, &fixture->memory);
    mu_gradients_take_memory(&fixture->gradients, &fixture->memory);
}

static void start(engine *fixture, const example *e, settings with)
{
    mu_error error;
    mu_device *device = mu_device_open("cpu", 0, with.threads, &error);
    assert_non_null(device);
    device->logit_rows = LOGIT_ROWS;
    *fixture = (engine){.comm = mu_comm_alone(0, 1),
                        .sharding = {.device = device,
                                     .comm = &fixture->comm,
                                     .layout = &e->layout,
                                     .dtype = with.dtype,
                                     .stage = with.stage},
                        .memory.device = device};
    mu_transformer_options options = {.device = device,
                                      .layout = &e->layout,
                                      .dtype = with.dtype,
                                      .max_samples = SAMPLES + 1,
                                      .seq_len = SEQ_LEN,
                                      .recompute = with.recompute,
                                      .recompute_mlp = with.recompute_mlp};
    fixture->model = mu_transformer_create(&e->config, options, &error);
    assert_non_null(fixture->model);
    assert_true(mu_weights_init(&fixture->weights, &fixture->sharding, &e->layout, &error));
    assert_true(mu_gradients_init(&fixture->gradients, &fixture->sharding, 1, 1, &error));
    take_memory(fixture);
    assert_true(mu_memory_allocate(&fixture->memory, &error));
    take_memory(fixture);
    assert_true(mu_layers_prepare(&fixture->model->layers, &error));
    for (int i = 0; i < e->layout.parameter_count; i++) {
        for (int64_t at = 0; at < size_of(e, i); at++)
            ((float *)fixture->weights.masters[i].data)[at] = (float)e->reference.weights[i][at];
    }
}

/* With what is NaN in every dtype, as an update may leave there. */
static void spoil_phases(const mu_memory *memory)
{
    char *end = memory->blocks[MU_MEMORY_WORKSPACE] + memory->sizes[MU_MEMORY_WORKSPACE];
    memset(end - memory->phase.largest, 0xff, (size_t)memory->phase.largest);
}

static void pass(engine *fixture, const example *e, bool backward)
{
    mu_error error;
    spoil_phases(&fixture->memory);
    mu_gradients_begin_round(&fixture->gradients, 0);
    mu_pass_queue(&(mu_pass){.layers = &fixture->model->layers,
                             .weights = &fixture->weights,
                             .gradients = backward ? &fixture->gradients : NULL,
                             .batch = e->batch});
    mu_gradients_end_round(&fixture->gradients);
    assert_true(fixture->sharding.device->ops->finish(fixture->sharding.device, &error));
}

static void stop(engine *fixture)
{
    mu_gradients_free(&fixture->gradients);
    mu_weights_free(&fixture->weights);
    mu_layers_destroy(&fixture->model->layers);
    mu_memory_release(&fixture->memory);
    mu_device_close(fixture->sharding.device);
}

static void expect_close(const char *name, mu_dtype dtype, const float *found,
                         const double *expected, int64_t count)
{
    static const double tolerances[] = {[MU_FP32] = 1e-5, [MU_BF16] = 6e-2, [MU_FP16] = 8e-3};
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < count; i++) {
        errors += pow(found[i] - expected[i], 2);
        squares += pow(expected[i], 2);
    }
    if (!(sqrt(errors / squares) < tolerances[dtype]))
        fail_msg("%s in %s is off by %g", name, mu_dtype_name(dtype), sqrt(errors / squares));
}

static void expect_same_bits(const example *e, const engine *first, settings with)
{
    engine fixture;
    start(&fixture, e, with);
    /* The later passes find the scratch memory used. */
    for (int round = 0; round < 3; round++) {
        pass(&fixture, e, round != 1);
        assert_memory_equal(fixture.model->layers.losses.data, first->model->layers.losses.data,
                            TOKENS * sizeof(float));
    }
    for (int i = 0; i < e->layout.parameter_count; i++)
        assert_memory_equal(fixture.gradients.totals[i].data, first->gradients.totals[i].data,
                            size_of(e, i) * sizeof(float));
    stop(&fixture);
}

static void compare_with_reference(example *e)
{
    double losses[TOKENS];
    reference_pass(&e->reference, &e->batch, losses);
    for (mu_dtype dtype = 0; dtype < MU_DTYPES; dtype++) {
        engine fixture;
        start(&fixture, e, (settings){.dtype = dtype, .threads = 1, .stage = 2});
        pass(&fixture, e, true);
        expect_close("the loss", dtype, fixture.model->layers.losses.data, losses, TOKENS);
        for (int i = 0; i < e->layout.parameter_count; i++)
            expect_close(e->layout.parameters[i].name, dtype, fixture.gradients.totals[i].data,
                         e->reference.gradients[i], size_of(e, i));
        expect_same_bits(e, &fixture,
                         (settings){.dtype = dtype, .threads = 2, .stage = 2, .recompute = true});
        expect_same_bits(
            e, &fixture,
            (settings){.dtype = dtype, .threads = 1, .stage = 2, .recompute_mlp = true});
        expect_same_bits(e, &fixture, (settings){.dtype = dtype, .threads = 3, .stage = 3});
        stop(&fixture);
    }
}

/* Moves every element of a parameter by `step` one way or the other; returns the predicted change.
 */
static double nudge(example *e, int parameter, double step)
{
    double change = 0;
    for (int64_t at = 0; at < size_of(e, parameter); at++) {
        double move = mu_random(7, (uint64_t)at) & 1 ? step : -step;
        e->reference.weights[parameter][at] += move;
        change += move * e->reference.gradients[parameter][at];
    }
    return change;
}

static void compare_with_finite_differences(example *e)
{
    const double step = 1e-6;
    fill_batch(e, 5);
    reference_zero_gradients(&e->reference);
    reference_pass(&e->reference, &e->batch, NULL);
    mu_micro_batch forward_only = e->batch;
    forward_only.scale = 0;
    for (int i = 0; i < e->layout.parameter_count; i++) {
        double slope = nudge(e, i, step) / step / e->batch.scale;
        double above = reference_pass(&e->reference, &forward_only, NULL);
        nudge(e, i, -2 * step);
        double measured = (above - reference_pass(&e->reference, &forward_only, NULL)) / (2 * step);
        nudge(e, i, step);
        if (!(fabs(measured - slope) < 1e-7 + 1e-6 * fabs(slope)))
            fail_msg("%s: the slope is %.9g, not %.9g", e->layout.parameters[i].name, measured,
                     slope);
    }
}

static void check(void **state)
{
    compare_with_reference(*state);
    compare_with_finite_differences(*state);
}

#define EXAMPLE(name, ...)                           \
    {                                                \
        name, check, set_up, tear_down, #__VA_ARGS__ \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        EXAMPLE("llama", {}),
        EXAMPLE("packed", {"packed" : true}),
        EXAMPLE("tied", {"tie_word_embeddings" : true, "num_key_value_heads" : 1}),
        EXAMPLE("one_layer_with_biases", {"num_hidden_layers" : 1, "attention_bias" : true}),
        EXAMPLE("qwen2", {"model_type" : "qwen2", "num_key_value_heads" : 4}),
        EXAMPLE("qwen3", {"model_type" : "qwen3", "head_dim" : 32, "tie_word_embeddings" : true}),
        EXAMPLE("mistral", {"model_type" : "mistral", "sliding_window" : 3, "packed" : true}),
        EXAMPLE("smollm3", {"model_type" : "smollm3", "no_rope_layers" : [ 1, 0, 1 ]}),
        EXAMPLE("gemma3", {
            "model_type" : "gemma3_text",
            "sliding_window" : 4,
            "sliding_window_pattern" : 2,
            "query_pre_attn_scalar" : 7,
            "attention_bias" : true,
            "rope_scaling" : {"type" : "linear", "factor" : 8}
        }),
        EXAMPLE("linear_rope", {"rope_scaling" : {"type" : "linear", "factor" : 4}}),
        EXAMPLE("llama3_rope", {
            "rope_theta" : 100,
            "rope_scaling" :
                {"rope_type" : "llama3", "factor" : 8, "original_max_position_embeddings" : 32}
        }),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
