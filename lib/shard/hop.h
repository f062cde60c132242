/*
 * One exchange of a unit's gradient. A rank has a term for some rows of each parameter. It cuts
 * that among its sinks, and gets its sources' terms for the rows of which it is a sink.
 *
 * Rows are named by their holders: a range of ranks stands for all the rows that those hold.
 */
#pragma once

#include "shard/weights.h"

typedef struct {
    const mu_sharding *sharding;
    mu_peers sources, sinks;
    mu_range has, gets; /* holders; the sinks get equal parts of `has`, in order */
    mu_buffer outgoing; /* our term in the run's dtype; unless that is fp32 */
    mu_buffer incoming; /* the other sources' terms */

    /* The exchange that is under way. */
    int unit; /* or MU_NO_UNIT */
    mu_buffer term;
    int present; /* the first so many sources have a term */
} mu_hop;

/* The most elements that some holders have of any unit. */
int64_t mu_hop_largest(const mu_sharding *sharding, mu_range holders);

void mu_hop_take_memory(mu_hop *hop, mu_memory *memory);

/*
 * Posts the transfers on MU_CHANNEL_GRADIENTS. `term` is fp32, with the parameters' rows one after
 * another, and must stay until the hop is collected. Unless it `sends`, this rank has no term.
 */
void mu_hop_post(mu_hop *hop, int unit, mu_buffer term, bool sends, int present);

typedef struct {
    int parameter;
    int source;     /* from 0 */
    mu_range place; /* among the unit's elements that we get */
    mu_buffer values;
} mu_term;

/* Once the channel is waited for: hands over each parameter's terms, in the sources' order. */
void mu_hop_collect(mu_hop *hop, void (*add)(void *context, const mu_term *term), void *context);
