#include "device/cpu/cpu.h"

#include "base/host.h"
#include "device/cpu/backend.h"
#include "device/cpu/library.h"

#include <sys/mman.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

mu_text mu_cpu_library(void)
{
    if (mu_cpu_is_capped() || !mu_library_processor_has_amx())
        return (mu_text){""};
    return mu_library_uses_amx()
               ? mu_library_kind()
               : mu_text_of("AMX is unused, for lack of a oneDNN that can use it");
}

typedef struct {
    int64_t total, grain;
    mu_cpu_kernel *kernel;
    const void *arguments;
} launch;

static void launch_task(void *context, int64_t index, int thread)
{
    const launch *job = context;
#if defined(__x86_64__)
    /* Other code in the process, such as PyTorch, may have asked to flush subnormal numbers. */
    enum { FLUSH_SUBNORMALS = 0x8040 };
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode & ~(unsigned)FLUSH_SUBNORMALS);
#endif
    job->kernel(job->arguments, mu_range_piece(job->total, job->grain, index), thread);
#if defined(__x86_64__)
    _mm_setcsr(mode);
#endif
}

void mu_cpu_launch(mu_device *device, int64_t total, int64_t grain, mu_cpu_kernel *kernel,
                   const void *arguments)
{
    mu_cpu *cpu = (mu_cpu *)device;
    launch job = {.total = total, .grain = grain, .kernel = kernel, .arguments = arguments};
    int64_t count = mu_divide_up(total, grain);
    if (cpu->pool) {
        mu_pool_execute(cpu->pool, count, launch_task, &job);
        return;
    }
    for (int64_t index = 0; index < count; index++)
        launch_task(&job, index, cpu->thread);
}

typedef struct {
    mu_cpu *cpu;
    mu_device_job *job;
    void *context;
    atomic_int_fast64_t begun;
} job_list;

/* Jobs begin in their order, and not in the pool's, since the largest come first. */
static void job_task(void *context, int64_t task, int thread)
{
    job_list *jobs = context;
    mu_cpu *cpu = jobs->cpu;
    mu_cpu view = {.device = cpu->device,
                   .threads = cpu->threads,
                   .uses_library = cpu->uses_library,
                   .thread = thread,
                   .scratch = cpu->scratch,
                   .root = cpu};
    jobs->job(&view.device, jobs->context, atomic_fetch_add(&jobs->begun, 1), thread);
}

static void for_each(mu_device *device, int64_t count, int workers, mu_device_job *job,
                     void *context)
{
    mu_cpu *cpu = (mu_cpu *)device;
    if (workers > 1) {
        mu_pool_execute(cpu->pool, count, job_task,
                        &(job_list){.cpu = cpu, .job = job, .context = context});
        return;
    }
    for (int64_t index = 0; index < count; index++)
        job(device, context, index, 0);
}

void mu_cpu_bind_thread(mu_device *device, int thread, const cpu_set_t *cpus)
{
    mu_pool_bind(((mu_cpu *)device)->pool, thread, cpus);
}

static void *allocate(mu_device *device, int64_t bytes, bool host, mu_error *error)
{
    void *memory =
        mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        mu_error_set_errno(error, MU_FAILED, "cannot allocate %s", mu_text_size(bytes).text);
        return NULL;
    }
    madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
    return memory;
}

static void release(mu_device *device, void *memory, int64_t bytes, bool host)
{
    munmap(memory, (size_t)bytes);
}

typedef struct {
    char *to;
    const char *from;
} copy_arguments;

static void copy_range(const void *arguments, mu_range bytes, int thread)
{
    const copy_arguments *copy = arguments;
    memcpy(copy->to + bytes.first, copy->from + bytes.first, (size_t)bytes.count);
}

static void copy(mu_device *device, void *to, const void *from, int64_t bytes)
{
    mu_cpu_launch(device, bytes, MU_MIB, copy_range, &(copy_arguments){to, from});
}

static bool snapshots_done(mu_device *device)
{
    return true;
}

static bool finish(mu_device *device, mu_error *error)
{
    if (atomic_load(&((mu_cpu *)device)->root->matmul_failed))
        return mu_fail(error, MU_FAILED, "a matmul failed in oneDNN; is memory short?");
    return true;
}

static int64_t scratch_bytes(const mu_cpu *cpu)
{
    return (int64_t)sizeof(float) * MU_CPU_SCRATCH * cpu->threads;
}

static void close_cpu(mu_device *device)
{
    mu_cpu *cpu = (mu_cpu *)device;
    mu_pool_destroy(cpu->pool);
    if (cpu->scratch)
        release(device, cpu->scratch, scratch_bytes(cpu), true);
    if (cpu->packed_weights)
        release(device, cpu->packed_weights, sizeof(mu_packed_weights), true);
    free(cpu);
}

static void use_library(mu_cpu *cpu)
{
    cpu->uses_library = true;
    cpu->device.bf16_products = mu_library_kind();
    cpu->device.kind = mu_text_of("%s, %s", cpu->device.kind.text, mu_library_kind().text);
}

mu_device *mu_cpu_open(const char *instruction_set_name, int threads, mu_error *error)
{
    enum { PROGRAM_BYTES = 40 * MU_MIB }; /* with its libraries */
    bool by_library = !instruction_set_name && !mu_cpu_is_capped() && mu_library_uses_amx();
    if (!instruction_set_name && !(instruction_set_name = mu_cpu_chosen_set(error)))
        return NULL;
    mu_cpu *cpu = mu_allocate(1, sizeof *cpu, error);
    if (!cpu)
        return NULL;
    cpu->ops = (mu_device_ops){.close = close_cpu,
                               .allocate = allocate,
                               .release = release,
                               .upload = copy,
                               .download = copy,
                               .upload_pinned = copy,
                               .snapshot = copy,
                               .snapshots_done = snapshots_done,
                               .finish_snapshots = finish,
                               .finish = finish,
                               .poll = finish,
                               .for_each = for_each};
    cpu->threads = threads;
    cpu->root = cpu;
    cpu->device = (mu_device){
        .ops = &cpu->ops,
        .name = mu_text_of("cpu"),
        .is_host = true,
        .workers = threads,
        .logit_rows = 256,
        .capacity = mu_host_memory(),
        .overhead = PROGRAM_BYTES + scratch_bytes(cpu) + MU_PACKED_BYTES,
        .weight_cache = MU_PACKED_BYTES,
    };
    if (mu_cpu_install_set(instruction_set_name, &cpu->ops, &cpu->device, error) &&
        (cpu->scratch = allocate(&cpu->device, scratch_bytes(cpu), true, error)) &&
        (cpu->packed_weights = allocate(&cpu->device, sizeof(mu_packed_weights), true, error)) &&
        (cpu->pool = mu_pool_create(threads, error))) {
        if (by_library)
            use_library(cpu);
        return &cpu->device;
    }
    close_cpu(&cpu->device);
    return NULL;
}
