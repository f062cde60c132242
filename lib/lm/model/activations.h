/*
 * The transformer's memory on one device: what each decoder layer keeps for its backward pass, and
 * the scratch buffers that all layers share. It is sized once, for the largest micro-batch.
 */
#pragma once

#include "config/lora.h"
#include "lm/model/linear.h"
#include "lm/model/parameters.h"

/* What a layer's forward pass leaves for its backward pass. Each has a row per token. */
typedef struct {
    mu_buffer input;
    mu_buffer projected; /* q, k and v before QK-norm; without that, the same buffer as `qkv` */
    mu_buffer qkv, lse, attended;
    mu_buffer middle; /* the residual stream between attention and the MLP */
    mu_buffer gate_up;
    mu_buffer attention_out, mlp_out; /* the inputs of any post-norms */
} mu_activations;

/* How a transformer is run, as against what it computes. */
typedef struct {
    mu_device *device;
    const mu_layout *layout; /* says what is trained, and has any adapters */
    mu_lora lora;
    mu_dtype dtype;
    int64_t max_samples, seq_len; /* of a micro-batch */
    bool recompute;
    bool recompute_mlp; /* the layers share `attention_out`, `middle` and `gate_up` */
    mu_attention_method attention;
} mu_transformer_options;

typedef struct {
    mu_layers layers;
    mu_transformer_config config;
    mu_transformer_options options;
    int indices[MU_LAYER_PARTS];
    mu_adapters adapters;

    mu_activations *saved; /* per decoder layer, and one more, whose input is the last's output */
    mu_buffer angles, local_angles; /* of RoPE; the layers that slide take the second */
    int32_t *inputs, *targets;      /* as in lm/data/micro_batch.h */

    /* Scratch that any layer may use. */
    mu_buffer normed, normed_gradient; /* [tokens, hidden] */
    mu_buffer stream_gradient;         /* [tokens, hidden] */
    mu_buffer vector_gradient;         /* fp32: of a gain or bias, until the trained part is kept */

    /* One phase (device/memory.h): a decoder layer's pass, or the final norm's backward pass. */
    mu_buffer inner; /* [tokens, the MLP's or the queries' width] */
    mu_buffer qkv_gradient;
    void *workspace;

    /* Another: the head. */
    mu_buffer logits, logit_gradient; /* [logit_rows, vocabulary] */
    int64_t logit_stride;             /* padded, since a GPU's fast matmuls need aligned rows */
} mu_transformer;

void mu_transformer_take_memory(mu_transformer *model, mu_memory *memory);
