#include "checkpoint/average.h"

#include <string.h>

#define SUFFIX ".tail_average"

char *mu_average_name(const char *parameter, mu_error *error)
{
    size_t size = strlen(parameter) + sizeof SUFFIX;
    char *name = mu_allocate(1, size, error);
    if (name)
        snprintf(name, size, "%s" SUFFIX, parameter);
    return name;
}

bool mu_name_is_average(const char *tensor)
{
    const char *dot = strrchr(tensor, '.');
    return dot && strcmp(dot, SUFFIX) == 0;
}

bool mu_checkpoint_check_average(const mu_checkpoint *checkpoint, const char *name, int64_t rows,
                                 int64_t columns, mu_error *error)
{
    mu_shape shape;
    return (mu_checkpoint_has(checkpoint, name, &shape) && shape.rows == rows &&
            shape.columns == columns && shape.dtype == MU_FP32) ||
           mu_fail(error, MU_DATA, "the checkpoint lacks %s in its parameter's shape and dtype",
                   name);
}

bool mu_checkpoint_load_averaged(mu_checkpoint *checkpoint, mu_tensor parameter, mu_error *error)
{
    char *name = mu_average_name(parameter.name, error);
    bool ok = name;
    if (ok && mu_checkpoint_has(checkpoint, name, &(mu_shape){0})) {
        parameter.name = name;
        ok =
            mu_checkpoint_check_average(checkpoint, name, parameter.rows, parameter.columns, error);
    }
    ok = ok && mu_checkpoint_load(checkpoint, &(mu_tensors){.items = &parameter, .count = 1},
                                  &(mu_conversion){0}, error);
    free(name);
    return ok;
}
