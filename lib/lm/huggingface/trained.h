/*
 * Opens the transformer in a checkpoint for export or sampling. The manifest says what the model
 * is, so this needs no run config. It lists the weights and checks their shapes, and the caller
 * reads them in pieces. Those of a LoRA checkpoint are its base, with the adapters merged in.
 */
#pragma once

#include "checkpoint/checkpoint.h"
#include "config/lora.h"
#include "lm/model/parameters.h"

enum { MU_BYTE_TOKENS = 256 };

typedef struct {
    mu_checkpoint checkpoint;
    json_t *values; /* of mu_transformer_keys */
    mu_transformer_config config;
    mu_layout layout;   /* without adapters */
    mu_tensors weights; /* per parameter, whole and in fp32; their buffers have no memory */
    int64_t seq_len;    /* or 0, if the checkpoint does not say */
    bool byte_level;
    const char *base_folder; /* of `model.from`, or "" if the first weights were the seed's */

    /* The rest is for a LoRA checkpoint. */
    mu_lora lora;
    mu_layout adapted;
    mu_text base_hash;
} mu_trained;

/* Close it even if this fails. */
bool mu_trained_open(mu_trained *trained, const char *path, mu_error *error);
void mu_trained_close(mu_trained *trained);

/* From now on, the model came from this folder. */
void mu_trained_move_base(mu_trained *trained, const char *folder);

/* Reads all of a LoRA checkpoint's base, and fails unless the adapters were trained on that. */
bool mu_trained_check_base(const mu_trained *trained, mu_error *error);

/* Some rows of one of the `weights`. */
bool mu_trained_read(mu_trained *trained, int index, mu_range rows, float *values, mu_error *error);

/* Some rows of a parameter that the checkpoint itself holds: of its tail average, if it has one. */
bool mu_trained_read_saved(mu_trained *trained, const mu_parameter *parameter, mu_range rows,
                           float *values, mu_error *error);

/* Those rows of a parameter in fp32, at `values` in host memory. */
mu_tensor mu_tensor_of(const mu_parameter *parameter, mu_range rows, float *values);
