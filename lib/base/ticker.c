#include "base/ticker.h"

#include "base/common.h"
#include "base/thread.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct mu_ticker {
    int seconds;
    void (*tick)(void *context);
    void *context;
    int stop; /* an eventfd */
    pthread_t thread;
};

static void *keep_ticking(void *context)
{
    const mu_ticker *ticker = context;
    struct pollfd stop = {.fd = ticker->stop, .events = POLLIN};
    do
        ticker->tick(ticker->context);
    while (poll(&stop, 1, 1000 * ticker->seconds) <= 0);
    return NULL;
}

mu_ticker *mu_ticker_start(int seconds, void (*tick)(void *context), void *context, mu_error *error)
{
    mu_ticker *ticker = mu_allocate(1, sizeof *ticker, error);
    if (!ticker)
        return NULL;
    *ticker = (mu_ticker){
        .seconds = seconds, .tick = tick, .context = context, .stop = eventfd(0, EFD_CLOEXEC)};
    int cause = ticker->stop < 0 ? errno : mu_thread_start(&ticker->thread, keep_ticking, ticker);
    if (cause == 0)
        return ticker;
    mu_error_set(error, MU_FAILED, "cannot start a thread: %s", strerror(cause));
    if (ticker->stop >= 0)
        close(ticker->stop);
    free(ticker);
    return NULL;
}

void mu_ticker_stop(mu_ticker *ticker)
{
    if (!ticker)
        return;
    eventfd_write(ticker->stop, 1);
    pthread_join(ticker->thread, NULL);
    close(ticker->stop);
    free(ticker);
}
