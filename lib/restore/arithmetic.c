#include "restore/arithmetic.h"

#include <float.h>

/* The build cancels -ffast-math. This catches what it cannot cancel, such as -mfpmath=387. */
#if FLT_EVAL_METHOD == 2 || FLT_EVAL_METHOD < 0 || __FINITE_MATH_ONLY__ || \
    (defined(__GCC_IEC_559) && !__GCC_IEC_559)
#error "these compiler flags do not round as IEEE 754 does, so they would change the bits of runs"
#endif

static void append(mu_text *name, const char *label, const char *part)
{
    if (part && part[0])
        *name = mu_text_of("%s, %s%s", name->text, label, part);
}

mu_text mu_arithmetic_name(const mu_arithmetic *arithmetic, mu_dtype dtype)
{
    mu_text name = mu_text_of("version %d", MU_ARITHMETIC_VERSION);
    append(&name, "", arithmetic->kernels);
    if (dtype == MU_BF16)
        append(&name, "bf16 products by ", arithmetic->bf16_products);
    append(&name, "", arithmetic->runtime);
    return name;
}

const char *mu_device_class(const char *kind)
{
    return strncmp(kind, "cpu ", 4) == 0 ? "cpu" : kind;
}

bool mu_same_device_class(const char *kind, const char *other)
{
    return kind && other && strcmp(mu_device_class(kind), mu_device_class(other)) == 0;
}
