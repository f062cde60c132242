/*
 * The order in which a unit travels. A slab has one holder's rows of each parameter, one after
 * another, and the holders' slabs follow in rank order. So whatever a rank has for a peer is one
 * stretch of memory, and one message.
 *
 * A unit's slabs have one size: a short share is followed by padding, of any value. It travels and
 * is added like the rest, and reaches no result. On one rank, the slab is the unit as it lies.
 */
#pragma once

#include "shard/sharding.h"

/* In elements. */
int64_t mu_slab_size(const mu_sharding *sharding, int unit);
int64_t mu_slab_largest(const mu_sharding *sharding);
int64_t mu_slab_offset(const mu_sharding *sharding, int parameter);

/* Room for all slabs of any unit, in the run's dtype. Absent on one rank. */
mu_buffer mu_slabs_take_memory(const mu_sharding *sharding, mu_memory *memory, mu_memory_kind kind);

/* Copies some holders' rows from the `whole` unit to their slabs, and back. */
void mu_slabs_pack(const mu_sharding *sharding, int unit, mu_buffer slabs, mu_buffer whole,
                   mu_range holders);
void mu_slabs_unpack(const mu_sharding *sharding, int unit, mu_buffer whole, mu_buffer slabs,
                     mu_range holders);

/* Posts the transfer of some of a unit's slabs, unless the peer is this rank. */
void mu_slabs_post(const mu_sharding *sharding, int unit, mu_channel channel, int peer, bool sends,
                   mu_buffer slabs, mu_range which);
