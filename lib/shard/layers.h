/*
 * A model's computation on one device, one layer at a time.
 *
 * The layers are those of the model's layout (shard/layout.h), and the last one computes the loss.
 * The schedule (shard/pass.h) calls each with its whole weights and with room for its whole
 * gradient, so a model knows nothing of ranks or ZeRO stages. The model owns its activations, and
 * passes them from one layer to the next itself.
 *
 * These functions only queue work on the device. Their results must depend on nothing but the
 * weights and the micro-batch, since any rank may be given any micro-batch.
 */
#pragma once

#include "device/memory.h"
#include "shard/layout.h"

/*
 * What the inputs and targets hold is between the model and its data. They are in host memory, and
 * the first layer's forward pass copies them to the device with `upload_pinned`.
 */
typedef struct {
    int64_t samples;
    const void *inputs, *targets;
    float scale;  /* what each loss is multiplied by in the gradient */
    float z_loss; /* the gradient is as if each loss had this times the square of its logsumexp */
    mu_buffer maxima; /* if present, the forward pass raises these (see mu_layers) */
} mu_micro_batch;

/* A layer's parameters, one after another as the layout has them. */
typedef struct {
    mu_buffer weights;   /* in the run's dtype */
    mu_buffer gradients; /* fp32, and not zeroed; absent in a pass that only computes the loss */
    uint64_t version;    /* of the weights, as mu_matmul takes it */
} mu_layer_buffers;

static inline mu_buffer mu_parameter_weights(mu_layer_buffers layer, const mu_parameter *parameter)
{
    return mu_buffer_at(layer.weights, parameter->offset);
}

/* Absent for a parameter that is not trained. */
static inline mu_buffer mu_parameter_gradient(mu_layer_buffers layer, const mu_parameter *parameter)
{
    return parameter->status == MU_TRAINED
               ? mu_buffer_at(layer.gradients, parameter->gradient_offset)
               : (mu_buffer){0};
}

/* What one layer is given. */
typedef struct {
    int index;
    const mu_micro_batch *batch; /* never empty */
    mu_layer_buffers own;

    /* For the last layer, the first one's if that is tied. The last sets its gradient, and the
     * first adds to it. */
    mu_layer_buffers tied;

    bool recomputing; /* this forward pass is for the backward pass, so its output is not needed */
    bool is_lowest;   /* no layer before it is trained, so its input needs no gradient */
} mu_layer;

/* A parameter's rows in blocks of `rows`, which belong to the maxima from `first` on. */
typedef struct {
    int64_t first, rows;
} mu_clipped_rows;

typedef struct mu_layers mu_layers;

typedef struct {
    void (*destroy)(mu_layers *layers);

    /* Takes the activations and `losses`. It is called twice, as device/memory.h explains. */
    void (*take_memory)(mu_layers *layers, mu_memory *memory);

    /* Optional. Fills constant tables, once the memory is there. */
    bool (*prepare)(mu_layers *layers, mu_error *error);

    /*
     * For each layer but the last. `backward` writes every element of the layer's gradient, and is
     * not called for the layers before the lowest that is trained.
     */
    void (*forward)(mu_layers *layers, const mu_layer *layer);
    void (*backward)(mu_layers *layers, const mu_layer *layer);

    /* For the last layer: fills `losses`, and does its backward pass too if it has gradients. */
    void (*loss)(mu_layers *layers, const mu_layer *layer);

    /*
     * Optional. How many of a micro-batch's losses are ignored: they and their gradients are zero,
     * and the mean over a batch leaves them out. It looks at the host's copy, and queues nothing.
     */
    int64_t (*count_ignored)(const mu_layers *layers, const mu_micro_batch *batch);

    /* Optional. Fails if a pass has failed. The step is then dropped on all ranks. */
    bool (*check)(const mu_layers *layers, mu_error *error);

    /* The rest is for a model that has maxima. This names a set of them, for the diagnostics. */
    mu_text (*name_maxima)(const mu_layers *layers, int64_t set);

    /*
     * The rows that `optimizer.qk_clip` scales, of the layout's parameter with this index; no rows
     * if it has none. Multiplying all of a maximum's rows by f must multiply it by f squared.
     */
    mu_clipped_rows (*clipped_rows)(const mu_layers *layers, int parameter);
} mu_layers_ops;

/* The first member of a model's own struct. */
struct mu_layers {
    const mu_layers_ops *ops;
    int64_t input_bytes, target_bytes; /* of one sample */
    int64_t losses_per_sample;
    mu_buffer losses; /* fp32 [samples, losses_per_sample], of the latest pass */

    /*
     * Optional. Values whose largest over a batch the engine may ask for, such as the attention
     * logits of each layer and head: fp32 [sets, width].
     */
    struct {
        int64_t sets, width;
        const char *name, *each_name; /* in the diagnostics: a set's largest, and its list */
        const char *unclippable;      /* why no weights could hold them down, or NULL */
    } maxima;

    double spared_flops; /* of one sample's passes, since some parameters are not trained */

    /*
     * The layers before the last keep only their inputs, and share all other activations. So each
     * one's forward pass is done again before its backward pass, unless it was the latest.
     */
    bool recompute;

    /* The first layer is a lookup, such as an embedding: its backward pass is given no weights. */
    bool starts_with_lookup;
};

static inline bool mu_layers_prepare(mu_layers *layers, mu_error *error)
{
    return !layers->ops->prepare || layers->ops->prepare(layers, error);
}

static inline bool mu_layers_check(const mu_layers *layers, mu_error *error)
{
    return !layers->ops->check || layers->ops->check(layers, error);
}

static inline void mu_layers_destroy(mu_layers *layers)
{
    if (layers)
        layers->ops->destroy(layers);
}
