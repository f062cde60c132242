#include "lm/model/linear.h"

/* Some columns of a buffer with a row per token. */
typedef mu_strided columns;

static int64_t inputs_of(mu_linear l)
{
    return l.matrices->columns;
}

static int64_t outputs_of(mu_linear l)
{
    int64_t outputs = 0;
    for (int i = 0; i < l.count; i++)
        outputs += l.matrices[i].rows;
    return outputs;
}

/* out = alpha in w' + addend, or with w in place of w' for the backward pass. */
static void apply(mu_linear l, columns out, columns in, mu_buffer addend, float alpha, bool forward)
{
    int64_t width = forward ? outputs_of(l) : inputs_of(l);
    l.device->ops->matmul(l.device, &(mu_matmul){.m = l.tokens,
                                                 .n = width,
                                                 .k = forward ? inputs_of(l) : outputs_of(l),
                                                 .a = {in.buffer, in.stride},
                                                 .b = {mu_parameter_weights(l.layer, l.matrices),
                                                       inputs_of(l), forward},
                                                 .out = out.buffer,
                                                 .addend = addend,
                                                 .alpha = alpha,
                                                 .beta = 1,
                                                 .out_padding = out.stride - width,
                                                 .b_version = l.layer.version});
}

static void project(mu_linear l, columns y, columns x, mu_buffer addend, float alpha)
{
    apply(l, y, x, addend, alpha, true);
}

static void project_back(mu_linear l, columns dx, columns dy, mu_buffer addend, float alpha)
{
    apply(l, dx, dy, addend, alpha, false);
}

/* dw = dy' x, in one matmul for each run of adjacent matrices that are trained. */
static void weight_gradients(mu_linear l, columns dy, columns x, mu_gradient_mode mode)
{
    for (int first = 0, end; first < l.count; first = end) {
        int64_t rows = 0;
        for (end = first; end < l.count && l.matrices[end].status == l.matrices[first].status;
             end++)
            rows += l.matrices[end].rows;
        mu_buffer dw = mu_parameter_gradient(l.layer, &l.matrices[first]);
        if (dw.data)
            l.device->ops->matmul(
                l.device, &(mu_matmul){.m = rows,
                                       .n = inputs_of(l),
                                       .k = l.tokens,
                                       .a = {dy.buffer, dy.stride, .transposed = true},
                                       .b = {x.buffer, x.stride},
                                       .out = dw,
                                       .addend = mode == MU_ADD_TO_GRADIENT ? dw : (mu_buffer){0},
                                       .alpha = 1,
                                       .beta = 1});
        dy.buffer = mu_buffer_at(dy.buffer, rows);
    }
}

/* A map's adapters. Their factors A are one linear map, and each B is another. */
typedef struct {
    mu_linear a;
    columns reduced, reduced_gradient;
    struct {
        mu_linear b;
        int64_t input, output; /* its first column in `reduced`, and in y */
    } each[MU_MAX_LINEAR_MATRICES];
} adapter_set;

static mu_linear factor(mu_linear l, int index)
{
    l.matrices = &l.adapters->parameters[index];
    l.count = 1;
    return l;
}

static adapter_set adapters_of(mu_linear l)
{
    adapter_set set = {0};
    int64_t ranks = 0, output = 0;
    int count = 0;
    for (int i = 0; i < l.count; output += l.matrices[i++].rows) {
        if (!l.matrices[i].lora_a)
            continue;
        if (count == 0)
            set.a = factor(l, l.matrices[i].lora_a);
        set.each[count].b = factor(l, l.matrices[i].lora_b);
        set.each[count].input = ranks;
        set.each[count].output = output;
        ranks += inputs_of(set.each[count++].b);
    }
    set.a.count = count;
    set.reduced = (columns){l.adapters->reduced, ranks};
    set.reduced_gradient = (columns){l.adapters->reduced_gradient, ranks};
    return set;
}

static columns from_column(columns all, int64_t first)
{
    return (columns){mu_buffer_at(all.buffer, first), all.stride};
}

static columns input_rows(mu_linear l, mu_buffer x)
{
    return (columns){x, inputs_of(l)};
}

static columns output_rows(mu_linear l, mu_buffer y)
{
    return (columns){y, outputs_of(l) + l.padding};
}

void mu_linear_forward(mu_linear l, mu_buffer y, mu_buffer x, mu_buffer residual)
{
    adapter_set lora = adapters_of(l);
    if (lora.a.count > 0)
        project(lora.a, lora.reduced, input_rows(l, x), (mu_buffer){0}, l.adapters->scale);
    project(l, output_rows(l, y), input_rows(l, x), residual, 1);
    for (int i = 0; i < lora.a.count; i++) {
        columns part = from_column(output_rows(l, y), lora.each[i].output);
        project(lora.each[i].b, part, from_column(lora.reduced, lora.each[i].input), part.buffer,
                1);
    }
}

/* The gradient of x A' stays in `reduced_gradient` for the second part. */
void mu_linear_input_backward(mu_linear l, mu_buffer dx, mu_buffer dy)
{
    adapter_set lora = adapters_of(l);
    for (int i = 0; i < lora.a.count; i++)
        project_back(lora.each[i].b, from_column(lora.reduced_gradient, lora.each[i].input),
                     from_column(output_rows(l, dy), lora.each[i].output), (mu_buffer){0},
                     l.adapters->scale);
    if (!dx.data)
        return;
    project_back(l, input_rows(l, dx), output_rows(l, dy), (mu_buffer){0}, 1);
    if (lora.a.count > 0)
        project_back(lora.a, input_rows(l, dx), lora.reduced_gradient, dx, 1);
}

/* x A' is cheap to redo, so no layer keeps it. */
void mu_linear_weight_backward(mu_linear l, mu_buffer dy, mu_buffer x, mu_gradient_mode mode)
{
    adapter_set lora = adapters_of(l);
    weight_gradients(l, output_rows(l, dy), input_rows(l, x), mode);
    if (lora.a.count == 0)
        return;
    weight_gradients(lora.a, lora.reduced_gradient, input_rows(l, x), mode);
    project(lora.a, lora.reduced, input_rows(l, x), (mu_buffer){0}, l.adapters->scale);
    for (int i = 0; i < lora.a.count; i++)
        weight_gradients(lora.each[i].b, from_column(output_rows(l, dy), lora.each[i].output),
                         from_column(lora.reduced, lora.each[i].input), mode);
}
