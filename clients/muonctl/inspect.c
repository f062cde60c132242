/*
 * muonctl inspect shows a checkpoint's manifest. With --config it also makes a dry run of the
 * restore, through the same reconciliation that the daemon uses. It writes nothing.
 */
#include "base/json.h"
#include "cli/print.h"
#include "commands.h"
#include "engine/first_weights.h"
#include "external/external.h"
#include "lm/lm.h"
#include "locate.h"
#include "restore/reconcile.h"
#include "storage/credentials.h"

const mu_key mu_inspect_flags[] = {
    {"config", MU_KEY_TEXT, .help = "show what a restore under this config would do"},
    {"set", MU_KEY_TEXTS, .help = "change a key of that config"},
    {0},
};

/* Only the momentum is read, and only if it would be converted. */
static bool try_conversion(mu_plan *plan, mu_checkpoint *checkpoint, const mu_layout *layout,
                           mu_error *error)
{
    mu_state state;
    mu_conversion conversion = {0};
    bool ok = mu_state_list(&state, layout, plan, 1, 0, error);
    for (int i = 0; ok && i < state.tensors.count; i++) {
        mu_tensor *tensor = &state.tensors.items[i];
        mu_shape saved;
        if (i < state.weight_count || !mu_checkpoint_has(checkpoint, tensor->name, &saved) ||
            saved.dtype == tensor->buffer.dtype)
            tensor->held.count = 0;
    }
    ok = ok && mu_checkpoint_load(checkpoint, &state.tensors, &conversion, error) &&
         mu_reconcile_conversion(plan, checkpoint, &conversion, error);
    mu_state_free(&state);
    return ok;
}

/* Assumes the number of ranks that saved it, and its kind of device unless the config names one. */
static mu_situation assume_situation(const mu_checkpoint *checkpoint, const mu_config *config)
{
    const char *device = config->settings.device;
    if (strcmp(device, "auto") == 0)
        device = mu_json_get_text(checkpoint->manifest, "device");
    return (mu_situation){.world_size = checkpoint->world_size,
                          .full = {checkpoint->world_size, 1},
                          .on_gpu = strncmp(device, "cuda", 4) == 0};
}

static bool try_restore(mu_checkpoint *checkpoint, const json_t *flags, json_t *result,
                        mu_error *error)
{
    const char *path = mu_json_get_text(flags, "config");
    json_t *given = mu_config_read(path, json_object_get(flags, "set"), error);
    mu_config config = {0};
    mu_plan plan = {0};
    mu_data *data = NULL;
    /* A program's model is taken to be as the checkpoint records it. */
    muon_model declared = mu_external_model();
    bool is_external = mu_manifest_is_external(checkpoint->manifest);
    const mu_model *model = is_external ? &declared.table : &mu_language_model;
    bool ok = given &&
              (!is_external ||
               mu_declaration_read(&declared, json_object_get(checkpoint->manifest, "model_config"),
                                   error)) &&
              (mu_config_parse(&config, model, given, mu_path_parent(path).text, error) ||
               mu_fail_within(error, "%s", path));
    if (ok && is_external) /* only the program knows its validation samples */
        json_object_set(
            config.values, "data.val",
            json_object_get(json_object_get(checkpoint->manifest, "settings"), "data.val"));
    if (ok)
        mu_credentials_set_command(config.credential_command);
    ok = ok && (data = mu_config_open_train(&config, error));
    if (ok) {
        mu_situation situation = assume_situation(checkpoint, &config);
        ok = mu_reconcile(&plan, checkpoint, &config, data, &situation, error) &&
             mu_base_check(&config, &plan, error) &&
             try_conversion(&plan, checkpoint, &config.layout, error);
    }
    json_object_set_new(result, "restore",
                        json_pack("{sb sO* sO* so*}", "ok", ok, "notes", plan.notes, "groups",
                                  ok ? plan.groups : NULL, "refusal",
                                  ok ? NULL : mu_json_text(error->text)));
    mu_plan_free(&plan);
    mu_data_close(data);
    mu_config_free(&config);
    mu_declaration_free(&declared);
    json_decref(given);
    return ok;
}

static void show_tensors(json_t *tensors)
{
    for (mu_dtype dtype = 0; dtype < MU_DTYPES; dtype++) {
        int64_t count = 0;
        double values = 0;
        const char *name;
        json_t *entry;
        json_object_foreach (tensors, name, entry) {
            mu_shape shape;
            bool counts = mu_shape_parse(entry, &shape) && shape.dtype == dtype;
            count += counts;
            values += counts ? (double)(shape.rows * shape.columns) : 0;
        }
        if (count)
            printf("tensors:    %" PRId64 " in %s, with %.0f values\n", count, mu_dtype_name(dtype),
                   values);
    }
}

static void show_base(const json_t *manifest)
{
    const char *folder = mu_json_get_text(manifest, "model_folder");
    mu_lora lora;
    mu_text hash;
    if (!mu_lora_read(&lora, &hash, manifest, &(mu_error){0}) || !lora.rank)
        return;
    printf("adapters:   LoRA of rank %" PRId64 ", with alpha %g\n", lora.rank, lora.alpha);
    mu_print_line(stdout, "base:       %s, with the hash %s",
                  folder[0] ? folder : "the first weights of its seed", hash.text);
}

static void show(const json_t *result)
{
    const json_t *groups = json_object_get(result, "groups"),
                 *restore = json_object_get(result, "restore");
    mu_print_line(stdout, "checkpoint: %s", mu_json_get_text(result, "path"));
    printf("step:       %" PRId64 ", after %" PRId64 " updates and %" PRId64 " samples\n",
           mu_json_get_integer(result, "step"), mu_json_get_integer(result, "updates"),
           mu_json_get_integer(json_object_get(result, "data"), "samples"));
    int64_t ranks = mu_json_get_integer(result, "world_size");
    printf("files:      %s in format %" PRId64 ", from %" PRId64 " rank%s\n",
           mu_text_size(mu_json_get_integer(result, "bytes")).text,
           mu_json_get_integer(result, "format"), ranks, mu_text_plural(ranks));
    if (json_is_string(json_object_get(result, "build")))
        mu_print_line(stdout, "written by: muond %s on %s", mu_json_get_text(result, "build"),
                      mu_json_get_text(result, "device"));
    if (json_is_string(json_object_get(result, "arithmetic")))
        mu_print_line(stdout, "arithmetic: %s", mu_json_get_text(result, "arithmetic"));
    show_base(result);
    show_tensors(json_object_get(result, "tensors"));
    puts("groups:");
    for (size_t i = 0; i < json_array_size(groups); i++)
        mu_print_group(stdout, json_array_get(groups, i));
    if (restore)
        puts(json_is_true(json_object_get(restore, "ok")) ? "a restore would go ahead:"
                                                          : "a restore would be refused");
    mu_print_notes(stdout, json_object_get(restore, "notes"));
}

mu_exit mu_command_inspect(const mu_invocation *invocation)
{
    mu_checkpoint checkpoint = {0};
    mu_path path;
    mu_error error;
    bool ok = mu_locate_checkpoint(invocation, invocation->word_count ? invocation->words[0] : NULL,
                                   &path, &error) &&
              mu_checkpoint_open(&checkpoint, path.text, &error);
    if (ok) {
        json_t *result = json_copy(checkpoint.manifest);
        json_object_del(result, "restore");
        json_object_update_new(result,
                               json_pack("{so sI}", "path", mu_json_text(checkpoint.path.text),
                                         "bytes", (json_int_t)mu_checkpoint_bytes(&checkpoint)));
        ok = !json_object_get(invocation->flags, "config") ||
             try_restore(&checkpoint, invocation->flags, result, &error);
        mu_present(invocation, result, show);
    }
    mu_checkpoint_close(&checkpoint);
    return ok ? MU_EXIT_DONE : mu_complain(MU_EXIT_FAILED, &error);
}
