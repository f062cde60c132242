/*
 * The device interface: every operation of the model and the optimizer, as a table of functions.
 *
 * It assumes a GPU. The host cannot read a buffer, and operations are queued: they return nothing,
 * run in order, and a failure shows at the next `finish`. They compute in fp32 and round once, to
 * the dtype of the buffer they write. Matrices are row-major; strides and counts are in elements.
 *
 * A result depends only on the inputs and the shapes: never on threads or timing. For element-wise
 * operations and `row_squares` it does not depend on the alignment or the count either, since those
 * run on shards. One thread calls a device.
 */
#pragma once

#include "base/common.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/sum.h"
#include "base/text.h"

#include <stdint.h>

/* Elements in device memory. A buffer without `data` is absent. */
typedef struct {
    void *data;
    mu_dtype dtype;
} mu_buffer;

static inline mu_buffer mu_buffer_at(mu_buffer buffer, int64_t index)
{
    if (buffer.data)
        buffer.data = (char *)buffer.data + index * mu_dtype_size(buffer.dtype);
    return buffer;
}

typedef struct {
    mu_buffer buffer;
    int64_t stride;
    bool transposed;
} mu_matrix;

/* Rows of adjacent elements. They begin `stride` apart, so there may be gaps between them. */
typedef struct {
    mu_buffer buffer;
    int64_t stride;
} mu_strided;

/*
 * out[m, n] = alpha a[m, k] b[k, n] + beta addend[m, n]. `a` and `b` have one dtype, and `out` has
 * that or fp32. A GPU first rounds fp32 operands to TF32, and its bits may depend on the alignment
 * of each buffer: none of them may lie in a shard.
 */
typedef struct {
    int64_t m, n, k;
    mu_matrix a, b;
    mu_buffer out;
    mu_buffer addend; /* absent, `out` itself, or laid out like it */
    float alpha, beta;
    bool symmetric; /* the result is known to be: one triangle may be computed, both are written */
    int64_t out_padding; /* unused elements after each row of `out` */
    uint64_t b_version;  /* unless 0, `b` has the same values whenever it comes with this number */
} mu_matmul;

/*
 * Each of `rows` rows, `stride` apart, begins with `segments` segments of `width` elements. RMSNorm
 * acts on each segment: the whole row of the residual stream, or one head of queries or keys.
 */
typedef struct {
    int64_t rows, segments, width, stride;
    float eps;
    float weight_offset; /* added to each weight: Gemma stores its gains less 1 */
} mu_rmsnorm_shape;

/* A row of qkv is one token's `heads` queries, then `kv_heads` keys, then `kv_heads` values. */
typedef struct {
    int64_t samples, seq_len, heads, kv_heads, head_dim;
} mu_attention_shape;

/* How a GPU computes attention. The CPU has one way, and ignores this. */
typedef enum {
    MU_ATTENTION_AUTO, /* only in a config; a GPU is given one of the others */
    MU_ATTENTION_FUSED,
    MU_ATTENTION_UNFUSED,
} mu_attention_method;

static inline bool mu_attention_can_fuse(mu_dtype dtype, int64_t head_dim)
{
    return dtype != MU_FP32 && (head_dim == 64 || head_dim == 128);
}

/*
 * For each token, [samples, seq_len], the position in its sample at which its document starts.
 * Both copies are NULL if each sample is one document. The host's is read only during a call.
 */
typedef struct {
    const int32_t *on_device, *on_host;
} mu_document_starts;

/* A query sees the keys of its own document up to itself, and at most `window` of them. */
typedef struct {
    mu_attention_shape shape;
    mu_attention_method method;
    int64_t window; /* 0 for no limit */
    mu_document_starts document_starts;
    mu_buffer qkv;    /* [samples seq_len, (heads + 2 kv_heads) head_dim] */
    mu_buffer out;    /* [samples seq_len, heads head_dim] */
    mu_buffer lse;    /* fp32 [samples, heads, seq_len], from the forward pass to the backward */
    mu_buffer angles; /* if RoPE turned `qkv` by these, the backward pass includes RoPE's */
    void *workspace;
} mu_attention;

/* The position of the first key that a query sees. It never falls from one query to the next. */
static inline int64_t mu_attention_first_key(const mu_attention *attention, int64_t sample,
                                             int64_t position)
{
    const int32_t *starts = attention->document_starts.on_host;
    int64_t start = starts ? starts[sample * attention->shape.seq_len + position] : 0;
    return attention->window ? mu_max(start, position + 1 - attention->window) : start;
}

typedef struct {
    float gradient_scale;             /* unscales and clips */
    float decay;                      /* 1 - lr weight_decay */
    float beta1, beta2, rest1, rest2; /* rest = 1 - beta, rounded once */
    float step_size;                  /* lr / (1 - beta1^t) */
    float correction;                 /* 1 / (1 - beta2^t) */
    float eps;
    bool cautious; /* a weight decays only where the direction has its sign, or either is zero */
} mu_adamw_step;

typedef struct {
    float lr;
    float decay; /* 1 - lr weight_decay */
    bool cautious;
} mu_descent_step;

typedef struct {
    double beta;
    double scale; /* that the block has been multiplied by; the second moment leaves it out */
} mu_normuon_step;

/* The least second moment that NorMuon takes the root of, and the least norm that it divides by. */
#define MU_NORMUON_EPS 1e-10

typedef struct {
    float gradient_scale;
    float beta, rest;
    bool nesterov;
} mu_momentum_step;

/* GELU's approximation by tanh is x sigmoid(LINEAR x + CUBIC x^3). LINEAR is sqrt(8 / pi). */
#define MU_GELU_LINEAR 1.5957691216f
#define MU_GELU_CUBIC (0.044715f * MU_GELU_LINEAR)

enum { MU_IGNORED_TARGET = -1 };

enum { MU_DEVICE_UPLOADS = 4, MU_CHECKSUM_PARTS = 1024, MU_CHECKSUM_WORDS = 2 * MU_CHECKSUM_PARTS };

/*
 * The value of the words that `checksum` has added to. All results that are not finite have the
 * same, since processors make different NaNs, and attention spreads them as far as its tiles reach.
 */
static inline uint64_t mu_checksum_value(const uint64_t *words)
{
    uint64_t sum = 0, not_finite = 0;
    for (int i = 0; i < MU_CHECKSUM_PARTS; i++) {
        sum += words[i];
        not_finite += words[MU_CHECKSUM_PARTS + i];
    }
    return not_finite ? UINT64_MAX : sum;
}

typedef struct mu_device mu_device;

/* One of several independent jobs. It queues its operations on `device`. No other job has the same
 * `worker` meanwhile, so that number can select scratch memory. */
typedef void mu_device_job(mu_device *device, void *context, int64_t index, int worker);

typedef struct {
    void (*close)(mu_device *device);

    /* Memory comes zeroed and aligned to MU_DEVICE_ALIGNMENT. The host can read `host` memory. */
    void *(*allocate)(mu_device *device, int64_t bytes, bool host, mu_error *error);
    void (*release)(mu_device *device, void *memory, int64_t bytes, bool host);

    /* Of a GPU only. Sets `overhead` to all that is in use on the card. A failure shows at
     * `finish`. */
    void (*measure_overhead)(mu_device *device);

    /* `upload` is done with `from` when it returns; `download` has filled `to` after `finish`. */
    void (*upload)(mu_device *device, void *to, const void *from, int64_t bytes);
    void (*download)(mu_device *device, void *to, const void *from, int64_t bytes);

    /*
     * An upload straight from `host` memory, which must not change before `finish`, or before
     * MU_DEVICE_UPLOADS more of these calls have returned.
     */
    void (*upload_pinned)(mu_device *device, void *to, const void *from, int64_t bytes);

    /*
     * A download to `host` memory that runs beside later work, so `from` must not change before
     * `finish`. `finish_snapshots` waits for these alone, and `snapshots_done` tells if it would
     * return at once.
     */
    void (*snapshot)(mu_device *device, void *to, const void *from, int64_t bytes);
    bool (*snapshots_done)(mu_device *device);
    bool (*finish_snapshots)(mu_device *device, mu_error *error);

    /* Waits for all that is queued. Once it has failed, it always does. */
    bool (*finish)(mu_device *device, mu_error *error);

    /* Looks for a failure in the work so far, without waiting for the rest. */
    bool (*poll)(mu_device *device, mu_error *error);

    /* Begins jobs [0, count) in order, at most `workers` at a time: 1, or `device->workers`. */
    void (*for_each)(mu_device *device, int64_t count, int workers, mu_device_job *job,
                     void *context);

    void (*zero)(mu_device *device, mu_buffer out, int64_t count);
    void (*convert)(mu_device *device, mu_buffer out, mu_buffer in, int64_t count);

    /* Converts `count` elements in rows of `length`. The last row may be short. */
    void (*convert_2d)(mu_device *device, mu_strided out, mu_strided in, int64_t length,
                       int64_t count);

    /* The fp32 sum = term if `first`, else sum + term; with the term rounded to `through` first. */
    void (*accumulate)(mu_device *device, mu_buffer sum, mu_buffer term, mu_dtype through,
                       bool first, int64_t count);

    /* out = a x + b y; `y` is absent or has the dtype of `out`, and either may be `out`. */
    void (*axpby)(mu_device *device, mu_buffer out, float a, mu_buffer x, float b, mu_buffer y,
                  int64_t count);

    void (*matmul)(mu_device *device, const mu_matmul *call);

    /*
     * The model's operations, from here to the loss. Weights, activations and the activations'
     * gradients have one dtype, and the weights' gradients are fp32.
     */

    /* out[row] = table[tokens[row]], and table_gradient[tokens[row]] += out_gradient[row]. */
    void (*embed)(mu_device *device, mu_buffer out, mu_buffer table, const int32_t *tokens,
                  int64_t rows, int64_t width);
    void (*embed_backward)(mu_device *device, mu_buffer table_gradient, mu_buffer out_gradient,
                           const int32_t *tokens, int64_t rows, int64_t width);

    /* values[row] += bias, and bias_gradient = the sum of the rows of out_gradient. */
    void (*add_bias)(mu_device *device, mu_buffer values, mu_buffer bias, int64_t rows,
                     int64_t width);
    void (*bias_backward)(mu_device *device, mu_buffer bias_gradient, mu_buffer out_gradient,
                          int64_t rows, int64_t width);

    /* The backward pass sets weight_gradient, and sets or `adds` to in_gradient, which may be
     * out_gradient. */
    void (*rmsnorm)(mu_device *device, mu_buffer out, mu_buffer in, mu_buffer weight,
                    mu_rmsnorm_shape shape);
    int64_t (*rmsnorm_workspace)(const mu_device *device, mu_rmsnorm_shape shape);
    void (*rmsnorm_backward)(mu_device *device, mu_buffer in_gradient, bool adds,
                             mu_buffer weight_gradient, mu_buffer out_gradient, mu_buffer in,
                             mu_buffer weight, mu_rmsnorm_shape shape, void *workspace);

    /*
     * RoPE, in place: turns the pairs (i, i + head_dim / 2) of each query and key. A row of
     * `angles` (fp32 [seq_len, head_dim]) holds the cosines, then the sines. A token takes the row
     * of its position in its document. `backward` turns the other way.
     */
    void (*rope)(mu_device *device, mu_buffer qkv, mu_buffer angles, mu_document_starts starts,
                 mu_attention_shape shape, bool backward);

    /*
     * Causal grouped-query attention, in memory that is linear in seq_len. Tiles of scores that are
     * wholly masked are not computed. For the fused method, buffers are aligned to 16 bytes.
     */
    int64_t (*attention_workspace)(const mu_device *device, mu_attention_shape shape,
                                   mu_attention_method method);
    void (*attention)(mu_device *device, const mu_attention *attention);
    void (*attention_backward)(mu_device *device, const mu_attention *attention,
                               mu_buffer qkv_gradient, mu_buffer out_gradient);

    /*
     * Raises each of the fp32 maxima[kv_heads] to the largest scaled score that a query of that key
     * head has with a key that it sees. It overwrites `lse`, so it comes before `attention`.
     */
    void (*max_logits)(mu_device *device, const mu_attention *attention, mu_buffer maxima);

    /*
     * out = silu(gate) up, where a row of gate_up is `width` gates, then `width` ups. The backward
     * pass takes the gradient of `out` in `out`, and leaves the forward result there. It replaces
     * `gate_up` with its gradient.
     */
    void (*swiglu)(mu_device *device, mu_buffer out, mu_buffer gate_up, int64_t rows,
                   int64_t width);
    void (*swiglu_backward)(mu_device *device, mu_buffer out, mu_buffer gate_up, int64_t rows,
                            int64_t width);

    /* The same with GELU, in its approximation by tanh, in place of SiLU. */
    void (*geglu)(mu_device *device, mu_buffer out, mu_buffer gate_up, int64_t rows, int64_t width);
    void (*geglu_backward)(mu_device *device, mu_buffer out, mu_buffer gate_up, int64_t rows,
                           int64_t width);

    /*
     * losses[row] = -log softmax(logits[row])[targets[row]], both fp32; `logits` is used up.
     * `gradient`, if present, gets `scale` times the derivative, and may be `logits`. The rows
     * of both begin `stride` apart. For MU_IGNORED_TARGET, the loss and the gradient are zero.
     * The derivative, but not the loss, includes the term z_loss logsumexp(logits[row])^2.
     */
    void (*cross_entropy)(mu_device *device, mu_buffer losses, mu_buffer gradient, mu_buffer logits,
                          const int32_t *targets, int64_t rows, int64_t width, int64_t stride,
                          float scale, float z_loss);

    /* Adds the values to a `sum` in device memory, without rounding. */
    void (*sum_exactly)(mu_device *device, mu_sum *sum, const float *values, int64_t count);

    /*
     * Adds mu_random(the bits of values[i], position + i), for each i, to any word in the first
     * half of MU_CHECKSUM_WORDS, so a change to one value always changes their sum. The second half
     * likewise counts the values that are not finite.
     */
    void (*checksum)(mu_device *device, uint64_t *words, const float *values, uint64_t position,
                     int64_t count);

    /* squares[row] = the sum of the squares of the fp32 values[row], in fp64. */
    void (*row_squares)(mu_device *device, double *squares, mu_buffer values, int64_t rows,
                        int64_t width);

    /* The same for each column. */
    void (*column_squares)(mu_device *device, double *squares, mu_buffer values, int64_t rows,
                           int64_t width);

    /* out = in / max(sqrt(the sum of `squares`), eps), with `squares` as row_squares left them. */
    void (*normalize)(mu_device *device, mu_buffer out, mu_buffer in, const double *squares,
                      int64_t rows, int64_t width, double eps);

    /* values[i, i] += amount, in a dense square matrix. */
    void (*add_diagonal)(mu_device *device, mu_buffer values, float amount, int64_t size);

    /* Updates the momentum, and replaces the fp32 gradient with the direction to orthogonalise. */
    void (*momentum)(mu_device *device, mu_buffer momentum, mu_buffer gradient,
                     const mu_momentum_step *step, int64_t count);

    /*
     * NorMuon, on fp32 `values`. A line is a row if rows >= width, and else a column. Moves each
     * line's fp32 `second_moment` towards its mean square, divides the line by the root of that,
     * and restores the norm of the whole. `squares` has each line's sum of squares, and `factors`
     * is scratch with room for a value per line.
     */
    void (*normuon)(mu_device *device, mu_buffer values, mu_buffer second_moment,
                    const double *squares, float *factors, const mu_normuon_step *step,
                    int64_t rows, int64_t width);

    /* weights = decay weights - lr direction, both fp32. */
    void (*descend)(mu_device *device, mu_buffer weights, mu_buffer direction,
                    const mu_descent_step *step, int64_t count);

    /* All four buffers are fp32. */
    void (*adamw)(mu_device *device, mu_buffer weights, mu_buffer exp_avg, mu_buffer exp_avg_sq,
                  mu_buffer gradient, const mu_adamw_step *step, int64_t count);
} mu_device_ops;

enum { MU_DEVICE_ALIGNMENT = 256 };

typedef struct mu_link_ops mu_link_ops;

struct mu_device {
    const mu_device_ops *ops;
    mu_text name;       /* as a config would name this very device: "cuda:1" */
    mu_text kind;       /* "cpu avx512"; GPUs of one kind give the same bits */
    bool is_host;       /* its memory is the host's */
    int workers;        /* how many jobs `for_each` can run side by side */
    int64_t logit_rows; /* how many rows of logits to hold at once */
    int64_t capacity;   /* bytes; of a host device, shared by the ranks of a node */
    int64_t overhead;   /* bytes that the back end itself takes of that */
    /* The part of `overhead` that it gives back, unless two copies of the weights fit in it. */
    int64_t weight_cache;
    mu_text fallback; /* why "auto" is the CPU on a machine with NVIDIA's driver; else empty */

    /* Of a CPU only. Each is empty if it gives the bits that all CPUs do, and else tells whose. */
    mu_text kernels;
    mu_text bf16_products; /* of two bf16 operands */

    /* Of a GPU only. */
    const mu_link_ops *link;
    mu_text pci_address; /* as Linux writes it: "0000:3b:00.0" */
    double timeout;      /* seconds after which a wait fails; the caller may change it */
};

static inline void mu_device_close(mu_device *device)
{
    if (device)
        device->ops->close(device);
}
