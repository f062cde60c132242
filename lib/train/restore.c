/* How a run gets its state: afresh, from its newest good checkpoint, or from one that is named. */
#include "train/run.h"

#include "base/json.h"
#include "hub/folder.h"
#include "hub/tokenizer.h"
#include "train/footprint.h"
#include "train/reconcile.h"

#define ORIGIN "origin.json"

static bool leads(const mu_run *run)
{
    return run->setup.comm->rank == 0;
}

static bool agree(const mu_run *run, bool ok, mu_error *error)
{
    return mu_comm_agree(run->setup.comm, ok, error);
}

/* Takes over the plan. A rehearsal may be for a size that this machine cannot hold. */
static bool create_trainer(mu_run *run, mu_plan *plan, bool rehearsal, mu_trainer **trainer,
                           mu_error *error)
{
    *trainer = mu_trainer_create(run->setup.config, plan, run->setup.device, run->setup.comm,
                                 &run->store, error);
    return *trainer && (rehearsal || mu_footprint_check(*trainer, error));
}

static bool open_planned(mu_run *run, const char *path, bool rehearsal, mu_checkpoint *checkpoint,
                         mu_trainer **trainer, mu_error *error)
{
    mu_plan plan = {0};
    mu_path named;
    *checkpoint = (mu_checkpoint){0};
    bool ok =
        mu_catalog_resolve(path, &named, error) &&
        mu_checkpoint_open(checkpoint, named.text, error) &&
        mu_reconcile(&plan, checkpoint, run->setup.config, run->train, &run->situation, error) &&
        create_trainer(run, &plan, rehearsal, trainer, error);
    mu_plan_free(&plan);
    return agree(run, ok, error) && ok; /* which agreement implies, unseen by an analyser */
}

/* Before the trainer has its memory, this only checks. */
static bool load(mu_run *run, mu_checkpoint *checkpoint, mu_trainer *trainer,
                 mu_conversion *conversion, mu_error *error)
{
    mu_device *device = run->setup.device;
    *conversion = (mu_conversion){0};
    if (!agree(run,
               mu_checkpoint_load(checkpoint, &trainer->state.tensors, conversion, error) &&
                   device->ops->finish(device, error),
               error))
        return false;
    mu_comm_sum(run->setup.comm, conversion, sizeof *conversion);
    return true;
}

static void adopt(mu_run *run, mu_trainer *trainer, const mu_checkpoint *checkpoint)
{
    run->trainer = trainer;
    run->source = checkpoint->path;
    mu_data_continue(run->train, trainer->plan.data);
}

static bool restore(mu_run *run, const char *path, bool rehearsal, mu_error *error)
{
    mu_checkpoint checkpoint;
    mu_trainer *trainer = NULL;
    mu_conversion conversion;
    bool ok = open_planned(run, path, rehearsal, &checkpoint, &trainer, error) &&
              (rehearsal || agree(run, mu_trainer_allocate(trainer, error), error)) &&
              load(run, &checkpoint, trainer, &conversion, error) &&
              mu_reconcile_conversion(&trainer->plan, &checkpoint, &conversion, error);
    if (ok)
        adopt(run, trainer, &checkpoint);
    else
        mu_trainer_destroy(trainer);
    mu_checkpoint_close(&checkpoint);
    return ok;
}

static bool check_model_folder(const mu_run *run, mu_plan *plan, mu_error *error)
{
    const mu_config *config = run->setup.config;
    const char *folder = config->model_folder.text;
    if (!folder[0])
        return true;
    mu_plan_note(plan, "the weights come from %s", folder);
    return mu_hub_check(folder, &config->layout, error) || mu_fail_within(error, "model.from");
}

static bool start_afresh(mu_run *run, bool rehearsal, mu_error *error)
{
    const mu_config *config = run->setup.config;
    if (config->settings.resume.from) {
        if (!restore(run, mu_path_from(config->folder.text, config->settings.resume.from).text,
                     rehearsal, error))
            return mu_fail_within(error, "resume.from");
        run->trainer->plan.changes_course = true;
        return true;
    }
    mu_plan plan;
    mu_plan_fresh(&plan, config, &run->situation);
    bool ok = create_trainer(run, &plan, rehearsal, &run->trainer, error) &&
              check_model_folder(run, &run->trainer->plan, error);
    return agree(run, ok, error) &&
           (rehearsal || agree(run,
                               mu_trainer_allocate(run->trainer, error) &&
                                   mu_trainer_initialize(run->trainer, error),
                               error));
}

/* Only once a good checkpoint is found are the `damage`d ones before it set aside. */
static bool settle_on(mu_run *run, const json_t *names, const json_t *damage, bool rehearsal,
                      mu_error *error)
{
    mu_plan *plan = &run->trainer->plan;
    bool writes = leads(run) && !rehearsal, ok = true;
    for (size_t i = 0; ok && i < json_array_size(damage); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        mu_plan_warn(
            plan, "the checkpoint %s is damaged, and is set aside as %s" MU_DAMAGED_SUFFIX ": %s",
            name, name, json_string_value(json_array_get(damage, i)));
        ok = !writes || mu_store_set_aside(&run->store, name, error);
    }
    const char *good = json_string_value(json_array_get(names, json_array_size(damage)));
    mu_error cause;
    if (ok && writes && !mu_store_link_latest(&run->store, good, &cause))
        mu_plan_warn(plan, "%s", cause.text);
    run->saved = mu_store_committed(&run->store, good);
    run->saved_step = plan->progress.step;
    return agree(run, ok, error);
}

static bool restore_newest(mu_run *run, const json_t *names, bool rehearsal, mu_error *error)
{
    json_t *damage = json_array();
    bool ok = false;
    for (size_t i = 0; !ok && i == json_array_size(damage) && i < json_array_size(names); i++) {
        ok = restore(
            run, mu_store_committed(&run->store, json_string_value(json_array_get(names, i))).text,
            rehearsal, error);
        if (!ok && error->code == MU_DAMAGED)
            json_array_append_new(damage, mu_json_text(error->text));
    }
    if (ok)
        ok = settle_on(run, names, damage, rehearsal, error);
    else if (json_array_size(damage) == json_array_size(names))
        mu_error_set(error, MU_DAMAGED,
                     "%s has only damaged checkpoints; repair one, or move them away to start "
                     "afresh. The newest: %s",
                     run->setup.run_dir,
                     json_array_size(damage) ? json_string_value(json_array_get(damage, 0))
                                             : "it was set aside earlier");
    json_decref(damage);
    return ok;
}

/* On rank 0: the checkpoints' names, their highest sequence number or -1, and the run's first size.
 */
static json_t *survey(const mu_run *run, mu_error *error)
{
    mu_catalog catalog;
    json_t *found = NULL;
    if (mu_catalog_read(&catalog, run->setup.run_dir, error)) {
        json_t *names = json_array();
        for (int i = 0; i < catalog.count; i++) {
            if (!catalog.entries[i].set_aside)
                json_array_append_new(names, json_string(catalog.entries[i].name));
        }
        json_t *origin = mu_json_read_object(mu_path_from(run->setup.run_dir, ORIGIN).text, MU_KIB,
                                             MU_DATA, &(mu_error){0});
        found = json_pack("{so sI so*}", "names", names, "sequence",
                          (json_int_t)(catalog.count ? catalog.entries[0].sequence : -1), "origin",
                          origin);
    }
    mu_catalog_free(&catalog);
    return found;
}

static json_t *shared_survey(mu_run *run, mu_error *error)
{
    json_t *found =
        mu_comm_broadcast(run->setup.comm, leads(run) ? survey(run, error) : NULL, error);
    const json_t *origin = json_object_get(found, "origin");
    mu_size size;
    if (mu_json_get_count(origin, "ranks", MU_MOST_RANKS, &size.ranks) &&
        mu_json_get_count(origin, "nodes", MU_MOST_RANKS, &size.nodes) && size.ranks && size.nodes)
        run->situation.full = size;
    run->sequence = mu_max(0, mu_json_get_integer(found, "sequence"));
    return found;
}

static bool has_checkpoints(const json_t *found)
{
    return mu_json_get_integer(found, "sequence") >= 0;
}

static void warn_of_text(const mu_run *run)
{
    enum { BYTES_AND_SPECIAL_TOKENS = 512 };
    const mu_config *config = run->setup.config;
    const char *folder = config->model_folder.text;
    if (config->model.vocab_size <= BYTES_AND_SPECIAL_TOKENS)
        return;
    mu_data_content train = mu_data_survey(run->train);
    mu_data_content val = run->val ? mu_data_survey(run->val) : (mu_data_content){0};
    if (!train.has_text && !val.has_text)
        return;
    bool has_tokenizer = folder[0] && mu_tokenizer_exists(folder);
    const char *subject = val.has_text ? "data.train and data.val have" : "data.train has";
    if (has_tokenizer || train.has_tokens || val.has_tokens)
        mu_plan_warn(&run->trainer->plan,
                     "%s text, which is read as bytes and not as this model's tokens; turn it into "
                     "those with: muontool prepare --tokenizer '%s' --out FOLDER FILE",
                     train.has_text ? subject : "data.val has", has_tokenizer ? folder : "NAME");
}

static bool find_state(mu_run *run, const json_t *found, bool rehearsal, mu_error *error)
{
    bool ok = has_checkpoints(found)
                  ? restore_newest(run, json_object_get(found, "names"), rehearsal, error)
                  : start_afresh(run, rehearsal, error);
    if (ok)
        warn_of_text(run);
    return ok;
}

/* A run that is killed before its first checkpoint must find the same defaults on another size. */
static bool record_origin(const mu_run *run, mu_error *error)
{
    mu_path path = mu_path_from(run->setup.run_dir, ORIGIN);
    mu_text text = mu_text_of("{\"ranks\": %" PRId64 ", \"nodes\": %" PRId64 "}\n",
                              run->situation.full.ranks, run->situation.full.nodes);
    return !mu_path_missing(path.text) ||
           mu_fs_replace_file(run->setup.fs, path.text, text.text, error);
}

static bool claim(mu_run *run, mu_error *error)
{
    mu_store *store = &run->store;
    bool claimed = leads(run) && mu_store_claim(store, error) && record_origin(run, error);
    json_t *token =
        mu_comm_broadcast(run->setup.comm, claimed ? json_string(store->token) : NULL, error);
    if (!token)
        return false;
    snprintf(store->token, sizeof store->token, "%s", json_string_value(token));
    json_decref(token);
    run->metrics.draft = mu_store_staged(store, "metrics.jsonl");
    /* A network file system may take a moment to show a new file to other nodes. */
    bool seen;
    for (double began = mu_now();
         !(seen = mu_store_check_owner(store, error)) && mu_now() - began < 5;)
        nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
    if (!seen)
        mu_error_set(error, MU_CONFIG,
                     "it does not see the run_dir %s that rank 0 writes; all ranks need one shared "
                     "file system",
                     run->setup.run_dir);
    return agree(run, seen, error);
}

static bool cut_metrics(mu_run *run, int64_t step, mu_error *error)
{
    json_t *line = NULL;
    bool cut = leads(run) && mu_store_check_owner(&run->store, error) &&
               mu_metrics_cut(&run->metrics, step, NULL, &line, error);
    json_t *shared =
        mu_comm_broadcast(run->setup.comm, cut ? json_pack("[O*]", line) : NULL, error);
    bool ok = shared;
    json_decref(line);
    json_decref(run->line);
    run->line = json_incref(json_array_get(shared, 0));
    run->stalled = 0;
    json_decref(shared);
    mu_saver_prepare(&run->trainer->saver);
    return ok;
}

/* In this order, a crash between the two leaves a checkpoint at which the next start cuts. */
static bool commit_and_cut(mu_run *run, mu_error *error)
{
    if (mu_run_plan(run)->changes_course && !mu_run_save(run, error))
        return mu_fail_within(error, "the run's new course cannot be committed");
    return cut_metrics(run, mu_run_plan(run)->progress.step, error);
}

/* Any metrics in a folder without checkpoints are no part of a branch that starts there. */
static bool begin_new(mu_run *run, mu_error *error)
{
    mu_size full = run->situation.full;
    if (full.ranks != run->setup.full.ranks || full.nodes != run->setup.full.nodes)
        mu_plan_note(&run->trainer->plan,
                     "blocks and sum_group take their defaults from the run's first size in " ORIGIN
                     ": %" PRId64 " rank%s",
                     full.ranks, mu_text_plural(full.ranks));
    return !run->source.text[0] || cut_metrics(run, 0, error);
}

bool mu_run_rehearse(mu_run *run, mu_error *error)
{
    json_t *found = shared_survey(run, error);
    bool ok = found && find_state(run, found, true, error);
    json_decref(found);
    return ok;
}

bool mu_run_start(mu_run *run, mu_error *error)
{
    /* A new run is built before its folder, so that one that is refused leaves nothing behind. */
    json_t *before = shared_survey(run, error), *found = NULL;
    bool ok = before && (has_checkpoints(before) || find_state(run, before, false, error)) &&
              claim(run, error) && (found = shared_survey(run, error));
    if (ok && run->trainer && has_checkpoints(found))
        ok = mu_fail(error, MU_BUSY, "another muond wrote to %s while this one started",
                     run->setup.run_dir);
    ok = ok && (run->trainer ? begin_new(run, error) : find_state(run, found, false, error)) &&
         commit_and_cut(run, error);
    json_decref(before);
    json_decref(found);
    return ok;
}

/* What a rewind undoes of the changes that were made since the checkpoint. */
static void note_reverted(mu_plan *plan, const char *prefix, const mu_key *keys,
                          const json_t *before, const json_t *after)
{
    for (const mu_key *key = keys; key->name; key++) {
        json_t *was = json_object_get(before, key->name), *now = json_object_get(after, key->name);
        if (was && !json_equal(was, now))
            mu_plan_warn(plan, "the rewind takes %s%s from %s to %s", prefix, key->name,
                         mu_json_show(was).text, mu_json_show(now).text);
    }
}

static void plan_rewind(mu_plan *plan, const mu_plan *present, int64_t skip_steps)
{
    note_reverted(plan, "", mu_setting_keys, present->values, plan->values);
    for (size_t i = 0; i < json_array_size(plan->groups); i++) {
        const json_t *group = json_array_get(plan->groups, i);
        const char *name = mu_json_get_text(group, "name");
        note_reverted(plan, mu_text_of("%s.", name).text, mu_group_algorithm(group)->keys,
                      mu_groups_find(present->groups, name), group);
    }
    int64_t samples = skip_steps * plan->settings.train.batch_size;
    if (samples)
        mu_plan_note(
            plan, "the data of %" PRId64 " step%s is passed over: samples %" PRId64 " to %" PRId64,
            skip_steps, mu_text_plural(skip_steps), plan->progress.samples,
            plan->progress.samples + samples - 1);
    mu_plan_note(plan,
                 "before the rewind, the run was at step %" PRId64 " with a learning rate of %g",
                 present->progress.step, mu_plan_learning_rate(present));
    plan->progress.samples += samples;
    plan->progress.skipped_in_a_row = 0;
    plan->changes_course = true;
}

bool mu_run_rewind(mu_run *run, const char *path, int64_t skip_steps, mu_error *error)
{
    mu_checkpoint checkpoint;
    mu_trainer *trainer = NULL;
    mu_conversion conversion;
    /* There is memory for one trainer only, so the checkpoint is read once before ours goes. */
    bool ok = open_planned(run, path, false, &checkpoint, &trainer, error) &&
              load(run, &checkpoint, trainer, &conversion, error);
    if (ok) {
        plan_rewind(&trainer->plan, mu_run_plan(run), skip_steps);
        ok = mu_reconcile_conversion(&trainer->plan, &checkpoint, &conversion, error) &&
             (mu_run_secure(run, error) ||
              mu_fail_within(error, "the present state cannot be saved first"));
    }
    if (ok) {
        mu_trainer_destroy(run->trainer);
        adopt(run, trainer, &checkpoint);
        ok = agree(run, mu_trainer_allocate(trainer, error), error) &&
             load(run, &checkpoint, trainer, &conversion, error) && commit_and_cut(run, error);
        run->trainer = ok ? trainer : NULL;
        if (ok && !run->line && checkpoint.step > 0)
            mu_plan_warn(&trainer->plan,
                         "metrics.jsonl does not reach step %" PRId64
                         ", so it will have a gap; earlier rewinds left their lines in "
                         "metrics.abandoned.jsonl",
                         checkpoint.step);
    }
    if (!ok)
        mu_trainer_destroy(trainer);
    mu_checkpoint_close(&checkpoint);
    return ok;
}
