/*
 * AdamW, with bias correction and decoupled weight decay. It is element-wise, so each rank updates
 * the rows that it owns in one kernel, with no communication.
 */
#include "optim/algorithm.h"
#include "optim/numbers.h"

#include "base/elementary.h"

#include <math.h>

typedef struct {
    double lr, betas[2], eps, weight_decay;
    bool cautious_decay;
} adamw_settings;

static json_t *canonical_betas(json_t *value, mu_error *error)
{
    json_t *betas = mu_numbers_canonical(value, 2, 0, 1);
    if (!betas)
        mu_error_set(error, MU_CONFIG, "two numbers from 0 to below 1");
    return betas;
}

#define BETAS_SCHEMA MU_NUMBERS_SCHEMA(2, ", \"minimum\": 0, \"exclusiveMaximum\": 1")
#define FIELD(name) offsetof(adamw_settings, name)

static const mu_key keys[] = {
    {"lr", MU_KEY_NUMBER, FIELD(lr), "3e-4", MU_RULE_TUNING, .max = 1e38,
     .help = "the learning rate"},
    {"betas", MU_KEY_CUSTOM, FIELD(betas), "[0.9, 0.95]", MU_RULE_TUNING,
     .canonical = canonical_betas, .bind = mu_numbers_bind, .schema = BETAS_SCHEMA,
     .help = "the decays of the two moments"},
    {"eps", MU_KEY_NUMBER, FIELD(eps), "1e-8", MU_RULE_TUNING, .min = 1e-37, .max = 1,
     .help = "added to the second moment's root"},
    {"weight_decay", MU_KEY_NUMBER, FIELD(weight_decay), "0", MU_RULE_TUNING, .max = 1e6,
     .help = "decoupled weight decay"},
    {"cautious_decay", MU_KEY_BOOL, FIELD(cautious_decay), "false", MU_RULE_TUNING,
     .help = "decay only the weights that the update also moves towards zero"},
    {0},
};

static const mu_legacy_default legacy_defaults[] = {{"cautious_decay", "false"}, {0}};

enum { EXP_AVG, EXP_AVG_SQ };

static const mu_state_spec states[] = {
    [EXP_AVG] = {"exp_avg", MU_PER_ELEMENT, MU_SHARDED},
    [EXP_AVG_SQ] = {"exp_avg_sq", MU_PER_ELEMENT, MU_SHARDED},
    {0},
};

static void apply(const mu_shard_update *update)
{
    const adamw_settings *settings = update->settings;
    double lr = settings->lr * update->lr_factor, time = (double)update->updates;
    double beta1 = settings->betas[0], beta2 = settings->betas[1];
    mu_adamw_step step = {
        .gradient_scale = (float)update->gradient_scale,
        .decay = (float)(1 - lr * settings->weight_decay),
        .beta1 = (float)beta1,
        .beta2 = (float)beta2,
        .rest1 = (float)(1 - beta1),
        .rest2 = (float)(1 - beta2),
        .step_size = (float)(lr / (1 - mu_pow(beta1, time))),
        .correction = (float)(1 / (1 - mu_pow(beta2, time))),
        .eps = (float)settings->eps,
        .cautious = settings->cautious_decay,
    };
    update->device->ops->adamw(update->device, update->weights, update->states[EXP_AVG],
                               update->states[EXP_AVG_SQ], update->gradient, &step,
                               update->rows.count * update->columns);
}

const mu_algorithm mu_adamw = {
    .name = "adamw",
    .title = "AdamW",
    .keys = keys,
    .settings_size = sizeof(adamw_settings),
    .legacy_defaults = legacy_defaults,
    .states = states,
    .state_depends_on_updates = true,
    .may_be_unsaved = true,
    .apply = apply,
};
