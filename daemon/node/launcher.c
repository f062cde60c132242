#include "daemon/node/launcher.h"

#include "base/json.h"
#include "daemon/job/launch_spec.h"
#include "daemon/node/child.h"
#include "daemon/node/launch_command.h"
#include "daemon/node/openmpi.h"
#include "daemon/process/log.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/*
 * A program may print without ever ending a line, as a progress bar does. Longer lines than these
 * are passed on in pieces. The first is what a line of the log holds.
 */
enum { MAX_OUTPUT_LINE = PATH_MAX, MAX_ERRORS_LINE = 8 * PATH_MAX };

/* Sends what mpirun's agent has printed to the member that it is meant for. */
static void send_launch(mu_launcher *launcher, json_t *values)
{
    mu_peers *peers = launcher->peers;
    const mu_launch *launch = &peers->supervisor->launch;
    MU_FOR_EACH_NODE (node, &launch->members) {
        if (strcmp(inet_ntoa(mu_transport_address(peers->transport, node)),
                   mu_json_get_text(values, "host")) == 0)
            mu_peers_send_to(peers, node,
                             json_pack("{ss sI sO}", "kind", "launch", "launch",
                                       (json_int_t)launch->id, "values", values));
    }
}

static void close_stream(mu_line_stream **stream)
{
    mu_line_stream_close(*stream);
    *stream = NULL;
}

static void on_output(mu_line_stream *stream, char *line)
{
    mu_launcher *launcher = stream->owner;
    json_t *values = line ? mu_openmpi_read_agent(line) : NULL;
    if (values)
        send_launch(launcher, values);
    else if (line)
        mu_log(MU_LOG_INFO, "%s", line);
    else
        close_stream(&launcher->output);
    json_decref(values);
}

static void report_death(mu_supervisor *supervisor, int rank)
{
    mu_node_set node = mu_launch_nodes_at_fault(supervisor, rank, 1);
    mu_supervisor_on_rank_death(supervisor, rank, mu_node_set_first(&node));
}

/* The ranks' log comes this way too, and is passed on as it is. */
static void on_errors(mu_line_stream *stream, char *line)
{
    mu_launcher *launcher = stream->owner;
    if (!line) {
        close_stream(&launcher->errors);
        return;
    }
    int dead_rank;
    const char *trace = mu_openmpi_find_trace(line, &dead_rank);
    if (trace != line)
        fprintf(stderr, "%.*s\n", (int)(trace ? (size_t)(trace - line) : strlen(line)), line);
    if (dead_rank >= 0)
        report_death(launcher->peers->supervisor, dead_rank);
}

static bool clear_folder(const mu_cluster_config *cluster, mu_error *error)
{
    mu_path folder = mu_launch_spec_folder(cluster->socket.text);
    return mu_fs_remove_tree(&mu_posix_fs, folder.text, error) &&
           (mkdir(folder.text, 0700) == 0 ||
            mu_fail_errno(error, MU_IO, "cannot create %s", folder.text));
}

/* Returns the end to write to, or -1. */
static int open_pipe(mu_launcher *launcher, mu_line_stream **stream, mu_line_handler *on_line,
                     size_t limit, mu_error *error)
{
    int ends[2];
    *stream = mu_line_stream_new(launcher->loop, UV_NAMED_PIPE, on_line, launcher);
    if (!*stream || pipe2(ends, O_CLOEXEC) != 0) {
        mu_error_set_errno(error, MU_FAILED, "cannot create a pipe");
        return -1;
    }
    (*stream)->limit = limit;
    (*stream)->takes_partial_lines = true;
    uv_pipe_open(&(*stream)->pipe, ends[0]);
    mu_line_stream_read(*stream);
    return ends[1];
}

/* Takes over the command. The errors of mpirun are read, since they tell of a rank's death. */
static bool start(mu_launcher *launcher, json_t *command, mu_error *error)
{
    bool traced = mu_launch_uses_mpirun(launcher->peers->supervisor);
    int output = open_pipe(launcher, &launcher->output, on_output, MAX_OUTPUT_LINE, error);
    int errors = traced ? open_pipe(launcher, &launcher->errors, on_errors, MAX_ERRORS_LINE, error)
                        : STDERR_FILENO;
    pid_t pid = output >= 0 && errors >= 0 ? mu_child_start(command, output, errors, error) : -1;
    if (output >= 0)
        close(output);
    if (traced && errors >= 0)
        close(errors);
    launcher->program = mu_text_of("%s", json_string_value(json_array_get(command, 0)));
    json_decref(command);
    if (pid < 0) {
        close_stream(&launcher->output);
        close_stream(&launcher->errors);
        return false;
    }
    launcher->pid = pid;
    return true;
}

static mu_path list_names(const mu_peers *peers, const mu_node_set *nodes)
{
    mu_path list = {""};
    MU_FOR_EACH_NODE (node, nodes)
        list =
            mu_path_of("%s%s%s", list.text, list.text[0] ? ", " : "", mu_peers_name(peers, node));
    return list;
}

static bool write_launch_spec(const mu_node_config *config, mu_claimant claimant,
                              mu_start_mode mode, mu_error *error)
{
    const mu_cluster_config *cluster = &config->cluster;
    json_t *spec = json_pack("{sO ss sI sI si sb}", "config", config->job.config.given, "party",
                             cluster->id.text, "launch", (json_int_t)claimant.launch, "replaces",
                             (json_int_t)claimant.replaces, "nodes", claimant.nodes,
                             "read_pause_file", mode == MU_START_AS_RECORDED);
    return mu_launch_spec_write(cluster->socket.text, MU_LAUNCH_SPEC, spec, error);
}

bool mu_launcher_lead(mu_launcher *launcher, mu_claimant claimant, mu_start_mode mode,
                      mu_error *error)
{
    const mu_peers *peers = launcher->peers;
    const mu_cluster_config *cluster = &peers->config->cluster;
    if (!clear_folder(cluster, error) || !write_launch_spec(peers->config, claimant, mode, error) ||
        !start(launcher, mu_launch_command(peers, mode == MU_START_PAUSED), error))
        return false;
    mu_log(MU_LOG_INFO, "launching on %s",
           list_names(peers, &peers->supervisor->launch.members).text);
    mu_relay_open(&launcher->relay, launcher->loop,
                  mu_launch_spec_path(cluster->socket.text, MU_LAUNCH_SPEC_SOCKET).text,
                  launcher->handlers, launcher->context);
    return true;
}

bool mu_launcher_follow(mu_launcher *launcher, const json_t *values, mu_error *error)
{
    const mu_cluster_config *cluster = &launcher->peers->config->cluster;
    if (launcher->pid)
        return mu_fail(error, MU_BUSY, "it still runs another job");
    json_t *command = NULL;
    return clear_folder(cluster, error) && (command = mu_openmpi_orted(cluster, values, error)) &&
           start(launcher, command, error);
}

/* The ranks die with their parent. */
void mu_launcher_kill(mu_launcher *launcher)
{
    kill(launcher->pid, SIGKILL);
}

bool mu_launcher_reap(mu_launcher *launcher, int *wait_status)
{
    if (!launcher->pid || waitpid(launcher->pid, wait_status, WNOHANG) <= 0)
        return false;
    launcher->pid = 0;
    if (launcher->output)
        mu_line_stream_drain(launcher->output);
    if (launcher->errors)
        mu_line_stream_drain(launcher->errors);
    close_stream(&launcher->errors);
    close_stream(&launcher->output);
    return true;
}
