/*
 * The weights and their all-gather. Each rank owns some rows of every parameter in fp32 (the master
 * weights), and computes with whole layers in the run's dtype (the working weights). Of a parameter
 * that is not trained, it owns its rows in the run's dtype alone.
 *
 * A layer is all-gathered into its slot when a pass asks for it and it is not there. At stages 1
 * and 2 each layer has its own slot, so that happens once per update. At stage 3 layers share the
 * slots that the layout names. All ranks ask for the same layers in the same order. A layer that
 * has stayed in its slot through an update all-gathers only its trained parameters.
 *
 * A run may also keep an average of each master (engine/average.h), and make the working weights
 * from those. The masters are then never the working weights themselves, so a save finds them whole
 * at any time.
 *
 * A bucket (shard/bucket.h) goes through the communicator's all-gather where it has one, as NCCL
 * does. Otherwise the all-gather is hierarchical: first inter-node, then intra-node
 * (shard/process_group.h).
 */
#pragma once

#include "shard/sharding.h"

typedef struct {
    mu_buffer buffer;
    int layer;        /* the one that is in it or being all-gathered, or MU_NO_LAYER */
    bool stale;       /* its trained parameters have changed since */
    uint64_t version; /* new in this process for each all-gather */
} mu_weight_slot;

typedef enum { MU_LATEST_WEIGHTS, MU_AVERAGED_WEIGHTS } mu_weight_source;

typedef struct {
    const mu_sharding *sharding;
    mu_sharding whole;       /* the same, but with the layout of all parameters */
    mu_buffer *shards;       /* per parameter: the rows that this rank owns */
    mu_buffer *masters;      /* those of the trained parameters alone */
    mu_buffer *averages;     /* like `shards`, whose own they are if not trained; or NULL */
    const mu_buffer *source; /* of the working weights: `shards` or `averages` */
    mu_weight_slot *slots;
    int slot_count;
    int in_flight;             /* the layer that is being all-gathered */
    const mu_sharding *moving; /* which of its parameters are: `whole` or `sharding` */
    mu_buffer bucket;          /* of those */
} mu_weights;

/* `layout` has all parameters, and outlives the weights. */
bool mu_weights_init(mu_weights *weights, const mu_sharding *sharding, const mu_layout *layout,
                     mu_error *error);
bool mu_weights_keep_averages(mu_weights *weights, mu_error *error); /* before memory is taken */
void mu_weights_take_memory(mu_weights *weights, mu_memory *memory);
void mu_weights_free(mu_weights *weights);

/* Returns a layer's working weights, and prefetches those of `next` (or MU_NO_LAYER). */
mu_buffer mu_weights_all_gather(mu_weights *weights, int layer, int next);

/* Of the weights that mu_weights_all_gather has just returned for a layer. */
uint64_t mu_weights_version(const mu_weights *weights, int layer);

/* Waits for any prefetch, and marks the working weights stale. Call it before masters change. */
void mu_weights_invalidate(mu_weights *weights);

/* Chooses what the next all-gathers give. Without averages, that is always the latest weights. */
void mu_weights_select(mu_weights *weights, mu_weight_source source);

/*
 * Makes the parameters that have a `home` current there. Where that has the run's dtype, it is the
 * working weights themselves. Collective.
 */
void mu_weights_bring_home(mu_weights *weights);
