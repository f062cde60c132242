#include "checkpoint/load.h"

#include "base/json.h"

#include <math.h>

static void measure(mu_conversion *conversion, mu_buffer from, mu_buffer to, int64_t count)
{
    double squares = 0, error_squares = 0;
    for (int64_t i = 0; i < count; i++) {
        double before = mu_dtype_get(from.data, from.dtype, i),
               after = mu_dtype_get(to.data, to.dtype, i);
        conversion->changed += after != before;
        conversion->zeroed += after == 0 && before != 0;
        conversion->overflowed += !isfinite(after);
        squares += before * before;
        error_squares += (after - before) * (after - before);
    }
    conversion->values += count;
    mu_sum_add(&conversion->squares, squares);
    mu_sum_add(&conversion->error_squares, error_squares);
}

typedef struct {
    const mu_tensor *tensor;
    mu_device *device;
    mu_safetensors *file;
    mu_conversion *conversion;
    mu_buffer as_stored, converted; /* a piece each; absent if the file is read into place */
} loader;

static bool load_piece(const loader *l, int64_t offset, mu_buffer to, int64_t count,
                       mu_error *error)
{
    mu_buffer values = l->as_stored.data ? l->as_stored : to;
    if (!mu_safetensors_read(l->file, (mu_range){offset, count * mu_dtype_size(values.dtype)},
                             values.data, error))
        return false;
    if (!mu_dtype_all_finite(values.data, values.dtype, count))
        return mu_fail(error, MU_DAMAGED, "the saved %s holds values that are not finite",
                       l->tensor->name);
    if (values.dtype != to.dtype) {
        mu_dtype_convert(l->converted.data, to.dtype, values.data, values.dtype, count);
        measure(l->conversion, values, l->converted, count);
        values = l->converted;
    }
    if (!to.data || values.data == to.data)
        return true;
    if (l->device)
        l->device->ops->upload(l->device, to.data, values.data, count * mu_dtype_size(to.dtype));
    else
        memcpy(to.data, values.data, (size_t)(count * mu_dtype_size(to.dtype)));
    return true;
}

bool mu_tensor_load(const mu_tensor *tensor, mu_device *device, mu_safetensors *file, mu_range rows,
                    mu_conversion *conversion, mu_error *error)
{
    mu_shape saved;
    int64_t offset;
    if (!mu_safetensors_find(file, tensor->name, &saved, &offset, error))
        return false;
    mu_range wanted = mu_range_overlap(tensor->held, rows);
    int64_t size = mu_dtype_size(saved.dtype), left = wanted.count * tensor->columns;
    offset += (wanted.first - rows.first) * tensor->columns * size;
    mu_buffer to =
        mu_buffer_at(tensor->buffer, (wanted.first - tensor->held.first) * tensor->columns);

    loader l = {tensor, device, file, conversion};
    if (!to.data || to.dtype != saved.dtype || (device && !device->is_host)) {
        int64_t most = mu_min(left, MU_HASHED_BLOCK / size);
        float *pieces = mu_allocate(2 * most, sizeof *pieces, error);
        if (!pieces)
            return false;
        l.as_stored = (mu_buffer){pieces, saved.dtype};
        l.converted = (mu_buffer){pieces + most, to.dtype};
    }
    /* Pieces end where checksums do, so that whole blocks need no second copy. */
    bool ok = true;
    while (ok && left > 0) {
        int64_t count =
            mu_min(left, mu_divide_up(MU_HASHED_BLOCK - offset % MU_HASHED_BLOCK, size));
        ok = load_piece(&l, offset, to, count, error);
        to = mu_buffer_at(to, count);
        offset += count * size;
        left -= count;
    }
    free(l.as_stored.data);
    return ok;
}

bool mu_checkpoint_load(mu_checkpoint *checkpoint, const mu_tensors *tensors,
                        mu_conversion *conversion, mu_error *error)
{
    /* File by file, so that each is read from front to back. */
    for (int64_t index = 0; index < checkpoint->world_size; index++) {
        mu_safetensors *file = NULL;
        for (const mu_tensor *tensor = tensors->items; tensor < tensors->items + tensors->count;
             tensor++) {
            mu_shape shape;
            mu_range rows = mu_range_share(tensor->rows, checkpoint->world_size, index);
            if (mu_range_overlap(rows, tensor->held).count == 0 ||
                !mu_checkpoint_has(checkpoint, tensor->name, &shape))
                continue;
            if (!(file = mu_checkpoint_file(checkpoint, index, error)) ||
                !mu_tensor_load(tensor, tensors->device, file, rows, conversion, error))
                return false;
        }
        if (file)
            mu_safetensors_rest(file);
    }
    return true;
}

bool mu_checkpoint_verify(mu_checkpoint *checkpoint, mu_error *error)
{
    json_t *entries = json_object_get(checkpoint->manifest, "tensors"), *entry;
    mu_tensors tensors = {
        .items = mu_allocate((int64_t)json_object_size(entries), sizeof(mu_tensor), error)};
    if (!tensors.items)
        return false;
    const char *name;
    json_object_foreach (entries, name, entry) {
        mu_shape shape;
        mu_shape_parse(entry, &shape);
        mu_tensor *tensor = &tensors.items[tensors.count++];
        *tensor = (mu_tensor){.rows = shape.rows,
                              .columns = shape.columns,
                              .held = {0, shape.rows},
                              .buffer.dtype = shape.dtype};
        snprintf(tensor->name, sizeof tensor->name, "%s", name);
    }
    bool ok = true;
    for (int64_t index = 0; ok && index < checkpoint->world_size; index++)
        ok = mu_checkpoint_file(checkpoint, index, error);
    ok = ok && mu_checkpoint_load(checkpoint, &tensors, &(mu_conversion){0}, error);
    free(tensors.items);
    return ok;
}
