#include "restore/origin.h"

#include "base/json.h"
#include "storage/storage.h"

static bool decides_bits(const mu_key *key)
{
    return key->rule == MU_RULE_BITS || key->rule == MU_RULE_ALGORITHM;
}

static bool read_size(const json_t *origin, mu_size *size)
{
    return mu_json_get_count(origin, "ranks", MU_MAX_RANKS, &size->world_size) &&
           mu_json_get_count(origin, "nodes", MU_MAX_RANKS, &size->nodes) && size->world_size &&
           size->nodes;
}

bool mu_origin_read(const char *run_dir, json_t **origin, mu_error *error)
{
    *origin = mu_storage_read_json(&mu_storage_default, mu_path_from(run_dir, MU_ORIGIN).text,
                                   64 * MU_KIB, MU_DATA, error);
    if (!*origin)
        return error->code == MU_DATA;
    if (!read_size(*origin, &(mu_size){0})) {
        json_decref(*origin);
        *origin = NULL;
    }
    return true;
}

static json_t *describe_given(const mu_config *config, const mu_situation *situation)
{
    json_t *given = json_pack("{ss?}", "device", situation->device);
    for (const mu_key *key = mu_setting_keys; key->name; key++) {
        if (decides_bits(key))
            json_object_set(given, key->name, json_object_get(config->values, key->name));
    }
    return given;
}

/* A key that was added to muond since the record does not count. */
static bool still_holds(json_t *recorded, const mu_config *config, const mu_situation *situation)
{
    json_t *present = describe_given(config, situation), *value;
    const char *name;
    bool holds = json_is_object(recorded);
    json_object_foreach (recorded, name, value) {
        if (strcmp(name, "device") == 0)
            holds &= mu_same_device_class(json_string_value(value), situation->device);
        else
            holds &= json_equal(value, json_object_get(present, name));
    }
    json_decref(present);
    return holds;
}

void mu_origin_apply(const json_t *origin, const mu_config *config, mu_situation *situation)
{
    mu_size size;
    if (read_size(origin, &size))
        situation->full = size;
    json_decref(situation->defaults);
    situation->defaults = NULL;
    if (!still_holds(json_object_get(origin, "given"), config, situation))
        return;
    situation->defaults = json_object();
    for (const mu_key *key = mu_setting_keys; key->name; key++) {
        json_t *value = json_object_get(json_object_get(origin, "defaults"), key->name);
        if (value && decides_bits(key))
            json_object_set_new(situation->defaults, key->name,
                                mu_key_canonical(key, "", value, &(mu_error){0}));
    }
}

void mu_origin_note(mu_plan *plan, const mu_config *config, const mu_situation *situation,
                    mu_size size)
{
    mu_size full = situation->full;
    if (full.world_size != size.world_size || full.nodes != size.nodes)
        mu_plan_note(
            plan,
            "blocks and sum_group take their defaults from the run's first size in " MU_ORIGIN
            ": %" PRId64 " rank%s",
            full.world_size, mu_text_plural(full.world_size));
    mu_situation unrecorded = *situation;
    unrecorded.defaults = NULL;
    mu_plan otherwise;
    mu_plan_fresh(&otherwise, config, &unrecorded);
    const char *name;
    json_t *value;
    json_object_foreach (situation->defaults, name, value) {
        if (!json_equal(value, json_object_get(otherwise.values, name)))
            mu_plan_note(plan, "%s keeps the default that " MU_ORIGIN " records: %s", name,
                         mu_json_show(value).text);
    }
    mu_plan_free(&otherwise);
}

bool mu_origin_write(const mu_fs *fs, const char *run_dir, const mu_plan *plan,
                     const mu_config *config, const mu_situation *situation, mu_error *error)
{
    json_t *defaults = json_object();
    for (const mu_key *key = mu_setting_keys; key->name; key++) {
        if (decides_bits(key) && mu_setting_is_open(json_object_get(config->values, key->name)))
            json_object_set(defaults, key->name, json_object_get(plan->values, key->name));
    }
    json_t *origin = json_pack("{sI sI so so}", "ranks", (json_int_t)situation->full.world_size,
                               "nodes", (json_int_t)situation->full.nodes, "defaults", defaults,
                               "given", describe_given(config, situation));
    char *text = mu_json_dump(origin, JSON_INDENT(1), error);
    mu_storage storage = mu_storage_default;
    storage.fs = fs;
    bool ok = text && mu_storage_write(&storage, mu_path_from(run_dir, MU_ORIGIN).text, text,
                                       (int64_t)strlen(text), error);
    free(text);
    json_decref(origin);
    return ok;
}
