/*
 * For LD_PRELOAD: the process hears a second late of the end of MPI's first fence, as if its node
 * were busy. A launcher whose later fences do not hold the other ranks back then crashes it.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef void released(int status, void *context);
typedef int fence(const void *members, size_t member_count, const void *options,
                  size_t option_count, released *callback, void *context);

fence PMIx_Fence_nb;

static released *first_callback;
static int first_status;

static void *release_later(void *context)
{
    fputs("the first fence ends late\n", stderr);
    sleep(1);
    first_callback(first_status, context);
    return NULL;
}

/* This runs on PMIx's thread, which must go on serving. */
static void hold_back(int status, void *context)
{
    pthread_t thread;
    first_status = status;
    if (pthread_create(&thread, NULL, release_later, context) != 0)
        abort();
    pthread_detach(thread);
}

int PMIx_Fence_nb(const void *members, size_t member_count, const void *options,
                  size_t option_count, released *callback, void *context)
{
    if (!first_callback) {
        first_callback = callback;
        callback = hold_back;
    }
    fence *real;
    *(void **)&real = dlsym(dlopen("libpmix.so.2", RTLD_LAZY), "PMIx_Fence_nb");
    return real(members, member_count, options, option_count, callback, context);
}
