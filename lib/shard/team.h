/*
 * Teams of consecutive ranks, normally the nodes. Member j of each team serves the j-th part of the
 * holders: their rows enter and leave the team through it, so each row crosses the network once per
 * team. In teams of one, every rank serves all holders.
 */
#pragma once

#include "shard/layout.h"

/* The ranks first, first + stride, ... */
typedef struct {
    int first, stride, count;
} mu_peers;

typedef struct {
    mu_peers mates;   /* this rank among them */
    mu_peers served;  /* the holders that this rank serves */
    mu_peers servers; /* of this rank, one in each team */
} mu_team;

/* A team is one sum group (shard/gradients.h), if the ranks divide into those. */
static inline int mu_team_size(int ranks, int stage, int64_t micro_batches, int64_t sum_group)
{
    int64_t group = mu_min(sum_group, micro_batches);
    return stage > 1 && ranks % group == 0 ? (int)group : 1;
}

/* A `size` of 0 counts as 1. */
static inline mu_team mu_team_of(int rank, int ranks, int size)
{
    size = (int)mu_max(size, 1);
    int teams = ranks / size, member = rank % size;
    return (mu_team){
        {rank - member, 1, size}, {member * teams, 1, teams}, {rank / teams, size, teams}};
}

static inline int mu_peer_at(mu_peers peers, int index)
{
    return peers.first + index * peers.stride;
}

/* The elements of a parameter that a range of `ranks` hold together. */
static inline mu_range mu_held_by(const mu_parameter *parameter, int ranks, mu_range holders)
{
    int64_t each = mu_divide_up(parameter->rows, ranks) * parameter->columns;
    int64_t size = parameter->rows * parameter->columns, first = mu_min(holders.first * each, size);
    return (mu_range){first, mu_min(holders.count * each, size - first)};
}
