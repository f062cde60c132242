#include "lm/model/rope_keys.h"

#include "base/common.h"
#include "base/elementary.h"
#include "base/json.h"

#include <math.h>
#include <string.h>

#define ORIGINAL_LENGTH "original_max_position_embeddings"
#define LOCAL_THETA "rope_local_base_freq"

const char *const mu_rope_keys[] = {"rope_theta",    "rope_type",       "factor",
                                    ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor",
                                    "beta_fast",     "beta_slow",       "attention_factor",
                                    "truncate",      LOCAL_THETA,       NULL};

static json_t *setting(const json_t *rope, const char *name)
{
    json_t *value = json_object_get(rope, name);
    return value || strcmp(name, "rope_type") != 0 ? value : json_object_get(rope, "type");
}

static bool is_given(const json_t *config, const char *name)
{
    return json_object_get(config, name) && !json_is_null(json_object_get(config, name));
}

/* Leaves the settings of full attention in `rope_parameters`. Of the others, only a base is known.
 */
static bool lift_layer_types(json_t *config, mu_error *error)
{
    json_t *both = json_object_get(config, "rope_parameters");
    json_t *full = json_object_get(both, "full_attention");
    json_t *sliding = json_object_get(both, "sliding_attention"), *value;
    size_t types = (full ? 1U : 0U) + (sliding ? 1U : 0U);
    if (types == 0 || json_object_size(both) > types)
        return true;
    const char *key;
    json_object_foreach (sliding, key, value) {
        if (strcmp(key, "rope_theta") == 0)
            json_object_set(config, LOCAL_THETA, value);
        else if (strcmp(mu_json_get_text(sliding, key), "default") != 0)
            return mu_fail(error, MU_CONFIG,
                           "model.rope_parameters.sliding_attention.%s is %s, but muond scales "
                           "RoPE only for full_attention",
                           key, mu_json_show(value).text);
    }
    json_object_set(config, "rope_parameters", full ? full : json_null());
    return true;
}

static bool same_value(const json_t *a, const json_t *b)
{
    return json_is_number(a) && json_is_number(b) ? json_number_value(a) == json_number_value(b)
                                                  : json_equal(a, b);
}

/* Otherwise the form that is lifted last would win in silence. */
static bool refuse_two_ropes(json_t *config, mu_error *error)
{
    json_t *scaling = json_object_get(config, "rope_scaling"), *value;
    const char *key;
    json_object_foreach (scaling, key, value) {
        const char *name = strcmp(key, "type") == 0 ? "rope_type" : key;
        json_t *other = setting(json_object_get(config, "rope_parameters"), name);
        if (other && !same_value(value, other))
            return mu_fail(error, MU_CONFIG,
                           "%s is %s in model.rope_scaling, but %s in model.rope_parameters; give "
                           "RoPE's settings in only one of them",
                           name, mu_json_show(value).text, mu_json_show(other).text);
    }
    return true;
}

/* Every key in there is mathematics, so none may go unread. */
static bool lift(json_t *config, const char *name, const mu_key *known, mu_error *error)
{
    static const char *const others[] = {"type", "partial_rotary_factor", NULL};
    json_t *rope = json_object_get(config, name);
    if (!is_given(config, name))
        return true;
    if (!json_is_object(rope))
        return mu_fail(error, MU_CONFIG, "model.%s must be an object, not %s", name,
                       mu_json_show(rope).text);
    json_t *type = setting(rope, "rope_type");
    json_t *valid = type ? mu_key_canonical(mu_keys_find(known, "rope_type"), "model.", type, error)
                         : json_null();
    bool ok = valid && mu_keys_refuse_unknown(known, others, mu_text_of("model.%s.", name).text,
                                              rope, error);
    if (ok)
        json_object_update(config, rope);
    if (ok && type)
        json_object_set(config, "rope_type", valid);
    json_decref(valid);
    return ok;
}

/* As in transformers: the key at the top wins, and the default is the model's own length. */
static bool settle_original_length(json_t *flat, const json_t *given, mu_error *error)
{
    bool yarn = strcasecmp(mu_json_get_text(flat, "rope_type"), "yarn") == 0;
    if (!yarn && strcmp(mu_json_get_text(flat, "rope_type"), "llama3") != 0)
        return true;
    json_t *length = json_object_get(given, ORIGINAL_LENGTH);
    if (!length && !json_object_get(flat, ORIGINAL_LENGTH))
        length = json_object_get(given, "max_position_embeddings");
    if (length)
        json_object_set(flat, ORIGINAL_LENGTH, length);
    return !yarn || (is_given(flat, "factor") && is_given(flat, ORIGINAL_LENGTH)) ||
           mu_fail(error, MU_CONFIG, "the model's rope_type is \"yarn\", which needs %s",
                   is_given(flat, "factor") ? ORIGINAL_LENGTH : "a factor");
}

json_t *mu_rope_keys_lift(json_t *given, const mu_key *known, mu_error *error)
{
    json_t *flat = json_copy(given);
    if (lift_layer_types(flat, error) && refuse_two_ropes(flat, error) &&
        lift(flat, "rope_scaling", known, error) && lift(flat, "rope_parameters", known, error) &&
        settle_original_length(flat, given, error))
        return flat;
    json_decref(flat);
    return NULL;
}

/* YaRN's own formula, or DeepSeek's ratio of two of those. */
static double attention_factor(const json_t *canonical, double factor)
{
    double above = json_number_value(json_object_get(canonical, "mscale"));
    double below = json_number_value(json_object_get(canonical, "mscale_all_dim"));
    if (above == 0 || below == 0)
        return 0.1 * mu_ln(factor) + 1;
    return (0.1 * above * mu_ln(factor) + 1) / (0.1 * below * mu_ln(factor) + 1);
}

void mu_rope_keys_settle(json_t *canonical, const mu_rope *rope)
{
    /* Rounded, so that the last bit of a logarithm is no part of the model's identity. */
    double factor = round(attention_factor(canonical, rope->factor) * 1e12) / 1e12;
    json_t *defaults = json_pack("{sf sf sf sb}", "beta_fast", 32.0, "beta_slow", 1.0,
                                 "attention_factor", factor, "truncate", true),
           *value;
    const char *key;
    json_object_foreach (defaults, key, value) {
        if (rope->type != MU_ROPE_YARN)
            json_object_del(canonical, key);
        else if (!is_given(canonical, key))
            json_object_set(canonical, key, value);
    }
    json_decref(defaults);
    json_object_del(canonical, "mscale");
    json_object_del(canonical, "mscale_all_dim");
}

void mu_rope_keys_nest(json_t *config, mu_rope_type type)
{
    enum { LINEAR = 1 << MU_ROPE_LINEAR, LLAMA3 = 1 << MU_ROPE_LLAMA3, YARN = 1 << MU_ROPE_YARN };
    static const struct {
        const char *name;
        int types;
    } nested[] = {
        {"rope_type", LINEAR | LLAMA3 | YARN},
        {"factor", LINEAR | LLAMA3 | YARN},
        {"low_freq_factor", LLAMA3},
        {"high_freq_factor", LLAMA3},
        {ORIGINAL_LENGTH, LLAMA3 | YARN},
        {"beta_fast", YARN},
        {"beta_slow", YARN},
        {"attention_factor", YARN},
        {"truncate", YARN},
    };
    json_t *scaling = type == MU_ROPE_DEFAULT ? json_null() : json_object();
    for (int i = 0; i < MU_COUNT(nested); i++) {
        if (nested[i].types & 1 << type)
            json_object_set(scaling, nested[i].name, json_object_get(config, nested[i].name));
        json_object_del(config, nested[i].name);
    }
    json_object_set_new(config, "rope_scaling", scaling);
    json_object_del(config, "rope_parameters");
}

void mu_rope_keys_make_way(json_t *config, json_t *changes)
{
    static const char *const forms[] = {"rope_scaling", "rope_parameters"};
    bool replaced = json_object_get(changes, forms[0]) || json_object_get(changes, forms[1]);
    lift_layer_types(config, &(mu_error){0}); /* what it refuses stays, to be refused later */
    for (int i = 0; i < MU_COUNT(forms); i++) {
        json_t *rope = json_object_get(config, forms[i]);
        if (json_object_get(changes, "rope_type"))
            json_object_del(rope, "type");
        json_object_update_existing(rope, changes);
        if (!replaced)
            continue;
        /* Another scaling keeps the base, unless it has one of its own. */
        if (json_object_get(rope, "rope_theta"))
            json_object_set(config, "rope_theta", json_object_get(rope, "rope_theta"));
        json_object_del(config, forms[i]);
    }
}
