/*
 * LoRA (Hu et al., 2021). A target matrix W[outputs, inputs] acts as W + alpha / rank B A, with the
 * factors A[rank, inputs] and B[outputs, rank]. Only the factors are trained and saved. The model's
 * own parameters are the base: they come from where the run's first weights did, each time that it
 * starts, and a checkpoint names them by a hash of their values.
 *
 * The factors of NAME.weight are NAME.lora_A.weight and NAME.lora_B.weight, as in PEFT. They follow
 * their layer's own parameters, first all A and then all B. So where adjacent matrices act as one,
 * their A do too.
 */
#pragma once

#include "base/text.h"
#include "shard/layout.h"

#include <jansson.h>

enum { MU_MAX_LORA_RANK = 4096 };

typedef struct {
    int64_t rank; /* 0 in a run without LoRA */
    double alpha;
    json_t *targets;
} mu_lora;

static inline float mu_lora_scale(const mu_lora *lora)
{
    return lora->rank ? (float)(lora->alpha / (double)lora->rank) : 0;
}

static inline bool mu_parameter_is_factor(const mu_parameter *parameter)
{
    return parameter->role == MU_ROLE_LORA_A || parameter->role == MU_ROLE_LORA_B;
}

/*
 * The LoRA of a checkpoint, if any, and the hash of its base. `lora` borrows from the manifest.
 * Fails with MU_DATA.
 */
bool mu_lora_read(mu_lora *lora, mu_text *base_hash, const json_t *manifest, mu_error *error);

/*
 * Whether the checkpoint's base is the first weights of its seed as the C library rounded them,
 * which is how muond drew them before its arithmetic had a version.
 */
bool mu_base_is_by_libm(const json_t *manifest);

/* Makes a model's parameters the base, and adds the factors. Fails with MU_CONFIG. */
bool mu_lora_attach(const mu_lora *lora, mu_layout *layout, mu_error *error);

/* Some elements of a new factor. B is zero, so that training starts from the base. */
void mu_lora_initial_values(const mu_parameter *factor, uint64_t seed, mu_range elements,
                            float *values);

/* Adds the adapter's part to some `rows` of a target. `a` is whole, and `b` has those rows. */
void mu_lora_merge(const mu_lora *lora, float *weights, int64_t rows, int64_t columns,
                   const float *a, const float *b);

/*
 * What some rows of a parameter add to the hash of the base. The hash is the sum over all rows, so
 * it depends neither on who reads which, nor on the files and the dtype that held the values.
 */
uint64_t mu_base_hash_rows(const mu_parameter *parameter, mu_range rows, const float *values);

/* The hash as a manifest has it. */
mu_text mu_base_hash_text(uint64_t hash);

/* Fails with MU_DATA unless `hash` is the `saved` one. `folder` is the base's, or "". */
bool mu_base_hash_check(uint64_t hash, const char *saved, const char *folder, mu_error *error);
