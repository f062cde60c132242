/*
 * How kernels divide their work, and reach memory.
 *
 * A thread takes a packet of eight adjacent elements at a time. A whole, aligned packet moves in
 * 16-byte accesses and any other element by element, but the arithmetic is the same, so no result
 * depends on alignment. A team of threads takes a row. Its size follows from the width alone, and
 * so does the order of every sum.
 */
#pragma once

#include "device/cuda/backend.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <float.h>
#include <math.h>

#define DEVICE static __device__ __forceinline__
#define KERNEL static __global__ void __launch_bounds__(BLOCK)

enum { PACKET = 8, WARP = 32, BLOCK = 256 };
constexpr unsigned WHOLE_WARP = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

/* Launching */

struct geometry {
    int64_t blocks;
    dim3 threads;
};

/* A team for each row, with about two packets for each thread. Large teams are whole blocks. */
static inline geometry over_rows(int64_t rows, int64_t width)
{
    unsigned team = 1;
    while (team < BLOCK && (int64_t)team * 2 * PACKET < width)
        team *= 2;
    unsigned teams = team > WARP ? 1 : BLOCK / team;
    return {mu_divide_up(rows, teams), dim3(team, teams)};
}

static inline geometry over_threads(int64_t threads)
{
    return {mu_divide_up(threads, BLOCK), dim3(BLOCK)};
}

static inline geometry over_packets(int64_t count)
{
    return over_threads(mu_divide_up(count, PACKET));
}

/* Makes the arguments convert to the kernel's parameters, whose bytes CUDA copies. */
template <class T> struct exactly {
    using type = T;
};

template <class... Parameters>
static void launch(mu_device *device, void (*kernel)(Parameters...), geometry shape,
                   typename exactly<Parameters>::type... arguments)
{
    mu_cuda *gpu = (mu_cuda *)device;
    void *addresses[] = {&arguments...};
    if (shape.blocks > 0 && mu_cuda_admit(gpu))
        (void)MU_CUDA(gpu, cudaLaunchKernel, kernel, dim3((unsigned)shape.blocks), shape.threads,
                      addresses, 0, gpu->stream);
}

/* Finding one's work */

DEVICE int64_t team_row()
{
    return (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
}

DEVICE int64_t thread_number()
{
    return (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
}

/* How many elements the packet at `at` has, of an array of `count`. */
DEVICE int packet_size(int64_t at, int64_t count)
{
    return at >= count ? 0 : count - at < PACKET ? (int)(count - at) : PACKET;
}

/* This thread's packets of its team's row: `n` elements from `at`. */
#define EACH_PACKET(at, n, width)                                            \
    for (int64_t at = threadIdx.x * PACKET, n; (n = packet_size(at, width)); \
         at += blockDim.x * PACKET)

#define EACH_ELEMENT(i) _Pragma("unroll") for (int i = 0; i < PACKET; i++)

/* Memory */

DEVICE float widen(uint32_t bits, mu_dtype dtype)
{
    __half_raw half;
    half.x = (unsigned short)bits;
    return dtype == MU_BF16 ? __uint_as_float(bits << 16) : __half2float(half);
}

/* Two values as the halves of a word. */
DEVICE uint32_t narrow(float low, float high, mu_dtype dtype)
{
    if (dtype == MU_BF16) {
        __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        return pair.x | (uint32_t)pair.y << 16;
    }
    __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | (uint32_t)pair.y << 16;
}

/* Elements are widened when used, not when loaded, so that a thread's loads are in flight together.
 */
struct packet {
    uint32_t words[PACKET];
    mu_dtype dtype;

    __device__ __forceinline__ float operator[](int i) const
    {
        return dtype == MU_FP32 ? __uint_as_float(words[i])
                                : widen(words[i / 2] >> i % 2 * 16, dtype);
    }
};

DEVICE void *address_of(mu_buffer buffer, int64_t at)
{
    return (char *)buffer.data + at * (buffer.dtype == MU_FP32 ? 4 : 2);
}

DEVICE bool is_whole(const void *address, int64_t n)
{
    return n == PACKET && (uintptr_t)address % sizeof(uint4) == 0;
}

/* `n` elements from `at`, then zeros. */
DEVICE packet load(mu_buffer from, int64_t at, int64_t n)
{
    const void *address = address_of(from, at);
    if (is_whole(address, n)) {
        uint4 low = ((const uint4 *)address)[0], high = {};
        if (from.dtype == MU_FP32)
            high = ((const uint4 *)address)[1];
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, from.dtype};
    }
    packet loaded = {{}, from.dtype};
    EACH_ELEMENT (i) {
        if (i < n && from.dtype == MU_FP32)
            loaded.words[i] = ((const uint32_t *)address)[i];
        else if (i < n)
            loaded.words[i / 2] |= (uint32_t)((const uint16_t *)address)[i] << i % 2 * 16;
    }
    return loaded;
}

/* Sets `n` elements from `at` to element(0), element(1) and so on. */
template <class Element> DEVICE void store(mu_buffer to, int64_t at, int64_t n, Element element)
{
    void *address = address_of(to, at);
    uint32_t words[PACKET];
    EACH_ELEMENT (i)
        words[i] = __float_as_uint(element(i));
    if (to.dtype != MU_FP32) {
        EACH_ELEMENT (i) {
            if (i % 2 == 0)
                words[i / 2] =
                    narrow(__uint_as_float(words[i]), __uint_as_float(words[i + 1]), to.dtype);
        }
    }
    if (is_whole(address, n)) {
        ((uint4 *)address)[0] = {words[0], words[1], words[2], words[3]};
        if (to.dtype == MU_FP32)
            ((uint4 *)address)[1] = {words[4], words[5], words[6], words[7]};
        return;
    }
    EACH_ELEMENT (i) {
        if (i < n && to.dtype == MU_FP32)
            ((uint32_t *)address)[i] = words[i];
        else if (i < n)
            ((uint16_t *)address)[i] = (uint16_t)(words[i / 2] >> i % 2 * 16);
    }
}

static __host__ __device__ inline mu_buffer floats(const float *values)
{
    return {(void *)values, MU_FP32};
}

/* Reductions. Every thread of a team calls them, and gets the same result. */

template <class T, class Join> DEVICE T team_reduce(T value, Join join)
{
    __shared__ T of_warps[BLOCK / WARP];
    for (unsigned distance = (blockDim.x < WARP ? blockDim.x : WARP) / 2; distance; distance /= 2)
        value = join(value, __shfl_xor_sync(WHOLE_WARP, value, (int)distance));
    if (blockDim.x <= WARP)
        return value;
    __syncthreads(); /* the last reduction has been read */
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        value = join(value, of_warps[warp]);
    return value;
}

template <class T> DEVICE T team_sum(T value)
{
    return team_reduce(value, [](T a, T b) { return a + b; });
}

/* softmax(x)[i] = e^(x[i] - peak) / sum */
struct softmax {
    float peak, sum;

    __device__ __forceinline__ float weight(float x) const
    {
        return exp2f((x - peak) * LOG2_E);
    }
};

/* Reads the row once, rescaling its sum whenever the peak rises. */
DEVICE softmax team_softmax(const float *row, int64_t width)
{
    softmax mine = {-FLT_MAX, 0};
    EACH_PACKET (at, n, width) {
        packet x = load(floats(row), at, n);
        softmax next = {mine.peak, 0};
        EACH_ELEMENT (i)
            next.peak = i < n ? fmaxf(next.peak, x[i]) : next.peak;
        EACH_ELEMENT (i)
            next.sum += i < n ? next.weight(x[i]) : 0;
        mine = {next.peak, fmaf(mine.sum, next.weight(mine.peak), next.sum)};
    }
    softmax all = {team_reduce(mine.peak, [](float a, float b) { return fmaxf(a, b); }), 0};
    all.sum = team_sum(mine.sum * all.weight(mine.peak));
    return all;
}
