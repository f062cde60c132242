#include "config/lora.h"

#include "base/json.h"
#include "base/random.h"
#include "config/freeze.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

bool mu_lora_read(mu_lora *lora, mu_text *base_hash, const json_t *manifest, mu_error *error)
{
    const json_t *settings = json_object_get(manifest, "settings");
    const json_t *alpha = json_object_get(settings, "lora.alpha");
    *lora = (mu_lora){0};
    *base_hash = (mu_text){""};
    if (!json_is_number(json_object_get(settings, "lora.rank")))
        return true;
    bool ok = mu_json_get_count(settings, "lora.rank", MU_MAX_LORA_RANK, &lora->rank);
    lora->alpha = json_is_number(alpha) ? json_number_value(alpha) : (double)lora->rank;
    lora->targets = json_object_get(settings, "lora.targets");
    *base_hash = mu_text_of("%s", mu_json_get_text(manifest, "base_hash"));
    for (size_t i = 0; i < json_array_size(lora->targets); i++)
        ok &= json_is_string(json_array_get(lora->targets, i));
    return (ok && lora->rank > 0 && json_array_size(lora->targets) > 0 && base_hash->text[0]) ||
           mu_fail(error, MU_DATA, "it has no valid lora.rank, lora.targets and \"base_hash\"");
}

static bool is_target(const mu_lora *lora, const mu_parameter *parameter)
{
    return parameter->role == MU_ROLE_MATRIX && mu_globs_match(lora->targets, parameter);
}

static bool check_target(const char *glob, const mu_layout *layout, mu_error *error)
{
    const mu_parameter *other = NULL;
    for (int i = 0; i < layout->parameter_count; i++) {
        const mu_parameter *parameter = &layout->parameters[i];
        if (!mu_parameter_matches(parameter, glob))
            continue;
        if (parameter->role == MU_ROLE_MATRIX)
            return true;
        other = other ? other : parameter;
    }
    if (!other)
        return mu_glob_refuse("lora.targets", glob, layout, error);
    return mu_fail(error, MU_CONFIG,
                   "lora.targets has \"%s\", which matches no projection's matrix: %s cannot have "
                   "an adapter",
                   glob, other->name);
}

static void add_factor(mu_layout *layout, int target, mu_role role, int64_t rank)
{
    static const char suffix[] = ".weight";
    mu_parameter *matrix = &layout->parameters[target];
    int64_t length = (int64_t)strlen(matrix->name), stem = length - (int64_t)strlen(suffix);
    if (stem < 0 || strcmp(matrix->name + stem, suffix) != 0)
        stem = length;
    bool is_a = role == MU_ROLE_LORA_A;
    char *name;
    if (asprintf(&name, "%.*s.lora_%c%s", (int)stem, matrix->name, is_a ? 'A' : 'B', suffix) < 0) {
        layout->out_of_memory = true;
        return;
    }
    *(is_a ? &matrix->lora_a : &matrix->lora_b) = layout->parameter_count;
    mu_layout_add(layout, name, role, is_a ? rank : matrix->rows, is_a ? matrix->columns : rank);
    free(name);
}

static void add_layer(const mu_lora *lora, mu_layout *adapted, const mu_layout *base, int index)
{
    const mu_layout_layer *layer = &base->layers[index];
    int first = adapted->parameter_count;
    mu_layout_begin_layer(adapted, layer->slot, layer->tied);
    for (int i = 0; i < layer->count; i++) {
        mu_parameter parameter = base->parameters[layer->first + i];
        parameter.status = MU_BASE;
        mu_layout_add_copy(adapted, &parameter);
    }
    for (mu_role role = MU_ROLE_LORA_A; role <= MU_ROLE_LORA_B; role++) {
        for (int i = 0; i < layer->count && !adapted->out_of_memory; i++) {
            if (is_target(lora, &base->parameters[layer->first + i]))
                add_factor(adapted, first + i, role, lora->rank);
        }
    }
}

bool mu_lora_attach(const mu_lora *lora, mu_layout *layout, mu_error *error)
{
    for (size_t i = 0; i < json_array_size(lora->targets); i++) {
        if (!check_target(json_string_value(json_array_get(lora->targets, i)), layout, error))
            return false;
    }
    mu_layout base = *layout;
    bool ok = mu_layout_reserve(layout, base.layer_count, 3 * (int64_t)base.parameter_count, error);
    for (int index = 0; ok && index < base.layer_count; index++)
        add_layer(lora, layout, &base, index);
    mu_layout_free(&base);
    return ok && mu_layout_finish(layout, error);
}

/* A is uniform within 1 / sqrt(inputs) of zero, as in PEFT. */
void mu_lora_initial_values(const mu_parameter *factor, uint64_t seed, mu_range elements,
                            float *values)
{
    uint64_t key = mu_random_key(seed, factor->name);
    double bound = 1 / sqrt((double)factor->columns);
    for (int64_t i = 0; i < elements.count; i++) {
        double uniform = (double)(mu_random(key, (uint64_t)(elements.first + i)) >> 11) * 0x1p-52;
        values[i] = factor->role == MU_ROLE_LORA_A ? (float)(bound * (uniform - 1)) : 0;
    }
}

enum { MERGED_AT_ONCE = 16 };

/* Some columns of one row. With a constant `count`, the compiler vectorizes it. */
static inline void merge_columns(const mu_lora *lora, float *weights, int count, const float *a,
                                 int64_t stride, const float *b)
{
    float sums[MERGED_AT_ONCE] = {0}, scale = mu_lora_scale(lora);
    for (int64_t k = 0; k < lora->rank; k++) {
        for (int i = 0; i < count; i++)
            sums[i] += b[k] * a[k * stride + i];
    }
    for (int i = 0; i < count; i++)
        weights[i] += scale * sums[i];
}

void mu_lora_merge(const mu_lora *lora, float *weights, int64_t rows, int64_t columns,
                   const float *a, const float *b)
{
    for (int64_t row = 0; row < rows; row++, weights += columns, b += lora->rank) {
        int64_t at = 0;
        for (; at + MERGED_AT_ONCE <= columns; at += MERGED_AT_ONCE)
            merge_columns(lora, weights + at, MERGED_AT_ONCE, a + at, columns, b);
        merge_columns(lora, weights + at, (int)(columns - at), a + at, columns, b);
    }
}

bool mu_base_is_by_libm(const json_t *manifest)
{
    if (json_object_get(manifest, "arithmetic"))
        return json_is_true(json_object_get(manifest, "base_by_libm"));
    return json_object_get(manifest, "base_hash") && !json_object_get(manifest, "model_folder");
}

uint64_t mu_base_hash_rows(const mu_parameter *parameter, mu_range rows, const float *values)
{
    uint64_t key = mu_random_key(0, parameter->name), hash = 0;
    for (int64_t i = 0; i < rows.count; i++)
        hash += XXH3_64bits_withSeed(values + i * parameter->columns,
                                     (size_t)parameter->columns * sizeof *values,
                                     mu_random(key, (uint64_t)(rows.first + i)));
    return hash;
}

mu_text mu_base_hash_text(uint64_t hash)
{
    return mu_text_of("%016" PRIx64, hash);
}

bool mu_base_hash_check(uint64_t hash, const char *saved, const char *folder, mu_error *error)
{
    mu_text found = mu_base_hash_text(hash);
    if (strcmp(found.text, saved) == 0)
        return true;
    return mu_fail(
        error, MU_DATA,
        "the adapters were trained on another base: its hash is %s, but the %s%s have %s", saved,
        folder[0] ? "weights in " : "first weights from this seed and model", folder, found.text);
}
