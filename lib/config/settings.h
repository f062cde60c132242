/*
 * The keys of a run config, apart from the model and the optimizer groups. Each is one row of
 * mu_setting_keys and one field of mu_settings. Parsing, --keys, the schema, `muonctl set` and
 * reconciliation all work from that row.
 *
 * Only a model gives a meaning to `train.attention` and `data.token_dtype`. To the engine,
 * `data.seq_len` is the number of tokens that a sample counts for.
 */
#pragma once

#include "base/dtype.h"
#include "base/keys.h"
#include "config/lora.h"
#include "device/device.h"
#include "optim/grouping.h"
#include "optim/scaler.h"
#include "optim/schedule.h"

#define MU_MAX_TRAIN_STEPS 1e10

/* What "auto" binds to, until a plan settles it. */
#define MU_AUTO_DTYPE MU_DTYPES

typedef enum { MU_STATE_NATIVE, MU_STATE_FP32 } mu_state_dtype;
typedef enum { MU_RESTART_DATA, MU_CONTINUE_DATA } mu_data_position;

typedef enum { MU_NOTICE_OFF, MU_NOTICE_AWS, MU_NOTICE_GCP, MU_NOTICE_AZURE } mu_notice_source;

/* The tail of a run is so many times its average's `steps`, so its start fades to under 1%. */
enum { MU_TAIL_LENGTH = 5 };

typedef struct {
    int64_t steps; /* 0 is off */
    double share;
} mu_tail_average;

typedef struct {
    const char *run_dir, *device;
    int64_t seed;
    json_t *program;
    struct {
        json_t *train, *val;
        int64_t seq_len;
        bool shuffle;
        int token_dtype_choice;  /* which is 0 without the key too */
        const char *token_dtype; /* its name, or NULL */
    } data;
    struct {
        int64_t steps, batch_size, micro_batch_size, zero_stage, sum_group, threads;
        int64_t eval_every, eval_samples, max_skipped, verify_every, diagnostics_every;
        mu_dtype dtype;
        mu_attention_method attention;
        enum { MU_PLACEMENT_AUTO, MU_PLACEMENT_OFF } placement;
        double epochs, grad_clip, z_loss, hang_seconds;
        bool recompute, recompute_mlp;
        json_t *freeze;
    } train;
    mu_lora lora;
    mu_dtype momentum_dtype;
    mu_matrix_group matrices;
    double qk_clip;
    mu_tail_average tail_average;
    mu_scaler_config loss_scale;
    mu_schedule schedule;
    struct {
        int64_t every_steps;
        double every_seconds;
        int64_t keep, keep_every;
        bool background, adaptive;
        mu_state_dtype state_dtype;
    } checkpoint;
    struct {
        const char *from;
        json_t *override;
        mu_data_position data_position;
    } resume;
    struct {
        json_t *nodes, *gpus;
        const char *key_file, *address;
        int64_t size, min_nodes, port, ranks_per_node;
        double timeout_seconds;
    } cluster;
    struct {
        mu_notice_source notice;
        const char *url;
    } preemption;
    struct {
        json_t
            *credential_command; /* always NULL: it may hold secrets, so mu_config keeps it apart */
    } storage;
} mu_settings;

/* Names are paths, such as "train.steps". */
extern const mu_key mu_setting_keys[];

/* `values` are complete and canonical, and outlive the result. */
mu_settings mu_settings_bind(json_t *values);

/* What no single key's range can say. `train.steps` is 0 until a plan counts those of the epochs.
 */
bool mu_settings_check(const mu_settings *settings, mu_error *error);

/* Whether a canonical value leaves the choice to muond. */
bool mu_setting_is_open(const json_t *value);

/* False for the keys that only say when a run saves or checks itself. */
bool mu_setting_affects_training(const char *name);

int64_t mu_settings_micro_batches(const mu_settings *settings);

bool mu_settings_is_milestone(const mu_settings *settings, int64_t step);
