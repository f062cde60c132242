#include "daemon/node/openmpi.h"

#include "base/json.h"
#include "comm/mpi.h"
#include "daemon/job/launch_spec.h"
#include "daemon/process/log.h"

#include <arpa/inet.h>
#include <regex.h>
#include <unistd.h>
#include <uv.h>

#define AGENT_MARK "muond-launch "

/* Regular expressions. */
#define NUMBER "[0-9]+"
#define NAMESPACE "[[:alnum:]][[:alnum:]._-]*@" NUMBER
#define ADDRESSES ";tcp://[0-9.,:]+"

/* How a setting of Open MPI is given, as a flag and in the environment. */
typedef struct {
    const char *flag, *variable_prefix;
} setting_scope;

static const setting_scope OMPI = {"--mca", "OMPI_MCA_"}, PRTE = {"--prtemca", "PRTE_MCA_"};

/* The part of Open MPI that starts processes: ORTE up to version 4, and PRRTE from 5 on. */
typedef struct {
    const char *daemon[4];
    const setting_scope *scope;
    const char *temporary_folder, *agent, *interfaces;    /* the names of these settings */
    mu_text (*network)(const mu_cluster_config *cluster); /* the value for `interfaces` */
    struct {
        const char *name, *value;
    } fixed[12];

    /* All that one node may tell another to start, and the form of each value. */
    struct {
        const char *name, *pattern;
    } passed[4];
} runtime;

static mu_text subnet_of(const mu_cluster_config *cluster)
{
    struct in_addr subnet = {cluster->address.sin_addr.s_addr & cluster->netmask.s_addr};
    return mu_text_of("%s/%d", inet_ntoa(subnet), __builtin_popcount(cluster->netmask.s_addr));
}

static mu_text interface_of(const mu_cluster_config *cluster)
{
    mu_text name = {""};
    uv_interface_address_t *interfaces = NULL;
    int count = 0;
    uv_interface_addresses(&interfaces, &count);
    for (int i = 0; i < count; i++) {
        const struct sockaddr_in *address = &interfaces[i].address.address4;
        if (address->sin_family == AF_INET &&
            address->sin_addr.s_addr == cluster->address.sin_addr.s_addr)
            name = mu_text_of("%s", interfaces[i].name);
    }
    uv_free_interface_addresses(interfaces, count);
    return name;
}

/*
 * In both, mpirun itself calls the agent for every node and is connected to each, and it refuses to
 * start if that makes more calls than it may have at once. The daemons stay in the foreground, and
 * a rank must be forked by their main thread, since it dies with the thread that forked it. Within
 * a Slurm job, too, muond decides on the slots.
 */
static const runtime ORTE = {
    .daemon = {"orted"},
    .scope = &OMPI,
    .temporary_folder = "orte_tmpdir_base",
    .agent = "plm_rsh_agent",
    .interfaces = "oob_tcp_if",
    .network = subnet_of, /* the ranks read it too, on nodes whose interfaces have other names */
    .fixed = {{"plm", "rsh"},
              {"plm_rsh_no_tree_spawn", "1"},
              {"plm_rsh_num_concurrent", "1024"},
              {"routed", "direct"},
              {"orte_leave_session_attached", "1"},
              {"odls_base_num_threads", "0"},
              {"odls_base_sigkill_timeout", "0"},
              {"ras", "^slurm"},
              {"oob_tcp_disable_ipv6_family", "1"},
              /* The list of nodes then follows over Open MPI's own connection. */
              {"plm_base_node_regex_threshold", "0"}},
    .passed = {{"ess_base_jobid", NUMBER},
               {"ess_base_vpid", NUMBER},
               {"ess_base_num_procs", NUMBER},
               {"orte_hnp_uri", NUMBER "[.]0" ADDRESSES}},
};

static const runtime PRRTE = {
    .daemon = {"prted", "--allow-run-as-root", "--leave-session-attached"},
    .scope = &PRTE,
    .temporary_folder = "prte_tmpdir_base",
    .agent = "plm_ssh_agent",
    .interfaces = "prte_if",
    .network = interface_of, /* it finds no subnet on an interface that also has IPv6 */
    .fixed = {{"plm", "ssh"},
              {"plm_ssh_no_tree_spawn", "1"},
              {"plm_ssh_num_concurrent", "1024"},
              {"rml_base_radix", "1024"},
              {"prte_leave_session_attached", "1"},
              {"odls_base_num_threads", "0"},
              /* prted goes by this one. With threads it can miss the exit of a short-lived rank. */
              {"odls_base_max_threads", "0"},
              {"ras", "^slurm"},
              {"oob_tcp_disable_ipv6_family", "1"}},
    .passed = {{"ess_base_nspace", NAMESPACE},
               {"ess_base_vpid", NUMBER},
               {"ess_base_num_procs", NUMBER},
               {"prte_hnp_uri", NAMESPACE "[.]0" ADDRESSES}},
};

/* Versions 4 and 5 have one soname, so the library that is loaded decides, and not the build. */
static const runtime *loaded_runtime(void)
{
    return strverscmp(mu_mpi_library().text, "Open MPI v5") < 0 ? &ORTE : &PRRTE;
}

/* mpirun quotes the agent's arguments for the user's shell, and complains if that is nologin. */
void mu_openmpi_prepare_environment(void)
{
    setenv("SHELL", "/bin/sh", 1);
}

static void add(json_t *words, const char *word)
{
    json_array_append_new(words, json_string_nocheck(word));
}

static void set(json_t *words, const setting_scope *scope, const char *name, const char *value)
{
    add(words, scope->flag);
    add(words, name);
    add(words, value);
}

static bool operator_sets(const setting_scope *scope, const char *name)
{
    return getenv(mu_text_of("%s%s", scope->variable_prefix, name).text);
}

static void suggest(json_t *words, const setting_scope *scope, const char *name, const char *value)
{
    if (!operator_sets(scope, name))
        set(words, scope, name, value);
}

/* Left alone, Open MPI also tries addresses such as a container bridge's, and hangs on them. */
static void suggest_network(json_t *words, const setting_scope *scope, const char *interfaces,
                            mu_text network)
{
    if (!operator_sets(scope, mu_text_of("%s_exclude", interfaces).text))
        suggest(words, scope, mu_text_of("%s_include", interfaces).text, network.text);
}

/* What a killed job leaves behind goes with the launch spec's folder. */
static void add_common_settings(json_t *words, const runtime *rte, const mu_cluster_config *cluster)
{
    set(words, rte->scope, rte->temporary_folder, mu_launch_spec_folder(cluster->socket.text).text);
    set(words, rte->scope, rte->agent,
        mu_text_of("/proc/%d/exe " MU_AGENT_FLAG, (int)getpid()).text);
    for (int i = 0; rte->fixed[i].name; i++)
        set(words, rte->scope, rte->fixed[i].name, rte->fixed[i].value);
}

static void add_network_settings(json_t *words, const runtime *rte,
                                 const mu_cluster_config *cluster, const mu_mpi_host *hosts,
                                 int count)
{
    bool one_subnet = true;
    for (const mu_mpi_host *host = hosts + 1; host < hosts + count; host++)
        one_subnet &=
            !((host->address.s_addr ^ cluster->address.sin_addr.s_addr) & cluster->netmask.s_addr);
    suggest(words, &OMPI, "btl_tcp_disable_family", "6");
    if (count == 1) {
        suggest(words, &OMPI, "pml", "ob1");
        suggest(words, &OMPI, "btl", "self,vader");
    } else if (one_subnet) {
        suggest_network(words, rte->scope, rte->interfaces, rte->network(cluster));
        suggest_network(words, &OMPI, "btl_tcp_if", subnet_of(cluster));
    }
}

static void add_hosts(json_t *words, const mu_mpi_host *hosts, int count)
{
    json_t *list = json_sprintf("localhost:%d", hosts[0].ranks);
    int ranks = hosts[0].ranks;
    for (const mu_mpi_host *host = hosts + 1; host < hosts + count; host++) {
        json_t *longer = json_sprintf("%s,%s:%d", json_string_value(list), inet_ntoa(host->address),
                                      host->ranks);
        json_decref(list);
        list = longer;
        ranks += host->ranks;
    }
    add(words, "--host");
    json_array_append_new(words, list);
    add(words, "-np");
    add(words, mu_text_of("%d", ranks).text);
}

json_t *mu_openmpi_mpirun(const mu_cluster_config *cluster, const mu_mpi_host *hosts, int count,
                          json_t *rank)
{
    const runtime *rte = loaded_runtime();
    json_t *words = json_pack("[ss ss ss ss]", "mpirun", "--allow-run-as-root", "--bind-to", "none",
                              "--stdin", "none", "--wdir", "/");
    add_common_settings(words, rte, cluster);
    add_network_settings(words, rte, cluster, hosts, count);
    set(words, rte->scope, "state_base_verbose", "1");
    add_hosts(words, hosts, count);
    json_array_extend(words, rank);
    json_decref(rank);
    return words;
}

static bool matches(const char *value, const char *pattern)
{
    regex_t whole;
    if (regcomp(&whole, mu_text_of("^%s$", pattern).text, REG_EXTENDED | REG_NOSUB) != 0)
        return false;
    bool matched = regexec(&whole, value, 0, NULL, 0) == 0;
    regfree(&whole);
    return matched;
}

json_t *mu_openmpi_orted(const mu_cluster_config *cluster, const json_t *values, mu_error *error)
{
    const runtime *rte = loaded_runtime();
    json_t *words = json_array();
    for (int i = 0; rte->daemon[i]; i++)
        add(words, rte->daemon[i]);
    add_common_settings(words, rte, cluster);
    set(words, rte->scope, "ess", "env");
    for (int i = 0; i < MU_COUNT(rte->passed); i++) {
        const char *name = rte->passed[i].name, *value = mu_json_get_text(values, name);
        if (!matches(value, rte->passed[i].pattern)) {
            mu_error_set(error, MU_FAILED, "the launch has no %s that suits %s", name,
                         mu_mpi_library().text);
            json_decref(words);
            return NULL;
        }
        set(words, rte->scope, name, value);
    }
    return words;
}

/* mpirun quotes the values for a shell. */
static json_t *unquoted(const char *word)
{
    size_t length = strlen(word);
    bool quoted = length >= 2 && word[0] == '"' && word[length - 1] == '"';
    return quoted ? json_stringn(word + 1, length - 2) : json_string(word);
}

/* The line is short, so it is written at once and never mixes with those of other agents. */
int mu_openmpi_agent_main(int argc, char **argv)
{
    const runtime *rte = loaded_runtime();
    json_t *values = json_pack("{ss}", "host", argc > 0 ? argv[0] : "");
    for (int at = 1; at + 1 < argc; at++) {
        for (int i = 0; i < MU_COUNT(rte->passed); i++) {
            if (strcmp(argv[at], rte->passed[i].name) == 0)
                json_object_set_new(values, rte->passed[i].name, unquoted(argv[at + 1]));
        }
    }
    char *text = json_object_size(values) > MU_COUNT(rte->passed) ? json_dumps(values, 0) : NULL;
    bool ok = text && printf(AGENT_MARK "%s\n", text) > 0 && fflush(stdout) == 0;
    if (!ok)
        mu_log(MU_LOG_ERROR,
               "the request of mpirun is not one of %s; put that version's first on the PATH",
               mu_mpi_library().text);
    free(text);
    json_decref(values);
    return !ok;
}

json_t *mu_openmpi_read_agent(const char *line)
{
    const char *mark = strstr(line, AGENT_MARK);
    return mark ? json_loads(mark + strlen(AGENT_MARK), 0, NULL) : NULL;
}

/* A pattern that is compiled at its first use and kept, since the trace has lines for each rank. */
typedef struct {
    const char *text;
    regex_t compiled;
    bool ready;
} trace_pattern;

/* Where the first match begins, or NULL. */
static const char *find(trace_pattern *pattern, const char *line)
{
    regmatch_t match;
    pattern->ready =
        pattern->ready || regcomp(&pattern->compiled, pattern->text, REG_EXTENDED) == 0;
    bool found = pattern->ready && regexec(&pattern->compiled, line, 1, &match, 0) == 0;
    return found ? line + match.rm_so : NULL;
}

/*
 * Version 4 writes "[host:9] [[7,0],0] ACTIVATE PROC [[7,1],RANK] STATE ...",
 * and version 5 "[host:9] [NAME@0,0] [TIME] ACTIVATE PROC [NAME@1,RANK] STATE ...".
 */
const char *mu_openmpi_find_trace(const char *line, int *dead_rank)
{
    static trace_pattern any_event = {
        .text = "\\[[^][ ]+:" NUMBER "] \\[[^ ]+] (\\[[0-9.]+] )?ACTIVAT(E|ING) (JOB|PROC) "};
    static trace_pattern rank_death = {
        .text = "] ACTIVATE PROC [^ ]*(,1]|@1),[0-9]{1,9}] STATE "
                "(ABORTED BY SIGNAL|EXITED WITH NON-ZERO|TERMINATED WITHOUT SYNC|FAILED TO)"};
    const char *trace = strstr(line, "] ACTIVAT") ? find(&any_event, line) : NULL;
    const char *death = trace ? find(&rank_death, trace) : NULL;
    *dead_rank = death ? (int)strtol(strchr(strpbrk(death, "@,") + 1, ',') + 1, NULL, 10) : -1;
    return trace;
}
