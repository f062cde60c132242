#include "daemon/commands/sample.h"

#include "device/open.h"
#include "lm/huggingface/sample.h"

#include "base/host.h"
#include "daemon/process/signals.h"

#include <ctype.h>
#include <unistd.h>

typedef struct {
    const char *prompt; /* until it is printed */
    bool terminal;
} printer;

/* A barely trained model writes any byte, so control characters are kept from a terminal. */
static bool print_byte(void *context, char byte)
{
    printer *p = context;
    fputs(p->prompt, stdout);
    p->prompt = "";
    bool control = iscntrl((unsigned char)byte) && byte != '\n' && byte != '\t';
    return putchar(p->terminal && control ? '?' : byte) != EOF && fflush(stdout) == 0 &&
           !mu_signal_received();
}

bool mu_print_sample(mu_job *job, mu_error *error)
{
    const mu_settings *settings = &job->config.settings;
    if (job->comm->world_size > 1)
        return mu_fail(error, MU_CONFIG, "--sample runs alone, without mpirun or srun");
    printer p = {job->options->sample, isatty(STDOUT_FILENO)};
    mu_sample_request request = {.prompt = p.prompt,
                                 .count = 400,
                                 .temperature = 0.8,
                                 .seed = (uint64_t)settings->seed,
                                 .emit = print_byte,
                                 .context = &p};
    int threads = settings->train.threads ? (int)settings->train.threads : mu_host_cpus();
    mu_path newest;
    mu_trained trained = {0};
    bool ok = mu_catalog_newest(job->run_dir.text, &newest, error) &&
              mu_trained_open(&trained, newest.text, error);
    if (ok && job->config.model_folder.text[0])
        mu_trained_move_base(&trained, job->config.model_folder.text);
    ok = ok && (job->device = mu_device_open("cpu", 0, threads, error)) &&
         mu_sample(&trained, job->device, &request, error);
    mu_trained_close(&trained);
    if (ok)
        print_byte(&p, '\n');
    return ok && (!ferror(stdout) || mu_fail_errno(error, MU_IO, "cannot write the text"));
}
