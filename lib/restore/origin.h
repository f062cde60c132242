/*
 * RUN_DIR/origin.json: the defaults that a run took when it was created. Until its first checkpoint
 * nothing else records them, and a restart at another size or ZeRO stage would take others.
 *
 * "ranks" and "nodes" are the run's first size, from which Muon's `blocks` has its default for
 * good. "defaults" has each setting that decides bits and that the config left open. Those hold as
 * long as "given" does: the class of device, and those settings as the config had them. After a
 * change there the bits differ anyway, and the old defaults might not fit.
 */
#pragma once

#include "base/fs.h"
#include "restore/plan.h"

#define MU_ORIGIN "origin.json"

/* Gives NULL if there is no valid record. Fails if there is no telling, as when a store is down. */
bool mu_origin_read(const char *run_dir, json_t **origin, mu_error *error);

/* Sets the situation's `full` and `defaults` from a record, which may be NULL. */
void mu_origin_apply(const json_t *origin, const mu_config *config, mu_situation *situation);

/* Notes in a new run's plan what it takes from the record, and would not take at `size`. */
void mu_origin_note(mu_plan *plan, const mu_config *config, const mu_situation *situation,
                    mu_size size);

bool mu_origin_write(const mu_fs *fs, const char *run_dir, const mu_plan *plan,
                     const mu_config *config, const mu_situation *situation, mu_error *error);
