/*
 * Reads a model's folder as transformers saves it: config.json, and one or many safetensors files.
 * The folder is untrusted. Needs no other rank.
 */
#pragma once

#include "checkpoint/tensor.h"
#include "shard/layout.h"

#include <jansson.h>

#define MU_HUB_CONFIG "config.json"
#define MU_HUB_WEIGHTS "model.safetensors"

/* The folder's config.json, as a new object. Fails with MU_CONFIG. */
json_t *mu_hub_read_config(const char *folder, mu_error *error);

/*
 * Whether the folder holds each parameter in its shape, and no weights besides. Reads little more
 * than headers. Fails with MU_DATA.
 */
bool mu_hub_check(const char *folder, const mu_layout *layout, mu_error *error);

/* Fills the held rows of each tensor, and reads no others. */
bool mu_hub_load(const char *folder, const mu_tensors *tensors, mu_error *error);
