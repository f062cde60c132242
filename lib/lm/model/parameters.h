/*
 * The transformer's parameters, under their Hugging Face names. The layers of its layout are the
 * embedding, each decoder layer, and the head with the final norm. All of this follows from the
 * config alone.
 */
#pragma once

#include "base/random.h"
#include "lm/model/config.h"
#include "shard/layout.h"

/* A layer's parameters, in their order. Q, K and V act as one matrix, as do the gate and up. */
typedef enum {
    MU_LAYER_Q,
    MU_LAYER_K,
    MU_LAYER_V,
    MU_LAYER_O,
    MU_LAYER_GATE,
    MU_LAYER_UP,
    MU_LAYER_DOWN,
    MU_LAYER_ATTENTION_NORM,
    MU_LAYER_MLP_NORM,
    MU_LAYER_Q_BIAS,
    MU_LAYER_K_BIAS,
    MU_LAYER_V_BIAS,
    MU_LAYER_O_BIAS,
    MU_LAYER_Q_NORM,
    MU_LAYER_K_NORM,
    MU_LAYER_ATTENTION_POST_NORM,
    MU_LAYER_MLP_POST_NORM,
    MU_LAYER_PARTS
} mu_layer_part;

enum { MU_ABSENT = -1 };

/* The index of each part among a decoder layer's parameters, or MU_ABSENT. */
void mu_transformer_layer_indices(const mu_transformer_config *config, int indices[MU_LAYER_PARTS]);

/* Free the layout even if this fails. */
bool mu_transformer_layout(const mu_transformer_config *config, mu_layout *layout, mu_error *error);

/* Some elements of a new parameter: a pure function of the seed and its name. */
void mu_transformer_initial_values(const mu_transformer_config *config,
                                   const mu_parameter *parameter, uint64_t seed,
                                   mu_normal_sampler *normal, mu_range elements, float *values);

/* The floating-point operations that forward and backward need per token, with causal attention. */
double mu_transformer_flops_per_token(const mu_transformer_config *config, int64_t seq_len);
