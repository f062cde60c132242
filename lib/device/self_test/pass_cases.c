#include "device/self_test/pass_cases.h"

static const mu_buffer absent;

static int64_t tokens_of(const mu_model_shapes *model)
{
    return model->attention.samples * model->attention.seq_len;
}

static int64_t qkv_width(const mu_model_shapes *model)
{
    return (model->attention.heads + 2 * model->attention.kv_heads) * model->attention.head_dim;
}

/* The rows of the logits are padded to a multiple of 8. */
static int64_t output_stride(const mu_model_case *layer)
{
    return layer->role == MU_CASE_HEAD ? mu_round_up(layer->outputs, 8) : layer->outputs;
}

static void linear_forward(mu_case_context *c)
{
    const mu_model_case *l = c->which;
    mu_matmul p = {.m = l->rows, .n = l->outputs, .k = l->inputs, .alpha = 1, .beta = 1};
    p.a = (mu_matrix){mu_case_values(c, MU_READ, p.m * p.k), p.k, false};
    p.b = (mu_matrix){mu_case_values(c, MU_READ, p.n * p.k), p.k, true};
    p.out_padding = output_stride(l) - p.n;
    p.out = (l->role == MU_CASE_HEAD ? mu_case_floats : mu_case_values)(c, MU_WRITTEN,
                                                                        p.m * output_stride(l));
    p.addend = l->role == MU_CASE_RESIDUAL ? mu_case_values(c, MU_READ, p.m * p.n) : absent;
    mu_case_measure_matmul(c, &p);
}

static void linear_input_backward(mu_case_context *c)
{
    const mu_model_case *l = c->which;
    mu_matmul p = {.m = l->rows, .n = l->inputs, .k = l->outputs, .alpha = 1};
    p.a = (mu_matrix){mu_case_values(c, MU_READ, p.m * output_stride(l)), output_stride(l), false};
    p.b = (mu_matrix){mu_case_values(c, MU_READ, p.k * p.n), p.n, false};
    p.out = mu_case_values(c, MU_WRITTEN, p.m * p.n);
    mu_case_measure_matmul(c, &p);
}

static void linear_weight_backward(mu_case_context *c)
{
    const mu_model_case *l = c->which;
    mu_matmul p = {.m = l->outputs, .n = l->inputs, .k = l->rows, .alpha = 1, .beta = 1};
    p.a = (mu_matrix){mu_case_values(c, MU_READ, p.k * output_stride(l)), output_stride(l), true};
    p.b = (mu_matrix){mu_case_values(c, MU_READ, p.k * p.n), p.n, false};
    p.out = mu_case_floats(c, l->role == MU_CASE_HEAD ? MU_UPDATED : MU_WRITTEN, p.m * p.n);
    p.addend = l->role == MU_CASE_HEAD ? p.out : absent;
    mu_case_measure_matmul(c, &p);
}

/* Counts the forward pass's two matmuls, over the causal half of the scores. */
static mu_attention prepare_attention(mu_case_context *c)
{
    mu_attention call = {.shape = c->model->attention, .method = c->which->method};
    const mu_attention_shape *shape = &call.shape;
    mu_test_case *test = c->test;
    int64_t tokens = tokens_of(c->model), queries = tokens * shape->heads * shape->head_dim;
    test->slack = (c->model->dtype == MU_FP32 ? 8 : 4) * mu_test_operand_rounding(c->model->dtype);
    call.qkv = mu_case_values(c, MU_READ, tokens * qkv_width(c->model));
    call.out = mu_case_values(c, MU_WRITTEN, queries);
    call.lse = mu_case_floats(c, MU_WRITTEN, tokens * shape->heads);
    mu_test_ignore_last(test);
    call.angles = mu_case_floats(c, MU_UNUSED, shape->seq_len * shape->head_dim);
    call.workspace = mu_test_workspace(
        test, test->device->ops->attention_workspace(test->device, *shape, call.method));
    c->cost.flops = 2 * (double)queries * (double)(shape->seq_len + 1);
    return call;
}

static void attention_forward(mu_case_context *c)
{
    mu_attention call = prepare_attention(c);
    MU_CASE_MEASURE(c, attention, &call);
}

/* It needs four matmuls. Computing the scores again is the kernel's own choice. */
static void attention_backward(mu_case_context *c)
{
    mu_attention call = prepare_attention(c);
    int64_t tokens = tokens_of(c->model);
    mu_buffer out_gradient =
        mu_case_values(c, MU_READ, tokens * call.shape.heads * call.shape.head_dim);
    mu_buffer qkv_gradient = mu_case_values(c, MU_WRITTEN, tokens * qkv_width(c->model));
    c->cost.flops *= 2;
    MU_TEST_CALL(c->test, attention, &call);
    MU_CASE_MEASURE(c, attention_backward, &call, qkv_gradient, out_gradient);
}

static void rope(mu_case_context *c)
{
    mu_attention_shape shape = c->model->attention;
    int64_t tokens = tokens_of(c->model), turned = (shape.heads + shape.kv_heads) * shape.head_dim;
    mu_buffer angles = mu_case_floats(c, MU_READ, shape.seq_len * shape.head_dim);
    mu_buffer qkv = mu_case_values(c, MU_UNUSED, tokens * qkv_width(c->model));
    c->cost.bytes += (double)(MU_UPDATED * tokens * turned * mu_dtype_size(qkv.dtype));
    MU_CASE_MEASURE(c, rope, qkv, angles, (mu_document_starts){0}, shape, false);
}

/* The case's `outputs` are the segments in a row, and its `inputs` their width. */
static mu_rmsnorm_shape norm_shape(const mu_model_case *norm)
{
    return (mu_rmsnorm_shape){.rows = norm->rows,
                              .segments = norm->outputs,
                              .width = norm->inputs,
                              .stride = norm->outputs * norm->inputs,
                              .eps = 1e-5f};
}

static void rmsnorm_forward(mu_case_context *c)
{
    mu_rmsnorm_shape shape = norm_shape(c->which);
    mu_buffer in = mu_case_values(c, MU_READ, shape.rows * shape.stride);
    mu_buffer weight = mu_case_values(c, MU_READ, shape.width);
    mu_buffer out = mu_case_values(c, MU_WRITTEN, shape.rows * shape.stride);
    MU_CASE_MEASURE(c, rmsnorm, out, in, weight, shape);
}

static void rmsnorm_backward(mu_case_context *c)
{
    mu_rmsnorm_shape shape = norm_shape(c->which);
    mu_device *device = c->test->device;
    int64_t count = shape.rows * shape.stride;
    bool adds = c->which->role == MU_CASE_RESIDUAL;
    mu_buffer in = mu_case_values(c, MU_READ, count),
              out_gradient = mu_case_values(c, MU_READ, count);
    mu_buffer weight = mu_case_values(c, MU_READ, shape.width);
    mu_buffer in_gradient = mu_case_values(c, adds ? MU_UPDATED : MU_WRITTEN, count);
    mu_buffer weight_gradient = mu_case_floats(c, MU_WRITTEN, shape.width);
    void *workspace = mu_test_workspace(c->test, device->ops->rmsnorm_workspace(device, shape));
    MU_CASE_MEASURE(c, rmsnorm_backward, in_gradient, adds, weight_gradient, out_gradient, in,
                    weight, shape, workspace);
}

static void bias_forward(mu_case_context *c)
{
    int64_t rows = tokens_of(c->model), width = qkv_width(c->model);
    mu_buffer bias = mu_case_values(c, MU_READ, width),
              out = mu_case_values(c, MU_UPDATED, rows * width);
    MU_CASE_MEASURE(c, add_bias, out, bias, rows, width);
}

static void bias_backward(mu_case_context *c)
{
    int64_t rows = tokens_of(c->model), width = qkv_width(c->model);
    mu_buffer out_gradient = mu_case_values(c, MU_READ, rows * width),
              gradient = mu_case_floats(c, MU_WRITTEN, width);
    MU_CASE_MEASURE(c, bias_backward, gradient, out_gradient, rows, width);
}

static void swiglu_forward(mu_case_context *c)
{
    int64_t rows = tokens_of(c->model), width = c->model->intermediate;
    mu_buffer gate_up = mu_case_values(c, MU_READ, 2 * rows * width),
              out = mu_case_values(c, MU_WRITTEN, rows * width);
    MU_CASE_MEASURE(c, swiglu, out, gate_up, rows, width);
}

static void swiglu_backward(mu_case_context *c)
{
    int64_t rows = tokens_of(c->model), width = c->model->intermediate;
    mu_buffer gate_up = mu_case_values(c, MU_UPDATED, 2 * rows * width);
    mu_buffer out = mu_case_values(c, MU_UPDATED, rows * width);
    MU_CASE_MEASURE(c, swiglu_backward, out, gate_up, rows, width);
}

/* Only the table's rows that the tokens name are touched. */
static void embedding_forward(mu_case_context *c)
{
    int64_t rows = tokens_of(c->model), width = c->model->hidden;
    const int32_t *tokens = mu_test_indices(c->test, rows, c->model->vocabulary);
    mu_buffer table = mu_case_values(c, MU_UNUSED, c->model->vocabulary * width);
    mu_buffer out = mu_case_values(c, MU_WRITTEN, rows * width);
    c->cost.bytes +=
        (double)(mu_min(rows, c->model->vocabulary) * width * mu_dtype_size(out.dtype));
    MU_CASE_MEASURE(c, embed, out, table, tokens, rows, width);
}

static void embedding_backward(mu_case_context *c)
{
    int64_t rows = tokens_of(c->model), width = c->model->hidden;
    const int32_t *tokens = mu_test_indices(c->test, rows, c->model->vocabulary);
    mu_buffer gradient = mu_case_floats(c, MU_UNUSED, c->model->vocabulary * width);
    mu_buffer out_gradient = mu_case_values(c, MU_READ, rows * width);
    c->cost.bytes +=
        (double)(MU_UPDATED * mu_min(rows, c->model->vocabulary) * width * mu_dtype_size(MU_FP32));
    MU_CASE_MEASURE(c, embed_backward, gradient, out_gradient, tokens, rows, width);
}

static void cross_entropy(mu_case_context *c)
{
    int64_t rows = c->which->rows, width = c->which->outputs, stride = output_stride(c->which);
    const int32_t *targets = mu_test_indices(c->test, rows, width);
    mu_buffer logits = mu_case_floats(c, MU_READ, rows * stride);
    mu_test_ignore_last(c->test);
    mu_buffer gradient = mu_case_values(c, MU_WRITTEN, rows * stride),
              losses = mu_case_floats(c, MU_WRITTEN, rows);
    MU_CASE_MEASURE(c, cross_entropy, losses, gradient, logits, targets, rows, width, stride, 1, 0);
}

static void gradient_sum(mu_case_context *c)
{
    mu_buffer term = mu_case_floats(c, MU_READ, mu_case_area(c)),
              sum = mu_case_floats(c, MU_UPDATED, mu_case_area(c));
    MU_CASE_MEASURE(c, accumulate, sum, term, c->model->dtype, false, mu_case_area(c));
}

/* The two devices may arrange a digest's words differently, so only its value is compared. */
static void *new_digest(mu_case_context *c, int64_t bytes)
{
    mu_buffer digest = {mu_test_workspace(c->test, bytes), MU_FP32};
    MU_TEST_CALL(c->test, zero, digest, bytes / mu_dtype_size(MU_FP32));
    return digest.data;
}

static void fetch_digest(mu_case_context *c, void *to, const void *digest, int64_t bytes)
{
    MU_TEST_CALL(c->test, download, to, digest, bytes);
    if (c->test->failure.code == MU_OK)
        c->test->device->ops->finish(c->test->device, &c->test->failure);
}

static void compare_exactly(mu_case_context *c, double value)
{
    double *place = mu_test_doubles(c->test, 1);
    MU_TEST_CALL(c->test, upload, place, &value, sizeof value);
    c->test->slack = 1e-15;
}

static void loss_sum(mu_case_context *c)
{
    mu_sum sum = {0}, *digest = new_digest(c, sizeof sum);
    const float *losses = mu_case_floats(c, MU_READ, tokens_of(c->model)).data;
    MU_CASE_MEASURE(c, sum_exactly, digest, losses, tokens_of(c->model));
    fetch_digest(c, &sum, digest, sizeof sum);
    compare_exactly(c, mu_sum_value(&sum));
}

static void gradient_checksum(mu_case_context *c)
{
    uint64_t words[MU_CHECKSUM_WORDS] = {0}, *digest = new_digest(c, sizeof words);
    const float *gradient = mu_case_floats(c, MU_READ, mu_case_area(c)).data;
    MU_CASE_MEASURE(c, checksum, digest, gradient, 0, mu_case_area(c));
    fetch_digest(c, words, digest, sizeof words);
    compare_exactly(c, (double)mu_checksum_value(words));
}

static void list_matmuls(mu_model_cases *cases, const mu_model_shapes *model)
{
    int64_t hidden = model->hidden, queries = model->attention.heads * model->attention.head_dim;
    enum { QKV, O, GATE_UP, DOWN, HEAD, LINEARS };
    mu_model_case linears[LINEARS] = {
        [QKV] = mu_case_matrix("qkv", qkv_width(model), hidden),
        [O] = mu_case_matrix("o", hidden, queries),
        [GATE_UP] = mu_case_matrix("gate_up", 2 * model->intermediate, hidden),
        [DOWN] = mu_case_matrix("down", hidden, model->intermediate),
        [HEAD] = mu_case_matrix("head", model->vocabulary, hidden),
    };
    linears[O].role = linears[DOWN].role = MU_CASE_RESIDUAL;
    linears[HEAD].role = MU_CASE_HEAD;
    for (int i = 0; i < LINEARS; i++) {
        int64_t tokens = tokens_of(model);
        linears[i].rows = i == HEAD ? mu_min(tokens, model->logit_rows) : tokens;
        int64_t calls = i == HEAD ? mu_divide_up(tokens, model->logit_rows) : model->layers;
        mu_case_add(cases, linears[i], "forward", linear_forward, calls);
        mu_case_add(cases, linears[i], "input gradient", linear_input_backward, calls);
        mu_case_add(cases, linears[i], "weight gradient", linear_weight_backward, calls);
        if (i == HEAD)
            mu_case_add(cases, linears[i], "cross entropy", cross_entropy, calls);
    }
}

static void list_attention(mu_model_cases *cases, const mu_model_shapes *model,
                           mu_attention_method method, const char *name)
{
    mu_model_case attention = {.name = mu_text_of("%s attention", name), .method = method};
    int64_t calls = method == model->method ? model->layers : 0;
    mu_case_add(cases, attention, "forward", attention_forward, calls);
    mu_case_add(cases, attention, "backward", attention_backward, calls);
}

static void list_row_operations(mu_model_cases *cases, const mu_model_shapes *model)
{
    const mu_model_case plain = {0};
    const mu_attention_shape *shape = &model->attention;
    int64_t layers = model->layers;
    mu_model_case norm = mu_case_matrix("rmsnorm", 1, model->hidden);
    mu_model_case qk_norm =
        mu_case_matrix("qk-norm", shape->heads + shape->kv_heads, shape->head_dim);
    norm.rows = qk_norm.rows = tokens_of(model);
    norm.role = MU_CASE_RESIDUAL;
    mu_case_add(cases, norm, "forward", rmsnorm_forward,
                4 * layers + 1); /* the backward pass redoes it */
    mu_case_add(cases, norm, "backward", rmsnorm_backward, 2 * layers + 1);
    if (model->qk_norm) {
        mu_case_add(cases, qk_norm, "forward", rmsnorm_forward, layers);
        mu_case_add(cases, qk_norm, "backward", rmsnorm_backward, layers);
    }
    if (model->qkv_bias) {
        mu_case_add(cases, plain, "bias forward", bias_forward, layers);
        mu_case_add(cases, plain, "bias backward", bias_backward, layers);
    }
    mu_case_add(cases, plain, "rope", rope, layers);
    mu_case_add(cases, plain, "swiglu forward", swiglu_forward, layers);
    mu_case_add(cases, plain, "swiglu backward", swiglu_backward, layers);
    mu_case_add(cases, plain, "embedding forward", embedding_forward, 1);
    mu_case_add(cases, plain, "embedding backward", embedding_backward, 1);
    int64_t layer_rows =
        qkv_width(model) + shape->heads * shape->head_dim + 3 * model->intermediate;
    mu_model_case layer = mu_case_matrix("layer", layer_rows, model->hidden);
    mu_case_add(cases, layer, "gradient sum", gradient_sum, layers);
    mu_case_add(cases, layer, "gradient checksum", gradient_checksum, 0);
    mu_case_add(cases, plain, "loss sum", loss_sum, 1);
}

void mu_pass_cases_list(mu_model_cases *cases, const mu_model_shapes *model)
{
    list_matmuls(cases, model);
    if (mu_attention_can_fuse(model->dtype, model->attention.head_dim))
        list_attention(cases, model, MU_ATTENTION_FUSED, "fused");
    list_attention(cases, model, MU_ATTENTION_UNFUSED, "unfused");
    list_row_operations(cases, model);
}
