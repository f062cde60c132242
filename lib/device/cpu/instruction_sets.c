#include "device/cpu/instruction_sets.h"

#include "device/cpu/backend.h"

#include <sys/utsname.h>

#define INSTALLER(part, set) MU_CPU_NAME(part, set),

/* The name of the kernels that are compiled without any option. */
#if defined(__aarch64__)
#define BASELINE "neon"
#else
#define BASELINE "generic"
#endif

typedef struct {
    const char *name;
    bool (*supported)(void);
    void (*installers[8])(mu_device_ops *ops);
    bool multiplies_bf16;
} instruction_set;

#if defined(__x86_64__)
static bool has_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512_bf16(void)
{
    return has_avx512() && __builtin_cpu_supports("avx512bf16");
}
#endif

static const instruction_set instruction_sets[] = {
#if defined(__x86_64__)
    /* It rounds to bf16 in its own way, which must not reach the state of an fp32 run. */
    {"avx512_bf16",
     has_avx512_bf16,
     {MU_CPU_MODEL_PARTS(INSTALLER, avx512_bf16) MU_CPU_STATE_PARTS(INSTALLER, avx512)},
     .multiplies_bf16 = true},
    {"avx512", has_avx512, {MU_CPU_PARTS(INSTALLER, avx512)}},
    {"avx2", has_avx2, {MU_CPU_PARTS(INSTALLER, avx2)}},
#endif
    {BASELINE, NULL, {MU_CPU_PARTS(INSTALLER, generic)}},
};

/* What MUOND_CPU may be on any architecture, so that a mixed fleet can share one value. */
static const char *const caps[] = {"avx512_bf16", "avx512", "avx2", "generic", "neon"};

static const instruction_set *supported_set(int index)
{
    for (int i = 0; i < MU_COUNT(instruction_sets); i++) {
        const instruction_set *set = &instruction_sets[i];
        if ((!set->supported || set->supported()) && index-- == 0)
            return set;
    }
    return NULL;
}

const char *mu_cpu_instruction_set(int index)
{
    const instruction_set *set = supported_set(index);
    return set ? set->name : NULL;
}

static bool check_cap(const char *cap, mu_error *error)
{
    mu_text names = {""};
    for (int i = 0; i < MU_COUNT(caps); i++) {
        if (strcasecmp(cap, caps[i]) == 0)
            return true;
        names = mu_text_of("%s%s%s", names.text, i ? ", " : "", caps[i]);
    }
    return mu_fail(error, MU_CONFIG, "MUOND_CPU is \"%s\", but must be one of %s", cap, names.text);
}

const char *mu_cpu_chosen_set(mu_error *error)
{
    const instruction_set *set = instruction_sets;
    const char *cap = getenv("MUOND_CPU");
    if (cap && cap[0] && !check_cap(cap, error))
        return NULL;
    for (int i = 0; cap && i < MU_COUNT(instruction_sets); i++) {
        if (strcasecmp(cap, instruction_sets[i].name) == 0)
            set = &instruction_sets[i];
    }
    while (set->supported && !set->supported())
        set++;
    return set->name;
}

bool mu_cpu_is_capped(void)
{
    const char *cap = getenv("MUOND_CPU");
    return cap && cap[0];
}

/* The generic kernels need not fuse a multiplication with an addition, as all others do. */
static mu_text kernels_of(const instruction_set *set)
{
    struct utsname system;
    if (strcmp(set->name, "generic") != 0 || uname(&system) != 0)
        return (mu_text){""};
    return mu_text_of("generic kernels on %s", system.machine);
}

bool mu_cpu_install_set(const char *name, mu_device_ops *ops, mu_device *device, mu_error *error)
{
    const instruction_set *set = supported_set(0);
    for (int i = 1; set && strcmp(set->name, name) != 0; i++)
        set = supported_set(i);
    if (!set)
        return mu_fail(error, MU_CONFIG, "this processor does not run %s", name);
    for (int i = 0; set->installers[i]; i++)
        set->installers[i](ops);
    mu_cpu_install_digest(ops);
    device->kind = mu_text_of("cpu %s", name);
    device->kernels = kernels_of(set);
    device->bf16_products = mu_text_of("%s", set->multiplies_bf16 ? name : "");
    return true;
}
