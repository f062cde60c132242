/*
 * The model table: all that the engine knows of a kind of model. A program passes one to
 * mu_config_parse, and gets sharding, the optimizers, checkpoints and reconciliation for it.
 *
 * A model is described by its `values`, the canonical form of the config's "model" object. Every
 * checkpoint records them, and is restored only into a model with equal values. The functions here
 * change no state, and none of them learns the rank or the number of ranks.
 */
#pragma once

#include "base/random.h"
#include "checkpoint/tensor.h"
#include "config/data.h"
#include "config/settings.h"
#include "shard/layers.h"
#include "shard/layout.h"

#define MU_EXTERNAL_TYPE "external" /* the "model_type" of every model that `is_external` */

/* The training or the validation data of a config. */
typedef struct {
    const char *key;    /* for messages: "data.train" or "data.val" */
    json_t *list;       /* that key's value (config/data_list.h) */
    const char *folder; /* what relative paths start from */
    bool shuffle;
} mu_data_request;

/* Weights that were trained elsewhere, in the folder that `model.from` names. */
typedef struct {
    /* A new "model" object: the folder's own, with the config's `changes`. */
    json_t *(*read_config)(const char *folder, json_t *changes, mu_error *error);

    /* Whether the folder has these parameters. */
    bool (*check)(const char *folder, const mu_layout *layout, mu_error *error);

    /* Fills the held rows of each tensor. */
    bool (*load)(const char *folder, const mu_tensors *tensors, mu_error *error);
} mu_pretrained_ops;

/* Keys of a model that leave its parameters alone, so that `resume.override` may change them. */
typedef struct {
    const char *const *keys;  /* NULL-ended */
    const char *const *names; /* likewise; an override of any of these covers all the keys */
} mu_adjustable_keys;

/* Where a function is given the table, it may find a struct of its own around that. */
typedef struct mu_model mu_model;
struct mu_model {
    /*
     * A program of the user's computes the model (lib/external). Its parameters have a `home` in
     * place of `initial_values`, and neither its determinism nor its roles are taken on trust.
     */
    bool is_external;

    /*
     * Optional. Refuses the keys of `flat` that mean nothing to this model, and returns a new
     * object with those that the model decides itself. Names are paths, and "model" may be among
     * them.
     */
    json_t *(*decide_keys)(const mu_model *table, const json_t *flat, mu_error *error);

    /* Optional. What decides the bits of its computation, besides muond's build and the device. */
    mu_text (*describe_runtime)(const mu_model *table, const mu_settings *settings);

    /* The identity. */
    const char *usage; /* what "model" must be, for the message that it is missing */
    json_t *(*canonical)(json_t *given, mu_error *error); /* new values; fails with MU_CONFIG */
    const char *initializer_key;         /* optional: a key that only affects the first weights */
    mu_text (*describe)(json_t *values); /* in a few words, for the log */
    mu_adjustable_keys adjustable;       /* optional */

    /* The parameters by layer, made with mu_pass_begin_layer. The caller frees the layout. */
    bool (*layout)(const mu_model *table, json_t *values, mu_layout *layout, mu_error *error);

    /* The first weights: some elements of a parameter, as a pure function of the arguments. */
    void (*initial_values)(json_t *values, const mu_parameter *parameter, uint64_t seed,
                           mu_normal_sampler *normal, mu_range elements, float *weights);
    const mu_pretrained_ops *pretrained; /* optional */

    /*
     * The computation, for micro-batches of up to `train.micro_batch_size` samples. `flops`
     * counts the floating-point operations of one sample's forward and backward pass. `layout`
     * outlives the layers, and says which parameters the run trains.
     */
    mu_layers *(*create_layers)(const mu_model *table, json_t *values, const mu_layout *layout,
                                const mu_settings *settings, mu_device *device, mu_error *error);
    double (*flops)(json_t *values, const mu_settings *settings);
    bool supports_lora; /* the layers apply the adapters that the layout has (config/lora.h) */

    /* Optional. A new object with values for the settings whose "auto" the model decides. */
    json_t *(*settle)(json_t *values, const mu_settings *settings, bool on_gpu);

    /* The samples. Data that cannot be used fails with MU_DATA. */
    mu_data *(*open_data)(const mu_model *table, json_t *values, const mu_settings *settings,
                          const mu_data_request *request, mu_error *error);

    /*
     * Optional. Fails, with the text of a warning, if the data is probably not meant for this
     * model. `folder` is that of `model.from` or "", and `val` may be NULL.
     */
    bool (*suits_data)(json_t *values, const char *folder, const mu_data *train, const mu_data *val,
                       mu_error *warning);
};
