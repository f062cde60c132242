/* Divides a model's parameters into groups, as the "optimizer" section of a config asks. */
#pragma once

#include "optim/group.h"
#include "shard/layout.h"

/* The section's parts, as they were given. Each may be NULL. */
typedef struct {
    json_t *bases[MU_ALGORITHMS]; /* optimizer.muon and optimizer.adamw */
    json_t *custom;               /* optimizer.groups */
} mu_grouping;

/* What each of the config's own groups has besides the keys of its optimizer. */
extern const mu_key mu_group_identity_keys[];

/* A new list of complete groups: muon, adamw, no_decay, then the config's own. */
json_t *mu_groups_create(const mu_grouping *grouping, const mu_layout *layout, mu_error *error);

/* Whether `group` takes `key` from the group called `leader`; each group follows itself. */
bool mu_group_follows(const mu_grouping *grouping, const json_t *group, const char *leader,
                      const char *key);

/* The group with a name, or NULL. */
json_t *mu_groups_find(const json_t *groups, const char *name);

/* A new object that maps each parameter's name to its group. */
json_t *mu_groups_by_parameter(const json_t *groups);
