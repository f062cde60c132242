#include "daemon/node/launch_command.h"

#include "daemon/node/openmpi.h"

static void add_flag(json_t *words, const char *flag, const char *value)
{
    json_array_append_new(words, json_string(flag));
    if (value)
        json_array_append_new(words, json_string_nocheck(value));
}

/* A `program` starts in the config's folder, to which all paths of a config are relative. */
static json_t *program_of(const mu_node_config *config)
{
    const mu_cluster_config *cluster = &config->cluster;
    json_t *program = config->job.config.settings.program;
    if (!program)
        return json_pack("[o]", json_string_nocheck(cluster->program.text));
    json_t *words = json_pack("[s]", "env");
    add_flag(words, "--chdir", mu_path_parent(cluster->config.text).text);
    json_array_extend(words, program);
    return words;
}

static json_t *rank_command(const mu_node_config *config, int full_size, bool paused)
{
    const mu_cluster_config *cluster = &config->cluster;
    const mu_job *job = &config->job;
    json_t *words = program_of(config);
    add_flag(words, "--supervised", NULL);
    add_flag(words, "--config", cluster->config.text);
    add_flag(words, "--run-dir", job->run_dir.text);
    add_flag(words, "--socket", cluster->socket.text);
    add_flag(words, "--ranks", mu_text_of("%d", full_size).text);
    add_flag(words, "--nodes", mu_text_of("%d", cluster->size).text);
    if (job->options->until >= 0)
        add_flag(words, "--until", mu_text_of("%" PRId64, job->options->until).text);
    if (paused)
        add_flag(words, "--paused", NULL);
    return words;
}

static mu_node_set followers_of(const mu_launch *launch)
{
    mu_node_set followers = launch->members;
    mu_node_set_remove(&followers, launch->leader);
    return followers;
}

static int world_size(const mu_supervisor *supervisor)
{
    int ranks = 0;
    MU_FOR_EACH_NODE (node, &supervisor->launch.members)
        ranks += supervisor->membership.nodes[node].heartbeat.ranks;
    return ranks;
}

bool mu_launch_uses_mpirun(const mu_supervisor *supervisor)
{
    return mu_supervisor_leads(supervisor) && world_size(supervisor) > 1;
}

json_t *mu_launch_command(const mu_peers *peers, bool paused)
{
    const mu_cluster_config *cluster = &peers->config->cluster;
    mu_node_set followers = followers_of(&peers->supervisor->launch);
    mu_mpi_host hosts[MU_MAX_NODES] = {{cluster->address.sin_addr, cluster->ranks}};
    int count = 1, ranks = world_size(peers->supervisor);
    MU_FOR_EACH_NODE (node, &followers)
        hosts[count++] = (mu_mpi_host){mu_transport_address(peers->transport, node),
                                       peers->members[node].heartbeat.ranks};
    /* A node that is not a member is taken to have as many ranks as this one. */
    json_t *rank =
        rank_command(peers->config, ranks + (cluster->size - count) * cluster->ranks, paused);
    return mu_launch_uses_mpirun(peers->supervisor) ? mu_openmpi_mpirun(cluster, hosts, count, rank)
                                                    : rank;
}

mu_node_set mu_launch_nodes_at_fault(const mu_supervisor *supervisor, int64_t first, int64_t count)
{
    const mu_launch *launch = &supervisor->launch;
    const mu_member *nodes = supervisor->membership.nodes;
    mu_node_set followers = followers_of(launch), found = mu_node_set_of(launch->leader);
    int64_t leader_ranks = nodes[launch->leader].heartbeat.ranks, ranks = leader_ranks;
    MU_FOR_EACH_NODE (node, &followers) {
        if (first >= ranks)
            found = mu_node_set_of(node);
        ranks += nodes[node].heartbeat.ranks;
    }
    if (count == 0)
        return MU_NO_NODES;
    return first == leader_ranks && first + count == ranks ? followers : found;
}
