/*
 * Reads the optimizer groups of a checkpoint, whichever release wrote it. A key that the release
 * did not have gets its legacy default, with a warning. Anything else that is missing, unknown or
 * at odds with the checkpoint's tensors is refused, so no state is ever dropped or zeroed silently.
 */
#pragma once

#include "restore/rules.h"

/*
 * The groups as a new list. They are canonical and complete, hold each parameter once unless the
 * saved `settings` freeze it, and with those account for every tensor. Fails with MU_DATA.
 */
json_t *mu_saved_groups(mu_reconciliation *r, const json_t *settings, mu_error *error);
