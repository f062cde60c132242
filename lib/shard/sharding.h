/* What the sharded parts of a rank are made from. It outlives them. */
#pragma once

#include "comm/comm.h"
#include "device/memory.h"
#include "shard/layout.h"

typedef struct {
    mu_device *device;
    mu_comm *comm;
    const mu_layout *layout;
    mu_dtype dtype;
    int stage;
    int team; /* from mu_team_size */
} mu_sharding;

enum { MU_NO_UNIT = -1 };
