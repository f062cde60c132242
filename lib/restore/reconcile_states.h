/*
 * Decides what becomes of optimizer state that depends on a group's keys, such as NorMuon's. State
 * that the keys now turn on starts at zero, and what they turn off is dropped. State that is kept
 * per block starts at zero too if the blocks change. The tail average starts and is dropped in the
 * same way, but starts from the weights. The plan notes each of these.
 */
#pragma once

#include "restore/rules.h"

/* The plan's groups must be reconciled and settled. */
bool mu_reconcile_states(mu_reconciliation *r, mu_error *error);
