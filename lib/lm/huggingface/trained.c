#include "lm/huggingface/trained.h"

#include "base/json.h"
#include "checkpoint/average.h"
#include "config/model.h"
#include "lm/huggingface/folder.h"

mu_tensor mu_tensor_of(const mu_parameter *parameter, mu_range rows, float *values)
{
    return (mu_tensor){.name = parameter->name,
                       .rows = parameter->rows,
                       .columns = parameter->columns,
                       .vector = mu_parameter_is_vector(parameter),
                       .held = rows,
                       .buffer = {values, MU_FP32}};
}

static bool check_saved(const mu_trained *trained, const mu_layout *layout, mu_error *error)
{
    for (int i = 0; i < layout->parameter_count; i++) {
        const mu_parameter *parameter = &layout->parameters[i];
        mu_shape shape;
        if (parameter->status != MU_BASE &&
            (!mu_checkpoint_has(&trained->checkpoint, parameter->name, &shape) ||
             shape.rows != parameter->rows || shape.columns != parameter->columns))
            return mu_fail(error, MU_DATA, "it lacks %s in the shape that its model calls for",
                           parameter->name);
    }
    return true;
}

static bool list_weights(mu_trained *trained, mu_error *error)
{
    const json_t *manifest = trained->checkpoint.manifest;
    mu_tensors *weights = &trained->weights;
    trained->base_folder = mu_json_get_text(manifest, "model_folder");
    if (!mu_lora_read(&trained->lora, &trained->base_hash, manifest, error) ||
        !mu_layout_copy(&trained->adapted, &trained->layout, error) ||
        (trained->lora.rank && !mu_lora_attach(&trained->lora, &trained->adapted, error)) ||
        !check_saved(trained, &trained->adapted, error) ||
        !(weights->items = mu_allocate(trained->layout.parameter_count, sizeof(mu_tensor), error)))
        return false;
    for (int i = 0; i < trained->layout.parameter_count; i++) {
        const mu_parameter *parameter = &trained->layout.parameters[i];
        weights->items[weights->count++] =
            mu_tensor_of(parameter, (mu_range){0, parameter->rows}, NULL);
    }
    return true;
}

static bool read_model(mu_trained *trained, mu_error *error)
{
    const json_t *manifest = trained->checkpoint.manifest;
    json_t *model = json_object_get(manifest, "model");
    if (!json_is_object(model))
        return mu_fail(error, MU_DATA,
                       "it does not say what its model is; start a run from it with resume.from, "
                       "and use that run's checkpoint");
    if (strcmp(mu_json_get_text(model, "model_type"), MU_EXTERNAL_TYPE) == 0)
        return mu_fail(error, MU_DATA,
                       "it holds a program's own model, and no language model of muond's; read it "
                       "with muond.torch.load or muon_load");
    if (!(trained->values = mu_transformer_config_canonical(model, error)))
        return false;
    trained->config = mu_transformer_config_bind(trained->values);
    trained->seq_len =
        mu_max(0, mu_json_get_integer(json_object_get(manifest, "settings"), "data.seq_len"));
    trained->byte_level = trained->config.vocab_size == MU_BYTE_TOKENS ||
                          json_is_true(json_object_get(json_object_get(manifest, "data"), "text"));
    return mu_transformer_layout(&trained->config, &trained->layout, error) &&
           mu_layout_finish(&trained->layout, error) && list_weights(trained, error);
}

bool mu_trained_open(mu_trained *trained, const char *path, mu_error *error)
{
    *trained = (mu_trained){0};
    return mu_checkpoint_open(&trained->checkpoint, path, error) &&
           (read_model(trained, error) || mu_fail_within(error, "%s", path));
}

void mu_trained_close(mu_trained *trained)
{
    free(trained->weights.items);
    mu_layout_free(&trained->adapted);
    mu_layout_free(&trained->layout);
    json_decref(trained->values);
    mu_checkpoint_close(&trained->checkpoint);
}

bool mu_trained_read_saved(mu_trained *trained, const mu_parameter *parameter, mu_range rows,
                           float *values, mu_error *error)
{
    return mu_checkpoint_load_averaged(&trained->checkpoint, mu_tensor_of(parameter, rows, values),
                                       error);
}

void mu_trained_move_base(mu_trained *trained, const char *folder)
{
    json_t *manifest = trained->checkpoint.manifest;
    json_object_set_new(manifest, "model_folder", mu_json_text(mu_path_canonical(folder).text));
    trained->base_folder = mu_json_get_text(manifest, "model_folder");
}

static bool read_base(const mu_trained *trained, const mu_parameter *parameter, mu_range rows,
                      float *values, mu_error *error)
{
    mu_tensor tensor = mu_tensor_of(parameter, rows, values);
    if (trained->base_folder[0])
        return mu_huggingface_load(trained->base_folder, &(mu_tensors){NULL, &tensor, 1}, error);
    const json_t *manifest = trained->checkpoint.manifest,
                 *settings = json_object_get(manifest, "settings");
    mu_transformer_initial_values(
        &trained->config, parameter, (uint64_t)mu_json_get_integer(settings, "seed"),
        mu_base_is_by_libm(manifest) ? mu_random_normal_by_libm : mu_random_normal,
        (mu_range){rows.first * parameter->columns, rows.count * parameter->columns}, values);
    return true;
}

static bool hash_base(const mu_trained *trained, const mu_parameter *parameter, uint64_t *hash,
                      mu_error *error)
{
    enum { PIECE_ELEMENTS = 1 << 22 };
    int64_t step = mu_max(1, mu_min(parameter->rows, PIECE_ELEMENTS / parameter->columns));
    float *values = mu_allocate(step * parameter->columns, sizeof *values, error);
    bool ok = values;
    for (int64_t piece = 0; ok && piece * step < parameter->rows; piece++) {
        mu_range rows = mu_range_piece(parameter->rows, step, piece);
        ok = read_base(trained, parameter, rows, values, error);
        *hash += mu_base_hash_rows(parameter, rows, values);
    }
    free(values);
    return ok;
}

bool mu_trained_check_base(const mu_trained *trained, mu_error *error)
{
    const char *folder = trained->base_folder;
    uint64_t hash = 0;
    if (!trained->lora.rank)
        return true;
    if (folder[0] && mu_path_missing(folder))
        return mu_fail(error, MU_DATA,
                       "the checkpoint holds only adapters, and their base is not in %s; if it has "
                       "moved, name its folder with muonctl export --base",
                       folder);
    for (int i = 0; i < trained->layout.parameter_count; i++) {
        if (!hash_base(trained, &trained->layout.parameters[i], &hash, error))
            return mu_fail_within(error, "the adapters' base");
    }
    return mu_base_hash_check(hash, trained->base_hash.text, folder, error);
}

static bool merge(mu_trained *trained, const mu_parameter *target, mu_range rows, float *values,
                  mu_error *error)
{
    const mu_parameter *all = trained->adapted.parameters;
    int64_t rank = trained->lora.rank;
    float *a = mu_allocate(rank * (target->columns + rows.count), sizeof *a, error);
    if (!a)
        return false;
    float *b = a + rank * target->columns;
    bool ok = mu_trained_read_saved(trained, &all[target->lora_a], (mu_range){0, rank}, a, error) &&
              mu_trained_read_saved(trained, &all[target->lora_b], rows, b, error);
    if (ok)
        mu_lora_merge(&trained->lora, values, rows.count, target->columns, a, b);
    free(a);
    return ok;
}

bool mu_trained_read(mu_trained *trained, int index, mu_range rows, float *values, mu_error *error)
{
    int layer = trained->layout.parameters[index].layer;
    int moved = trained->adapted.layers[layer].first - trained->layout.layers[layer].first;
    const mu_parameter *parameter = &trained->adapted.parameters[index + moved];
    if (parameter->status != MU_BASE)
        return mu_trained_read_saved(trained, parameter, rows, values, error);
    return read_base(trained, parameter, rows, values, error) &&
           (!parameter->lora_a || merge(trained, parameter, rows, values, error));
}
