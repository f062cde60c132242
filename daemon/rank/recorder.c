#include "daemon/rank/recorder.h"

#include "base/common.h"
#include "base/json.h"
#include "base/thread.h"
#include "daemon/rank/prometheus.h"
#include "proto/address.h"

/* Takes over `text`. */
static void replace(const mu_recorder *recorder, const char *name, char *text)
{
    if (text)
        mu_store_post(recorder->store, name, text);
    free(text);
}

static void record(mu_recorder *recorder, bool in_order)
{
    mu_error cause, unused;
    if (!mu_store_check_owner(recorder->store, &cause)) {
        recorder->replaced = cause.code == MU_BUSY;
        return;
    }
    json_t *status = mu_status_cache_read(recorder->cache),
           *crashes = mu_crashes_record(&recorder->crashes, mu_now(), in_order);
    replace(recorder, MU_CRASHES_FILE, mu_json_dump(crashes, JSON_INDENT(1), &unused));
    replace(recorder, MU_STATUS_FILE, mu_json_dump(status, JSON_INDENT(1), &unused));
    replace(recorder, MU_PROMETHEUS_FILE, mu_prometheus_format(status));
    json_decref(crashes);
    json_decref(status);
}

static void *keep_recording(void *context)
{
    mu_recorder *recorder = context;
    for (bool last = false; !last;) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_sec += MU_RECORD_EVERY_SECONDS;
        pthread_mutex_lock(&recorder->mutex);
        while (!recorder->urgent && !recorder->closing &&
               pthread_cond_clockwait(&recorder->changed, &recorder->mutex, CLOCK_MONOTONIC,
                                      &until) == 0)
            continue;
        recorder->urgent = false;
        last = recorder->closing;
        pthread_mutex_unlock(&recorder->mutex);
        record(recorder, last && recorder->in_order);
    }
    return NULL;
}

void mu_recorder_init(mu_recorder *recorder, mu_status_cache *cache)
{
    *recorder = (mu_recorder){
        .cache = cache, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

void mu_recorder_start(mu_recorder *recorder, const mu_store *store, const mu_crashes *crashes)
{
    recorder->store = store;
    recorder->crashes = *crashes;
    recorder->replaced = recorder->closing = false;
    recorder->urgent = true;
    if (mu_thread_start(&recorder->thread, keep_recording, recorder) != 0)
        recorder->store = NULL;
}

void mu_recorder_wake(mu_recorder *recorder)
{
    pthread_mutex_lock(&recorder->mutex);
    recorder->urgent = true;
    pthread_cond_signal(&recorder->changed);
    pthread_mutex_unlock(&recorder->mutex);
}

void mu_recorder_stop(mu_recorder *recorder, bool in_order)
{
    if (!recorder->store)
        return;
    pthread_mutex_lock(&recorder->mutex);
    recorder->closing = true;
    recorder->in_order = in_order;
    pthread_cond_signal(&recorder->changed);
    pthread_mutex_unlock(&recorder->mutex);
    pthread_join(recorder->thread, NULL);
    recorder->store = NULL;
}
