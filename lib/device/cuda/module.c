#include "device/cuda/module.h"

#include "base/identity.h"
#include "device/cuda/backend.h"

#include <nccl.h>

enum { OLDEST_ARCHITECTURE = 8 }; /* Ampere, the first with bf16 and TF32 */

static bool has_driver(void)
{
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess && version > 0;
}

static int count_gpus(mu_error *error)
{
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaSuccess && count > 0)
        return count;
    if (result == cudaErrorInsufficientDriver)
        mu_error_set(error, MU_CONFIG, "the NVIDIA driver is missing, or too old for CUDA %d",
                     CUDART_VERSION / 1000);
    else if (result == cudaSuccess || result == cudaErrorNoDevice)
        mu_error_set(error, MU_CONFIG,
                     "no GPU is visible; see nvidia-smi and CUDA_VISIBLE_DEVICES");
    else if (result == cudaErrorSystemNotReady)
        mu_error_set(
            error, MU_INTERRUPTED,
            "the driver's daemons are not ready yet (CUDA error %d); see nvidia-fabricmanager "
            "and nvidia-persistenced",
            result);
    else
        mu_error_set(error, MU_CONFIG, "CUDA does not start: %s", cudaGetErrorString(result));
    return 0;
}

/* Most of these calls wait for the GPU, so what a failed one holds goes with the process. */
static void close_gpu(mu_device *device)
{
    mu_cuda *gpu = (mu_cuda *)device;
    if (mu_cuda_drain(gpu, gpu->stream)) {
        mu_cuda_close_matmul(gpu);
        mu_cuda_close_memory(gpu);
        mu_cuda_close_queue(gpu);
    }
    free(gpu);
}

/* All that cuBLAS's bits depend on. */
static mu_text kind_of(const mu_cuda *gpu, const struct cudaDeviceProp *card)
{
    int version = 0;
    cublasGetVersion(gpu->blas, &version);
    const char *tf32 = getenv("NVIDIA_TF32_OVERRIDE");
    return mu_text_of("cuda %s, %d SMs, cuBLAS %d%s", card->name, card->multiProcessorCount,
                      version, tf32 && strcmp(tf32, "0") == 0 ? ", no TF32" : "");
}

static void measure_overhead(mu_device *device)
{
    size_t unused, total;
    if (MU_CUDA((mu_cuda *)device, cudaMemGetInfo, &unused, &total)) {
        device->capacity = (int64_t)total;
        device->overhead = (int64_t)(total - unused);
    }
}

static bool start(mu_cuda *gpu, int index)
{
    struct cudaDeviceProp card;
    if (!MU_CUDA(gpu, cudaGetDeviceProperties, &card, index))
        return false;
    if (card.major < OLDEST_ARCHITECTURE)
        return mu_cuda_fail(gpu, MU_CONFIG,
                            "the %s has compute capability %d.%d, and muond needs %d.0; "
                            "set device to \"cpu\"",
                            card.name, card.major, card.minor, OLDEST_ARCHITECTURE);
    if (!MU_CUDA(gpu, cudaSetDevice, index) || !mu_cuda_open_queue(gpu) ||
        !mu_cuda_open_memory(gpu) || !mu_cuda_open_matmul(gpu))
        return false;
    gpu->device.kind = kind_of(gpu, &card);
    gpu->device.pci_address =
        mu_text_of("%04x:%02x:%02x.0", card.pciDomainID, card.pciBusID, card.pciDeviceID);
    measure_overhead(&gpu->device);
    return mu_cuda_sound(gpu);
}

static mu_device *open_gpu(int index, mu_error *error)
{
    mu_cuda *gpu = mu_allocate(1, sizeof *gpu, error);
    if (!gpu)
        return NULL;
    gpu->device = (mu_device){
        .ops = &gpu->ops,
        .link = &mu_nccl_link,
        .name = mu_text_of("cuda:%d", index),
        .workers = 1,
        .logit_rows = 2048, /* enough that adding to the head's gradient is not bound by memory */
        .timeout = 600,
    };
    gpu->ops.close = close_gpu;
    gpu->ops.measure_overhead = measure_overhead;
    mu_cuda_install_digest(&gpu->ops);
    mu_cuda_install_elementwise(&gpu->ops);
    mu_cuda_install_optimizer(&gpu->ops);
    mu_cuda_install_layers(&gpu->ops);
    mu_cuda_install_rmsnorm(&gpu->ops);
    mu_cuda_install_attention(&gpu->ops);
    if (start(gpu, index))
        return &gpu->device;
    *error = gpu->failure;
    close_gpu(&gpu->device);
    return NULL;
}

static mu_text libraries(void)
{
    return mu_text_of("CUDA %d.%d, cuBLAS %d.%d, NCCL %d.%d", CUDART_VERSION / 1000,
                      CUDART_VERSION % 1000 / 10, CUBLAS_VER_MAJOR, CUBLAS_VER_MINOR, NCCL_MAJOR,
                      NCCL_MINOR);
}

const mu_cuda_module mu_cuda_entry = {
    MU_CUDA_BUILD,    .identity = mu_build_identity, .has_driver = has_driver, .count = count_gpus,
    .open = open_gpu, .libraries = libraries,
};
