/*
 * The compute stream, its failures, and every wait of the host. A wait polls and has a timeout. The
 * host is kept from getting so far ahead of the GPU that a launch could block.
 */
#include "device/cuda/backend.h"

#include "base/yield.h"

#include <math.h>
#include <stdarg.h>

/* Operations between two pacers. CUDA's queue holds about a thousand launches. */
enum { PACE = 96 };

bool mu_cuda_fail(mu_cuda *gpu, mu_code code, const char *format, ...)
{
    if (!mu_cuda_sound(gpu))
        return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(gpu->failure.text, sizeof gpu->failure.text, format, arguments);
    va_end(arguments);
    gpu->failure.code = code;
    mu_error_prefix(&gpu->failure, "%s", gpu->device.name.text);
    mu_nccl_abort(gpu);
    return false;
}

bool mu_cuda_check(mu_cuda *gpu, cudaError_t result, const char *call)
{
    return result == cudaSuccess ||
           mu_cuda_fail(gpu, MU_FAILED, "%s (seen by %s)", cudaGetErrorString(result), call);
}

bool mu_cuda_report(const mu_cuda *gpu, mu_error *error)
{
    if (!mu_cuda_sound(gpu))
        *error = gpu->failure;
    return mu_cuda_sound(gpu);
}

bool mu_cuda_poll(mu_cuda *gpu, bool (*done)(mu_cuda *gpu, void *subject), void *subject,
                  const char *what)
{
    const double eager = 0.002, longest_gap = 1;
    double waited = 0, last = mu_now();
    while (mu_cuda_sound(gpu) && !done(gpu, subject)) {
        mu_nccl_watch(gpu);
        if (waited > gpu->device.timeout)
            return mu_cuda_fail(gpu, MU_INTERRUPTED, "gave up on %s after %s", what,
                                mu_text_duration(waited).text);
        if (waited >= eager || !mu_try_yield())
            nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
        /* A longer gap means that the job was suspended, which is no hang. */
        double now = mu_now();
        waited += fmin(now - last, longest_gap);
        last = now;
    }
    return mu_cuda_sound(gpu);
}

static bool has_happened(mu_cuda *gpu, void *event)
{
    cudaError_t result = cudaEventQuery(event);
    return result != cudaErrorNotReady && mu_cuda_check(gpu, result, "cudaEventQuery");
}

bool mu_cuda_await(mu_cuda *gpu, cudaEvent_t event)
{
    return mu_cuda_poll(gpu, has_happened, event,
                        gpu->nccl ? "queued work, or another rank," : "queued work");
}

bool mu_cuda_drain(mu_cuda *gpu, cudaStream_t stream)
{
    return MU_CUDA(gpu, cudaEventRecord, gpu->finished, stream) &&
           mu_cuda_await(gpu, gpu->finished);
}

/*
 * A launch into a full queue blocks, for ever if the GPU hangs. So a host that is far ahead waits,
 * but only until the GPU has MU_CUDA_PACERS * PACE operations left.
 */
bool mu_cuda_admit(mu_cuda *gpu)
{
    if (++gpu->queued % PACE != 0)
        return mu_cuda_sound(gpu);
    cudaEvent_t pacer = gpu->pacers[gpu->queued / PACE % MU_CUDA_PACERS];
    return mu_cuda_await(gpu, pacer) && MU_CUDA(gpu, cudaEventRecord, pacer, gpu->stream);
}

static bool finish(mu_device *device, mu_error *error)
{
    mu_cuda *gpu = (mu_cuda *)device;
    mu_cuda_drain(gpu, gpu->stream);
    mu_cuda_drain(gpu, gpu->copy_stream);
    mu_nccl_drain(gpu);
    return mu_cuda_report(gpu, error);
}

static bool poll(mu_device *device, mu_error *error)
{
    mu_cuda *gpu = (mu_cuda *)device;
    if (mu_cuda_sound(gpu)) {
        cudaError_t state = cudaStreamQuery(gpu->stream);
        if (state == cudaErrorNotReady || mu_cuda_check(gpu, state, "cudaStreamQuery"))
            mu_nccl_watch(gpu);
    }
    return mu_cuda_report(gpu, error);
}

/* One stream keeps the GPU busy, so there is one worker. */
static void for_each(mu_device *device, int64_t count, int workers, mu_device_job *job,
                     void *context)
{
    for (int64_t index = 0; index < count; index++)
        job(device, context, index, 0);
}

bool mu_cuda_create_events(mu_cuda *gpu, cudaEvent_t *events, int count)
{
    for (int i = 0; i < count; i++) {
        if (!MU_CUDA(gpu, cudaEventCreateWithFlags, &events[i], cudaEventDisableTiming))
            return false;
    }
    return true;
}

void mu_cuda_destroy_events(cudaEvent_t *events, int count)
{
    for (int i = 0; i < count; i++)
        cudaEventDestroy(events[i]);
}

bool mu_cuda_open_queue(mu_cuda *gpu)
{
    gpu->ops.finish = finish;
    gpu->ops.poll = poll;
    gpu->ops.for_each = for_each;
    return MU_CUDA(gpu, cudaStreamCreateWithFlags, &gpu->stream, cudaStreamNonBlocking) &&
           mu_cuda_create_events(gpu, &gpu->finished, 1) &&
           mu_cuda_create_events(gpu, gpu->pacers, MU_CUDA_PACERS);
}

void mu_cuda_close_queue(mu_cuda *gpu)
{
    mu_cuda_destroy_events(gpu->pacers, MU_CUDA_PACERS);
    mu_cuda_destroy_events(&gpu->finished, 1);
    cudaStreamDestroy(gpu->stream);
}
