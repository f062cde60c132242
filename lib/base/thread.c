#include "base/thread.h"

#include <stdbool.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static cpu_set_t helper_cpus; /* empty if they inherit */

void mu_thread_place_helpers(const cpu_set_t *cpus)
{
    pthread_mutex_lock(&mutex);
    helper_cpus = cpus ? *cpus : (cpu_set_t){0};
    pthread_mutex_unlock(&mutex);
}

static bool start_on(const cpu_set_t *cpus, pthread_t *thread, void *(*function)(void *context),
                     void *context)
{
    pthread_attr_t attributes;
    if (CPU_COUNT(cpus) == 0 || pthread_attr_init(&attributes) != 0)
        return false;
    bool started = pthread_attr_setaffinity_np(&attributes, sizeof *cpus, cpus) == 0 &&
                   pthread_create(thread, &attributes, function, context) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

/* Those CPUs may have been taken from the process since, which is no reason to fail. */
int mu_thread_start(pthread_t *thread, void *(*function)(void *context), void *context)
{
    pthread_mutex_lock(&mutex);
    cpu_set_t cpus = helper_cpus;
    pthread_mutex_unlock(&mutex);
    return start_on(&cpus, thread, function, context)
               ? 0
               : pthread_create(thread, NULL, function, context);
}
