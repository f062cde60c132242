#include "shard/gradients.h"

static void plan_hops(mu_gradients *gradients)
{
    const mu_sharding *sharding = gradients->sharding;
    mu_team team = mu_team_of(sharding->comm->rank, sharding->comm->ranks, sharding->team);
    mu_range all = {0, sharding->comm->ranks}, own = {sharding->comm->rank, 1},
             part = {team.served.first, team.served.count};
    gradients->in_team = (mu_hop){sharding, team.mates, team.mates, all, part, .unit = MU_NO_UNIT};
    gradients->to_holders =
        (mu_hop){sharding, team.servers, team.served, part, own, .unit = MU_NO_UNIT};
}

bool mu_gradients_init(mu_gradients *gradients, const mu_sharding *sharding, int64_t micro_batches,
                       int64_t sum_group, mu_error *error)
{
    const mu_layout *layout = sharding->layout;
    int64_t group = sharding->stage == 1 ? 1 : mu_min(sum_group, micro_batches);
    int team = (int)mu_max(sharding->team, 1);
    *gradients = (mu_gradients){
        .sharding = sharding,
        .rounds = mu_rounds_deal(micro_batches, sum_group, sharding->stage, sharding->comm->ranks),
        .team = team,
        .held_group = group / team,
    };
    plan_hops(gradients);
    return (gradients->hand_sums = mu_allocate(layout->unit_count, sizeof(mu_buffer), error)) &&
           (gradients->group_sums =
                mu_allocate(layout->parameter_count, sizeof(mu_buffer), error)) &&
           (gradients->totals = mu_allocate(layout->parameter_count, sizeof(mu_buffer), error));
}

static mu_buffer take_sums(mu_memory *memory, int64_t count)
{
    return mu_memory_take(memory, MU_MEMORY_GRADIENTS, MU_FP32, count);
}

void mu_gradients_take_memory(mu_gradients *gradients, mu_memory *memory)
{
    const mu_layout *layout = gradients->sharding->layout;
    const mu_comm *comm = gradients->sharding->comm;
    for (int lane = 0; lane < MU_LANES; lane++)
        gradients->lanes[lane] = take_sums(memory, mu_layout_lane_size(layout, lane));
    for (int i = 0; gradients->rounds.hand > 1 && i < layout->unit_count; i++)
        gradients->hand_sums[i] = take_sums(memory, layout->units[i].size);
    for (int i = 0; i < layout->parameter_count; i++) {
        int64_t count = mu_parameter_share(&layout->parameters[i], comm->ranks, comm->rank).count;
        gradients->totals[i] = take_sums(memory, count);
        if (gradients->held_group > 1)
            gradients->group_sums[i] = take_sums(memory, count);
    }
    if (gradients->team > 1) {
        mu_hop_take_memory(&gradients->in_team, memory);
        gradients->team_sum =
            take_sums(memory, mu_hop_largest(gradients->sharding, gradients->in_team.gets));
    }
    mu_hop_take_memory(&gradients->to_holders, memory);
}

void mu_gradients_free(mu_gradients *gradients)
{
    free(gradients->hand_sums);
    free(gradients->group_sums);
    free(gradients->totals);
}

void mu_gradients_begin_round(mu_gradients *gradients, int64_t round)
{
    gradients->round = round;
}

mu_buffer mu_gradients_scratch(const mu_gradients *gradients, int unit)
{
    return gradients->lanes[gradients->sharding->layout->units[unit].lane];
}

static void accumulate(const mu_gradients *gradients, mu_buffer sum, mu_buffer term, bool first,
                       int64_t count)
{
    mu_device *device = gradients->sharding->device;
    device->ops->accumulate(device, sum, term, gradients->sharding->dtype, first, count);
}

/* How many hands were played before this round's. */
static int64_t earlier_hands(const mu_gradients *gradients)
{
    return gradients->round / gradients->rounds.hand * gradients->rounds.ranks;
}

static void add_for_team(void *context, const mu_term *term)
{
    const mu_gradients *gradients = context;
    accumulate(gradients, mu_buffer_at(gradients->team_sum, term->place.first), term->values,
               term->source == 0, term->place.count);
}

static void add_as_holder(void *context, const mu_term *term)
{
    const mu_gradients *gradients = context;
    int64_t group = gradients->held_group, count = term->place.count;
    int64_t position = earlier_hands(gradients) / gradients->team + term->source;
    mu_buffer values = term->values;
    if (group > 1) {
        accumulate(gradients, gradients->group_sums[term->parameter], values, position % group == 0,
                   count);
        if ((position + 1) % group != 0 && position + 1 < gradients->rounds.micro_batches)
            return;
        values = gradients->group_sums[term->parameter];
    }
    accumulate(gradients, gradients->totals[term->parameter], values, position < group, count);
}

/* The ranks that have a hand in this round are the first so many. */
static mu_range active_ranks(const mu_gradients *gradients)
{
    int64_t hands = mu_divide_up(gradients->rounds.micro_batches, gradients->rounds.hand);
    return (mu_range){0, mu_min(hands - earlier_hands(gradients), gradients->rounds.ranks)};
}

static int active_mates(const mu_gradients *gradients)
{
    return (int)mu_range_overlap(active_ranks(gradients),
                                 (mu_range){gradients->in_team.sources.first, gradients->team})
        .count;
}

static void send_to_holders(mu_gradients *gradients, int unit, mu_buffer term)
{
    int teams = (int)mu_divide_up(active_ranks(gradients).count, gradients->team);
    mu_hop_post(&gradients->to_holders, unit, term, active_mates(gradients) > 0, teams);
}

static bool is_travelling(const mu_gradients *gradients)
{
    return gradients->in_team.unit != MU_NO_UNIT || gradients->to_holders.unit != MU_NO_UNIT;
}

/* Takes the units that are under way one hop further, and sets off `unit`, if there is one. */
static void advance(mu_gradients *gradients, int unit, mu_buffer term)
{
    mu_comm *comm = gradients->sharding->comm;
    if (is_travelling(gradients))
        comm->ops->wait(comm, MU_CHANNEL_GRADIENTS);
    if (gradients->to_holders.unit != MU_NO_UNIT)
        mu_hop_collect(&gradients->to_holders, add_as_holder, gradients);
    int summed = gradients->in_team.unit;
    if (summed != MU_NO_UNIT) {
        mu_hop_collect(&gradients->in_team, add_for_team, gradients);
        send_to_holders(gradients, summed, gradients->team_sum);
    }
    if (unit != MU_NO_UNIT && gradients->team > 1)
        mu_hop_post(&gradients->in_team, unit, term, comm->rank < active_ranks(gradients).count,
                    active_mates(gradients));
    else if (unit != MU_NO_UNIT)
        send_to_holders(gradients, unit, term);
    if (is_travelling(gradients))
        comm->ops->start(comm, MU_CHANNEL_GRADIENTS);
}

void mu_gradients_submit(mu_gradients *gradients, int unit)
{
    const mu_sharding *sharding = gradients->sharding;
    mu_rounds rounds = gradients->rounds;
    mu_buffer scratch = mu_gradients_scratch(gradients, unit);
    if (rounds.hand > 1 &&
        mu_rounds_micro_batch(rounds, gradients->round, sharding->comm->rank) >= 0)
        accumulate(gradients, gradients->hand_sums[unit], scratch,
                   gradients->round % rounds.hand == 0, sharding->layout->units[unit].size);
    if (mu_rounds_hand_ends(rounds, gradients->round))
        advance(gradients, unit, rounds.hand > 1 ? gradients->hand_sums[unit] : scratch);
    /* With nothing to wait for, add the unit while it is still in the cache. */
    if (sharding->comm->ranks == 1)
        mu_gradients_end_round(gradients);
}

void mu_gradients_end_round(mu_gradients *gradients)
{
    while (is_travelling(gradients))
        advance(gradients, MU_NO_UNIT, (mu_buffer){0});
}
