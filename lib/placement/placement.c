#include "placement/placement.h"

#include "base/common.h"
#include "base/text.h"

#include <hwloc/glibc-sched.h>

enum {
    GPU_RANK_CPUS = 4, /* enough for the training thread, NCCL's, the prefetcher and a save */
    DESCRIBED_RANKS = 8,
};

/* In the topology's order, in which the CPUs of a core, a cache or a NUMA node are adjacent. */
typedef struct {
    hwloc_obj_t cpus[CPU_SETSIZE];
    int count;
} cpu_list;

static cpu_list list_of(hwloc_topology_t topology, const cpu_set_t *set)
{
    cpu_list list = {0};
    for (hwloc_obj_t cpu = NULL; (cpu = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu));) {
        if (CPU_ISSET(cpu->os_index, set))
            list.cpus[list.count++] = cpu;
    }
    return list;
}

static hwloc_obj_t core_of(hwloc_obj_t cpu)
{
    for (hwloc_obj_t object = cpu; object; object = object->parent) {
        if (object->type == HWLOC_OBJ_CORE)
            return object;
    }
    return cpu;
}

/* The part of the machine that a CPU's nearest memory belongs to. */
static hwloc_obj_t numa_domain_of(hwloc_obj_t object)
{
    while (object->parent && object->memory_arity == 0)
        object = object->parent;
    return object;
}

/* How many of the list's earlier CPUs are in the same core. */
static int sibling_number(const cpu_list *list, int index)
{
    int first = index;
    while (first > 0 && core_of(list->cpus[first - 1]) == core_of(list->cpus[index]))
        first--;
    return index - first;
}

/* Adds the CPUs of `object` that are `within` to `set`. */
static void add_cpus(cpu_set_t *set, hwloc_obj_t object, const cpu_set_t *within)
{
    for (int cpu = -1; (cpu = hwloc_bitmap_next(object->cpuset, cpu)) >= 0;) {
        if (CPU_ISSET((size_t)cpu, within))
            CPU_SET((size_t)cpu, set);
    }
}

int mu_placement_cpus_per_rank(const mu_placement_node *node, int index)
{
    const cpu_set_t *allowed = &node->ranks[index].allowed;
    int peers = 1;
    for (int i = 0; i < node->count; i++)
        peers += i != index && CPU_EQUAL(&node->ranks[i].allowed, allowed);
    return (int)mu_max(CPU_COUNT(allowed) / peers, 1);
}

static cpu_set_t allowed_near(const mu_placement_request *rank)
{
    cpu_set_t near;
    CPU_AND(&near, &rank->near, &rank->allowed);
    return near;
}

/* The CPUs that a rank takes its share of: those near its GPU, unless they are too few. */
static cpu_set_t domain_of(const mu_placement_node *node, int index)
{
    const mu_placement_request *rank = &node->ranks[index];
    cpu_set_t near = allowed_near(rank);
    if (CPU_COUNT(&near) == 0)
        return rank->allowed;
    int64_t each = mu_min(mu_placement_cpus_per_rank(node, index), GPU_RANK_CPUS), needed = 0;
    for (int i = 0; i < node->count; i++) {
        cpu_set_t other = allowed_near(&node->ranks[i]);
        if (CPU_EQUAL(&other, &near))
            needed += mu_max(each, node->ranks[i].threads);
    }
    return needed <= CPU_COUNT(&near) ? near : rank->allowed;
}

/* Ranks that divide some adjacent CPUs. */
typedef struct {
    mu_range cpus;
    int64_t ranks;
} group;

/*
 * The first of the two parts that a group is cut into. Of the cuts that leave each rank `least`
 * CPUs, it takes the one along the largest boundary, and of those the most even.
 */
static group first_part(hwloc_topology_t topology, const cpu_list *list, group whole, int64_t least)
{
    group best = whole;
    int64_t best_depth = INT64_MAX, best_skew = 0, total = whole.cpus.count;
    for (int64_t count = least; count <= total - least; count++) {
        int64_t fewest = mu_max(1, whole.ranks - (total - count) / least);
        int64_t most = mu_min(whole.ranks - 1, count / least);
        int64_t ranks = mu_min(mu_max((whole.ranks * count + total / 2) / total, fewest), most);
        const hwloc_obj_t *next = &list->cpus[whole.cpus.first + count];
        int64_t depth = hwloc_get_common_ancestor_obj(topology, next[-1], next[0])->depth;
        int64_t skew = llabs(count * whole.ranks - ranks * total);
        if (fewest <= most && (depth < best_depth || (depth == best_depth && skew < best_skew))) {
            best = (group){{whole.cpus.first, count}, ranks};
            best_depth = depth;
            best_skew = skew;
        }
    }
    return best;
}

/* The slowest rank sets the pace, so each gets an equal part; in whole cores if they suffice. */
static int64_t least_share(const cpu_list *list, int64_t ranks, int64_t threads)
{
    int64_t even = list->count / ranks, per_core = 1;
    for (int i = 0; i < list->count; i++)
        per_core = mu_max(per_core, sibling_number(list, i) + 1);
    int64_t whole_cores = even - even % per_core;
    return whole_cores >= threads ? whole_cores : even;
}

/* A rank's part of its domain. It is empty if the domain has fewer CPUs than threads. */
static cpu_set_t share_of(const mu_placement_node *node, int index, const cpu_set_t *domain)
{
    cpu_list list = list_of(node->topology, domain);
    int64_t ranks = 0, position = 0, threads = 1;
    for (int i = 0; i < node->count; i++) {
        cpu_set_t other = domain_of(node, i);
        if (i == index || CPU_EQUAL(&other, domain)) {
            ranks++;
            position += i < index;
            threads = mu_max(threads, node->ranks[i].threads);
        }
    }
    cpu_set_t share = {0};
    if (ranks == 0 || list.count < ranks * threads)
        return share;
    int64_t least = least_share(&list, ranks, threads);
    group own = {{0, list.count}, ranks};
    while (own.ranks > 1) {
        group first = first_part(node->topology, &list, own, least);
        group second = {{own.cpus.first + first.cpus.count, own.cpus.count - first.cpus.count},
                        own.ranks - first.ranks};
        own = position < first.ranks ? first : second;
        position -= position < first.ranks ? 0 : first.ranks;
    }
    for (int64_t i = 0; i < own.cpus.count; i++)
        CPU_SET(list.cpus[own.cpus.first + i]->os_index, &share);
    return share;
}

/* A quota below the allowed CPUs means that others use them too, and we cannot know which. */
static bool has_neighbours(const mu_placement_node *node, int index)
{
    cpu_set_t all = {0};
    for (int i = 0; i < node->count; i++)
        CPU_OR(&all, &all, &node->ranks[i].allowed);
    return node->ranks[index].quota < CPU_COUNT(&all);
}

mu_placement mu_placement_of_rank(const mu_placement_node *node, int index)
{
    const mu_placement_request *rank = &node->ranks[index];
    cpu_set_t domain = domain_of(node, index);
    mu_placement placement = {.rank = share_of(node, index, &domain), .threads = rank->threads};
    cpu_list list = list_of(node->topology, &placement.rank);
    if (list.count == 0)
        return (mu_placement){.rank = domain, .helpers = domain, .threads = rank->threads};
    int cores = 0;
    for (int i = 0; i < list.count; i++) {
        cores += sibling_number(&list, i) == 0;
        add_cpus(&placement.helpers, numa_domain_of(list.cpus[i]), &rank->allowed);
    }
    if (has_neighbours(node, index))
        CPU_AND(&placement.rank, &placement.helpers, &domain);
    else
        placement.pinned = cores > 1 && rank->threads >= cores;
    return placement;
}

cpu_set_t mu_placement_of_thread(const mu_placement_node *node, const mu_placement *placement,
                                 int thread)
{
    if (!placement->pinned || thread == 0)
        return placement->rank;
    /* Every core gets a thread before any gets a second. */
    cpu_list list = list_of(node->topology, &placement->rank);
    bool taken[CPU_SETSIZE] = {0};
    for (int sibling = 0, left = placement->threads; left > 0; sibling++) {
        for (int i = 0; i < list.count && left > 0; i++) {
            if (sibling_number(&list, i) == sibling) {
                taken[i] = true;
                left--;
            }
        }
    }
    /* Threads with adjacent numbers work on adjacent rows, so they get adjacent cores. */
    cpu_set_t core = {0};
    for (int i = 0, number = 0; i < list.count; i++) {
        if (taken[i] && number++ == thread)
            add_cpus(&core, core_of(list.cpus[i]), &placement->rank);
    }
    return core;
}

/* "CPU 3", or "CPUs 0-3,8-11". */
static mu_text describe_set(const char *noun, hwloc_const_bitmap_t set)
{
    mu_path numbers;
    hwloc_bitmap_list_snprintf(numbers.text, sizeof numbers.text, set);
    return mu_text_of("%s%s %s", noun, mu_text_plural(hwloc_bitmap_weight(set)), numbers.text);
}

static mu_path describe_cpus(hwloc_topology_t topology, const cpu_set_t *set)
{
    mu_path text = {"its CPUs"};
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc(), nodes = hwloc_bitmap_alloc();
    if (cpus && nodes &&
        hwloc_cpuset_from_glibc_sched_affinity(topology, cpus, set, sizeof *set) == 0 &&
        hwloc_cpuset_to_nodeset(topology, cpus, nodes) == 0)
        text = mu_path_of("%s (%s)", describe_set("CPU", cpus).text,
                          describe_set("NUMA node", nodes).text);
    hwloc_bitmap_free(cpus);
    hwloc_bitmap_free(nodes);
    return text;
}

mu_path mu_placement_describe(const mu_placement_node *node)
{
    mu_path text = {""};
    bool pinned = false;
    for (int i = 0; i < node->count && i < DESCRIBED_RANKS; i++) {
        mu_placement placement = mu_placement_of_rank(node, i);
        pinned |= placement.pinned;
        text = mu_path_of("%s%srank %d on %s", text.text, i ? ", " : "", node->ranks[i].rank,
                          describe_cpus(node->topology, &placement.rank).text);
    }
    if (node->count > DESCRIBED_RANKS)
        text = mu_path_of("%s, and %d more", text.text, node->count - DESCRIBED_RANKS);
    return mu_path_of("%s%s", text.text, pinned ? "; threads are pinned to cores" : "");
}
