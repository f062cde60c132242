/*
 * How Open MPI 4 and 5 start ranks on several nodes without ssh.
 *
 * The leader runs mpirun, which calls muond as its agent for each other node, with the command line
 * for Open MPI's daemon on that node, which is orted or prted. The agent prints the few values that
 * matter, and the leader's daemon, which reads that output, sends them on. The node's daemon checks
 * them, and writes its own command line. The values do not grow with the number of nodes.
 *
 * Open MPI is kept to IPv4, by which the nodes know each other.
 */
#pragma once

#include "daemon/node/cluster_config.h"

/* The first argument that makes muond the agent. */
#define MU_AGENT_FLAG "--launch-agent"

typedef struct {
    struct in_addr address;
    int ranks;
} mu_mpi_host;

/* Once, before any command is run. */
void mu_openmpi_prepare_environment(void);

/* Commands are new lists of strings. The first host is this one. Takes over `rank`'s command. */
json_t *mu_openmpi_mpirun(const mu_cluster_config *cluster, const mu_mpi_host *hosts, int count,
                          json_t *rank);
json_t *mu_openmpi_orted(const mu_cluster_config *cluster, const json_t *values, mu_error *error);

/* `argv` starts at the host. */
int mu_openmpi_agent_main(int argc, char **argv);

/* The values, with the "host", in a line that the agent printed. NULL for any other line. */
json_t *mu_openmpi_read_agent(const char *line);

/*
 * mpirun traces its processes' states on its standard error, because its own report comes only when
 * it ends, and often names no rank that dies early. Returns where that trace begins in `line`, or
 * NULL. Text before it is a line that a rank has not finished. Sets `dead_rank` to the rank whose
 * death the trace tells of, or else to -1.
 */
const char *mu_openmpi_find_trace(const char *line, int *dead_rank);
