/* Device and pinned memory, and the copies between them. */
#include "device/cuda/backend.h"

#define STAGE_BYTES (4 * MU_MIB)

static void zero(mu_device *device, mu_buffer out, int64_t count)
{
    mu_cuda *gpu = (mu_cuda *)device;
    if (count > 0 && mu_cuda_admit(gpu))
        (void)MU_CUDA(gpu, cudaMemsetAsync, out.data, 0, (size_t)(count * mu_dtype_size(out.dtype)),
                      gpu->stream);
}

static void *allocate(mu_device *device, int64_t bytes, bool host, mu_error *error)
{
    mu_cuda *gpu = (mu_cuda *)device;
    void *memory = NULL;
    if (!device->ops->finish(device, error))
        return NULL;
    cudaError_t result =
        host ? cudaMallocHost(&memory, (size_t)bytes) : cudaMalloc(&memory, (size_t)bytes);
    if (result != cudaSuccess) {
        cudaGetLastError(); /* the device stays usable, and cuBLAS must not find this error */
        mu_error_set(error, MU_FAILED, "%s: cannot %s %s: %s", device->name.text,
                     host ? "pin" : "allocate", mu_text_size(bytes).text,
                     cudaGetErrorString(result));
        return NULL;
    }
    if (host)
        memset(memory, 0, (size_t)bytes);
    else
        (void)MU_CUDA(gpu, cudaMemsetAsync, memory, 0, (size_t)bytes, gpu->stream);
    return memory;
}

/* Freeing waits for the whole GPU, so the memory of one that failed goes with the process. */
static void release(mu_device *device, void *memory, int64_t bytes, bool host)
{
    mu_error ignored;
    if (device->ops->finish(device, &ignored))
        mu_cuda_check((mu_cuda *)device, host ? cudaFreeHost(memory) : cudaFree(memory),
                      "cudaFree");
}

static void upload(mu_device *device, void *to, const void *from, int64_t bytes)
{
    mu_cuda *gpu = (mu_cuda *)device;
    for (int64_t at = 0; at < bytes; at += STAGE_BYTES) {
        int64_t turn = gpu->stages_used++ % MU_CUDA_STAGES;
        char *stage = gpu->stages + turn * STAGE_BYTES;
        size_t piece = (size_t)mu_min(bytes - at, STAGE_BYTES);
        if (!mu_cuda_admit(gpu) || !mu_cuda_await(gpu, gpu->stage_free[turn]))
            return;
        memcpy(stage, (const char *)from + at, piece);
        (void)(MU_CUDA(gpu, cudaMemcpyAsync, (char *)to + at, stage, piece, cudaMemcpyHostToDevice,
                       gpu->stream) &&
               MU_CUDA(gpu, cudaEventRecord, gpu->stage_free[turn], gpu->stream));
    }
}

static void download(mu_device *device, void *to, const void *from, int64_t bytes)
{
    mu_cuda *gpu = (mu_cuda *)device;
    struct cudaPointerAttributes target;
    if (bytes == 0 || !mu_cuda_admit(gpu) || !MU_CUDA(gpu, cudaPointerGetAttributes, &target, to))
        return;
    /* A copy to memory that is not pinned blocks until the stream has got there. */
    if (target.type == cudaMemoryTypeHost || mu_cuda_drain(gpu, gpu->stream))
        (void)MU_CUDA(gpu, cudaMemcpyAsync, to, from, (size_t)bytes, cudaMemcpyDeviceToHost,
                      gpu->stream);
}

static void snapshot(mu_device *device, void *to, const void *from, int64_t bytes)
{
    mu_cuda *gpu = (mu_cuda *)device;
    cudaEvent_t ready = gpu->snapshot_ready;
    (void)(bytes > 0 && mu_cuda_admit(gpu) && MU_CUDA(gpu, cudaEventRecord, ready, gpu->stream) &&
           MU_CUDA(gpu, cudaStreamWaitEvent, gpu->copy_stream, ready, cudaEventWaitDefault) &&
           MU_CUDA(gpu, cudaMemcpyAsync, to, from, (size_t)bytes, cudaMemcpyDeviceToHost,
                   gpu->copy_stream));
}

/* After a failure `finish` does not wait, and reports it. */
static bool snapshots_done(mu_device *device)
{
    mu_cuda *gpu = (mu_cuda *)device;
    return !mu_cuda_sound(gpu) || cudaStreamQuery(gpu->copy_stream) != cudaErrorNotReady;
}

bool mu_cuda_open_memory(mu_cuda *gpu)
{
    gpu->ops.allocate = allocate;
    gpu->ops.release = release;
    gpu->ops.upload = upload;
    gpu->ops.download = download;
    gpu->ops.snapshot = snapshot;
    gpu->ops.snapshots_done = snapshots_done;
    gpu->ops.zero = zero;
    return MU_CUDA(gpu, cudaMallocHost, (void **)&gpu->stages, MU_CUDA_STAGES * STAGE_BYTES) &&
           MU_CUDA(gpu, cudaMalloc, (void **)&gpu->scalar, sizeof *gpu->scalar) &&
           MU_CUDA(gpu, cudaStreamCreateWithFlags, &gpu->copy_stream, cudaStreamNonBlocking) &&
           mu_cuda_create_events(gpu, &gpu->snapshot_ready, 1) &&
           mu_cuda_create_events(gpu, gpu->stage_free, MU_CUDA_STAGES);
}

void mu_cuda_close_memory(mu_cuda *gpu)
{
    mu_cuda_destroy_events(gpu->stage_free, MU_CUDA_STAGES);
    mu_cuda_destroy_events(&gpu->snapshot_ready, 1);
    cudaStreamDestroy(gpu->copy_stream);
    cudaFree(gpu->scalar);
    cudaFreeHost(gpu->stages);
}
