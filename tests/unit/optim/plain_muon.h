/* Muon's orthogonalisation as its definition reads, in double precision. */
#pragma once

#include "optim/group.h"

/* Replaces a block with its orthogonalised form, times the scale of `adjust_lr`. */
void plain_orthogonalize(const mu_group *group, double *block, int64_t rows, int64_t columns);
