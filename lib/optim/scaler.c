#include "optim/scaler.h"

#include <math.h>

/* Gradients that are all zero never overflow, and the scale must stay a float. */
static const double highest_scale = 0x1p100;

mu_scaler mu_scaler_start(const mu_scaler_config *config)
{
    return (mu_scaler){fmax(ldexp(1, (int)config->initial_scale_power), config->min), 0,
                       config->hysteresis};
}

bool mu_scaler_can_fall(const mu_scaler *scaler, const mu_scaler_config *config)
{
    return scaler->scale > config->min;
}

void mu_scaler_update(mu_scaler *scaler, const mu_scaler_config *config, bool overflowed)
{
    if (overflowed) {
        scaler->clean_steps = 0;
        if (scaler->hysteresis > 1)
            scaler->hysteresis--;
        else
            scaler->scale = fmax(scaler->scale / 2, config->min);
    } else if (++scaler->clean_steps >= config->window) {
        *scaler = (mu_scaler){fmin(scaler->scale * 2, highest_scale), 0, config->hysteresis};
    }
}
