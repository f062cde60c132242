/*
 * The link between GPUs. NCCL only sends and receives bytes, on a stream of its own that events
 * tie to the compute stream. Both channels use one communicator and that one stream, in the same
 * order on every rank, so two exchanges cannot wait for each other.
 *
 * The communicator is non-blocking: a call may return before it has taken effect, and nothing else
 * may be done with the communicator or its stream until it has.
 */
#include "device/cuda/backend.h"

#include <nccl.h>

struct mu_nccl {
    ncclComm_t communicator; /* NULL once aborted */
    cudaStream_t stream;
    cudaEvent_t computed, arrived[MU_CHANNELS];
    mu_link_alarm alarm;
    bool alarmed; /* the failure is another rank's, which has told everyone */
};

_Static_assert(sizeof(mu_link_ticket) == sizeof(ncclUniqueId), "a ticket is NCCL's unique id");

static bool accepted(ncclResult_t result)
{
    return result == ncclSuccess || result == ncclInProgress;
}

static bool check(mu_cuda *gpu, ncclResult_t result, const char *call)
{
    /* A fault of our own GPU surfaces here too, and is no reason to try again. */
    if (result == ncclUnhandledCudaError) {
        cudaError_t state = cudaStreamQuery(gpu->stream);
        mu_cuda_check(gpu, state == cudaErrorNotReady ? cudaSuccess : state, call);
    }
    return accepted(result) ||
           mu_cuda_fail(gpu, MU_INTERRUPTED, "NCCL failed in %s: %s (%s)", call,
                        ncclGetErrorString(result), ncclGetLastError(gpu->nccl->communicator));
}

/* Whether the last call has taken effect. Fails the device on an error, however old. */
static bool has_settled(mu_cuda *gpu, void *call)
{
    ncclResult_t state = ncclInProgress;
    return check(gpu, ncclCommGetAsyncError(gpu->nccl->communicator, &state), call) &&
           check(gpu, state, call) && state == ncclSuccess;
}

static bool settle(mu_cuda *gpu, ncclResult_t result, const char *call)
{
    return check(gpu, result, call) && mu_cuda_poll(gpu, has_settled, (void *)call, call);
}

void mu_nccl_watch(mu_cuda *gpu)
{
    mu_nccl *nccl = gpu->nccl;
    if (!nccl || !nccl->communicator)
        return;
    nccl->alarmed = nccl->alarm.heard(nccl->alarm.context, &gpu->failure);
    if (nccl->alarmed)
        mu_nccl_abort(gpu);
    else
        has_settled(gpu, "a transfer");
}

void mu_nccl_abort(mu_cuda *gpu)
{
    mu_nccl *nccl = gpu->nccl;
    if (!nccl)
        return;
    if (!nccl->alarmed)
        nccl->alarm.raise(nccl->alarm.context, &gpu->failure);
    if (nccl->communicator)
        ncclCommAbort(nccl->communicator);
    nccl->communicator = NULL;
}

void mu_nccl_drain(mu_cuda *gpu)
{
    /* A transfer that fails may still end, so its end proves nothing. */
    if (gpu->nccl && mu_cuda_drain(gpu, gpu->nccl->stream))
        has_settled(gpu, "a transfer");
}

static bool invite(mu_link_ticket *ticket, mu_error *error)
{
    ncclUniqueId id;
    ncclResult_t result = ncclGetUniqueId(&id);
    if (result != ncclSuccess)
        return mu_fail(error, MU_FAILED, "NCCL does not start: %s (%s)", ncclGetErrorString(result),
                       ncclGetLastError(NULL));
    memcpy(ticket, &id, sizeof id);
    return true;
}

static bool join(mu_device *device, const mu_link_ticket *ticket, int rank, int ranks,
                 mu_link_alarm alarm, mu_error *error)
{
    mu_cuda *gpu = (mu_cuda *)device;
    mu_nccl *nccl = gpu->nccl = mu_allocate(1, sizeof *nccl, error);
    if (!nccl) {
        alarm.raise(alarm.context, error);
        return false;
    }
    nccl->alarm = alarm;
    ncclUniqueId id;
    memcpy(&id, ticket, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    /* At the compute stream's priority, a transfer would queue behind each large product. */
    int lowest, highest;
    if (MU_CUDA(gpu, cudaDeviceGetStreamPriorityRange, &lowest, &highest) &&
        MU_CUDA(gpu, cudaStreamCreateWithPriority, &nccl->stream, cudaStreamNonBlocking, highest) &&
        mu_cuda_create_events(gpu, &nccl->computed, 1) &&
        mu_cuda_create_events(gpu, nccl->arrived, MU_CHANNELS) &&
        settle(gpu, ncclCommInitRankConfig(&nccl->communicator, ranks, id, rank, &config),
               "ncclCommInitRankConfig"))
        return true;
    *error = gpu->failure;
    return false;
}

static void leave(mu_device *device)
{
    mu_cuda *gpu = (mu_cuda *)device;
    mu_nccl *nccl = gpu->nccl;
    if (!nccl)
        return;
    mu_nccl_drain(gpu);
    if (mu_cuda_sound(gpu) &&
        settle(gpu, ncclCommFinalize(nccl->communicator), "ncclCommFinalize")) {
        ncclCommDestroy(nccl->communicator);
        mu_cuda_destroy_events(nccl->arrived, MU_CHANNELS);
        mu_cuda_destroy_events(&nccl->computed, 1);
        cudaStreamDestroy(nccl->stream);
    }
    free(nccl);
    gpu->nccl = NULL;
}

/* One group, so that all of the transfers make progress together. It is closed whatever happens. */
static ncclResult_t queue_group(const mu_nccl *nccl, const mu_transfer *transfers, int count)
{
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess)
        return result;
    for (const mu_transfer *t = transfers; t < transfers + count && accepted(result); t++) {
        size_t bytes = (size_t)t->bytes;
        result =
            t->sends
                ? ncclSend(t->data, bytes, ncclUint8, t->peer, nccl->communicator, nccl->stream)
                : ncclRecv(t->data, bytes, ncclUint8, t->peer, nccl->communicator, nccl->stream);
    }
    ncclResult_t ending = ncclGroupEnd();
    return accepted(result) ? ending : result;
}

static void start(mu_device *device, mu_channel channel, const mu_transfer *transfers, int count)
{
    mu_cuda *gpu = (mu_cuda *)device;
    mu_nccl *nccl = gpu->nccl;
    (void)(count > 0 && mu_cuda_admit(gpu) &&
           MU_CUDA(gpu, cudaEventRecord, nccl->computed, gpu->stream) &&
           MU_CUDA(gpu, cudaStreamWaitEvent, nccl->stream, nccl->computed, cudaEventWaitDefault) &&
           settle(gpu, queue_group(nccl, transfers, count), "an exchange") &&
           MU_CUDA(gpu, cudaEventRecord, nccl->arrived[channel], nccl->stream));
}

static void wait_for(mu_device *device, mu_channel channel)
{
    mu_cuda *gpu = (mu_cuda *)device;
    (void)MU_CUDA(gpu, cudaStreamWaitEvent, gpu->stream, gpu->nccl->arrived[channel],
                  cudaEventWaitDefault);
}

const mu_link_ops mu_nccl_link = {"NCCL", invite, join, leave, start, wait_for};
