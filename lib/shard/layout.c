#include "shard/layout.h"

#include <stdio.h>

bool mu_layout_reserve(mu_layout *layout, int64_t units, int64_t parameters, mu_error *error)
{
    *layout = (mu_layout){0};
    return (layout->units = mu_allocate(units, sizeof *layout->units, error)) &&
           (layout->parameters = mu_allocate(parameters, sizeof *layout->parameters, error));
}

void mu_layout_begin_unit(mu_layout *layout, int lane, bool tied)
{
    layout->units[layout->unit_count++] =
        (mu_unit){.first = layout->parameter_count, .lane = lane, .tied = tied};
}

void mu_layout_add(mu_layout *layout, const char *name, mu_role role, int64_t rows, int64_t columns)
{
    mu_unit *unit = &layout->units[layout->unit_count - 1];
    mu_parameter *parameter = &layout->parameters[layout->parameter_count++];
    *parameter = (mu_parameter){.role = role,
                                .rows = rows,
                                .columns = columns,
                                .unit = layout->unit_count - 1,
                                .offset = unit->size};
    snprintf(parameter->name, sizeof parameter->name, "%s", name);
    unit->count++;
    unit->size += rows * columns;
}

void mu_layout_free(mu_layout *layout)
{
    free(layout->parameters);
    free(layout->units);
    *layout = (mu_layout){0};
}

int64_t mu_layout_size(const mu_layout *layout)
{
    int64_t size = 0;
    for (int unit = 0; unit < layout->unit_count; unit++)
        size += layout->units[unit].size;
    return size;
}

int64_t mu_layout_lane_size(const mu_layout *layout, int lane)
{
    int64_t size = 0;
    for (int unit = 0; unit < layout->unit_count; unit++) {
        if (layout->units[unit].lane == lane)
            size = mu_max(size, layout->units[unit].size);
    }
    return size;
}
