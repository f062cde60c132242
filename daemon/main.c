/*
 * muond's entry point. The flags decide what this process is: a command that runs once and exits
 * (commands/), a node daemon (node/), or a rank of a training job (rank/). A rank starts MPI only
 * if a launcher started it, and otherwise trains alone.
 */
#include "comm/mpi.h"
#include "daemon/commands/dispatch.h"
#include "daemon/node/node.h"
#include "daemon/node/openmpi.h"
#include "daemon/process/prepare.h"

#include <fenv.h>
#include <signal.h>
#include <string.h>

int main(int argc, char **argv)
{
    fesetenv(FE_DFL_ENV); /* linking with -Ofast would leave subnormal numbers flushed to zero */
    mu_process_prepare();
    if (argc > 1 && strcmp(argv[1], MU_AGENT_FLAG) == 0)
        return mu_openmpi_agent_main(argc - 2, argv + 2);
    mu_options options;
    mu_error error;
    int status = 0;
    bool usable = mu_options_parse(&options, argc, argv, &error);
    if (usable && mu_options_ask_for_text(&options)) {
        signal(SIGPIPE, SIG_DFL); /* a reader such as head may leave early */
        status = mu_dispatch_text(&options);
    } else if (usable && options.node && !mu_mpi_launched()) {
        status = mu_node_main(&options);
    } else {
        status =
            mu_dispatch_rank(&options, usable, (mu_job_entry){mu_mpi_open, mu_mpi_close}, &error);
    }
    mu_options_free(&options);
    return status;
}
