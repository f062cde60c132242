#include "daemon/job/placer.h"

#include "base/common.h"
#include "base/host.h"
#include "base/thread.h"
#include "device/cpu/cpu.h"
#include "placement/placement.h"

#include <errno.h>
#include <hwloc/glibc-sched.h>
#include <hwloc/linux.h>
#include <unistd.h>
#include <xxhash.h>

void mu_placer_open(mu_placer *placer)
{
    *placer = (mu_placer){0};
    sched_getaffinity(0, sizeof placer->allowed, &placer->allowed);
}

void mu_placer_close(mu_placer *placer)
{
    mu_thread_place_helpers(NULL);
    if (placer->bound)
        sched_setaffinity(0, sizeof placer->allowed, &placer->allowed);
    placer->bound = false;
}

/* Clones of a running virtual machine differ only in their names. */
static uint64_t identify_machine(void)
{
    mu_text name = {""};
    gethostname(name.text, sizeof name.text - 1);
    mu_path identity = mu_path_of("%s %s", mu_host_identity().text, name.text);
    return XXH3_64bits(identity.text, strlen(identity.text));
}

/* The requests of the ranks on this machine, in rank order. */
typedef struct {
    mu_placement_request *requests;
    int count, own;
} local_ranks;

static bool gather(local_ranks *local, const mu_placement_request *own, mu_comm *comm,
                   mu_error *error)
{
    struct {
        uint64_t machine;
        mu_placement_request request;
    } mine = {identify_machine(), *own}, *all = mu_allocate(comm->world_size, sizeof *all, error);
    int64_t *sizes = all ? mu_allocate(comm->world_size, sizeof *sizes, error) : NULL;
    *local = (local_ranks){sizes ? mu_allocate(comm->world_size, sizeof *own, error) : NULL};
    bool ok = mu_comm_agree(comm, local->requests, error) && local->requests;
    for (int rank = 0; ok && rank < comm->world_size; rank++)
        sizes[rank] = sizeof mine;
    if (ok)
        comm->ops->all_gather_v(comm, &mine, all, sizes);
    ok = ok && mu_comm_agree(comm, true, error);
    for (int rank = 0; ok && rank < comm->world_size; rank++) {
        if (rank == comm->rank)
            local->own = local->count;
        if (all[rank].machine == mine.machine)
            local->requests[local->count++] = all[rank].request;
    }
    free(sizes);
    free(all);
    return ok;
}

bool mu_placer_count_threads(const mu_placer *placer, const mu_settings *settings, mu_comm *comm,
                             int *threads, mu_error *error)
{
    *threads = (int)settings->train.threads;
    if (*threads)
        return true;
    local_ranks local;
    bool ok = gather(&local, &(mu_placement_request){.allowed = placer->allowed}, comm, error);
    *threads = (int)mu_max(mu_host_cpu_limit() / comm->local_world_size, 1);
    if (ok && CPU_COUNT(&placer->allowed) > 0) {
        mu_placement_node node = {.ranks = local.requests, .count = local.count};
        *threads = (int)mu_min(*threads, mu_placement_cpus_per_rank(&node, local.own));
    }
    free(local.requests);
    return ok;
}

/* Empty for the CPU, and for a card whose place Linux does not know. */
static cpu_set_t cpus_near(const mu_device *device, hwloc_topology_t topology)
{
    mu_path path = mu_path_of("/sys/bus/pci/devices/%s/local_cpus", device->pci_address.text);
    cpu_set_t near = {0};
    hwloc_bitmap_t cpus = device->is_host ? NULL : hwloc_bitmap_alloc();
    if (cpus && hwloc_linux_read_path_as_cpumask(path.text, cpus) == 0)
        hwloc_cpuset_to_glibc_sched_affinity(topology, cpus, &near, sizeof near);
    hwloc_bitmap_free(cpus);
    return near;
}

/* Without the flag, hwloc would visit every CPU, even those that are not ours. */
static hwloc_topology_t load_topology(void)
{
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) != 0)
        return NULL;
    if (hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING) == 0 &&
        hwloc_topology_load(topology) == 0)
        return topology;
    hwloc_topology_destroy(topology);
    return NULL;
}

static bool apply(mu_placer *placer, const mu_placement_node *node, int own, mu_device *device)
{
    mu_placement placement = mu_placement_of_rank(node, own);
    if (sched_setaffinity(0, sizeof placement.rank, &placement.rank) != 0)
        return false;
    placer->bound = true;
    mu_thread_place_helpers(&placement.helpers);
    for (int thread = 1; device->is_host && thread < placement.threads; thread++) {
        cpu_set_t cpus = mu_placement_of_thread(node, &placement, thread);
        mu_cpu_bind_thread(device, thread, &cpus);
    }
    return true;
}

static void unbind(mu_placer *placer, mu_device *device)
{
    for (int thread = 1; placer->bound && device->is_host && thread < device->workers; thread++)
        mu_cpu_bind_thread(device, thread, &placer->allowed);
    mu_placer_close(placer);
}

bool mu_placer_bind(mu_placer *placer, const mu_settings *settings, mu_device *device,
                    mu_comm *comm, mu_error *error)
{
    unbind(placer, device);
    placer->summary = mu_path_of("off");
    if (settings->train.placement == MU_PLACEMENT_OFF)
        return true;
    hwloc_topology_t topology = CPU_COUNT(&placer->allowed) > 0 ? load_topology() : NULL;
    /* Beside a GPU, only a program's own model computes on threads. */
    int64_t threads = device->is_host ? device->workers : mu_max(settings->train.threads, 1);
    mu_placement_request request = {.rank = comm->rank,
                                    .threads = (int)threads,
                                    .quota = mu_host_cpu_quota(),
                                    .allowed = placer->allowed,
                                    .near = cpus_near(device, topology)};
    local_ranks local;
    bool ok = gather(&local, &request, comm, error);
    mu_placement_node node = {topology, local.requests, local.count};
    if (!topology)
        placer->summary = mu_path_of("off, since this machine's CPUs cannot be listed");
    else if (ok && !apply(placer, &node, local.own, device))
        placer->summary = mu_path_of("off, since the system refuses it: %s", strerror(errno));
    else if (ok && comm->rank == 0)
        placer->summary = mu_placement_describe(&node);
    if (topology)
        hwloc_topology_destroy(topology);
    free(local.requests);
    return ok;
}
