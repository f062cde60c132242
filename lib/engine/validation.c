#include "engine/validation.h"

#include "base/c_locale.h"
#include "base/json.h"

#include <math.h>

/* Takes a validation further by as many rounds as a training step has, or up to `end`. */
static mu_outcome validate_more(mu_trainer *trainer, mu_data *data, mu_continue_hook hook,
                                int64_t end, mu_validation *progress, mu_error *error)
{
    mu_comm *comm = trainer->sharding.comm;
    int64_t rounds, per_round = comm->world_size * trainer->plan.settings.train.micro_batch_size;
    mu_batch batch = {
        .data = data,
        .prefetcher = &trainer->val_data,
        .positions = {progress->samples, mu_rounds_count(trainer->gradients.rounds) * per_round},
        .end = end,
        .start = progress->loss};
    mu_outcome outcome = mu_batch_queue(trainer, &batch, hook, &rounds, error);
    if (outcome == MU_BROKEN || !mu_trainer_finish(trainer, error))
        return MU_BROKEN;
    mu_validation all = {.loss = *trainer->host_loss, .ignored = trainer->ignored};
    mu_comm_all_reduce(comm, &all, sizeof all);
    if (!mu_comm_agree(comm, true, error))
        return MU_BROKEN;
    *progress = (mu_validation){.samples = mu_min(progress->samples + rounds * per_round, end),
                                .loss = all.loss,
                                .ignored = progress->ignored + all.ignored};
    return outcome;
}

mu_outcome mu_validate(mu_trainer *trainer, mu_data *data, mu_continue_hook hook,
                       mu_validation *progress, mu_mean_loss *loss, mu_error *error)
{
    int64_t limit = trainer->plan.settings.train.eval_samples;
    int64_t samples = limit ? mu_min(limit, mu_data_size(data)) : mu_data_size(data);
    if (progress->samples >= samples)
        *progress = (mu_validation){0};
    mu_weights_select(&trainer->weights, MU_AVERAGED_WEIGHTS);
    for (;;) {
        mu_outcome outcome = validate_more(trainer, data, hook, samples, progress, error);
        if (outcome != MU_DONE)
            return outcome;
        if (progress->samples == samples)
            break;
        if (!hook.should_continue(hook.context))
            return MU_ABANDONED;
    }
    int64_t count = samples * trainer->layers->losses_per_sample - progress->ignored;
    *loss = (mu_mean_loss){mu_sum_value(&progress->loss) / (double)mu_max(count, 1), count};
    *progress = (mu_validation){0};
    if (count > 0)
        return MU_DONE;
    mu_error_set(error, MU_DATA, "data.val has no trained token in the samples that are validated");
    return MU_BROKEN;
}

static mu_hash hash_basis(const mu_trainer *trainer, const mu_situation *situation,
                          const mu_data *data)
{
    MU_USE_C_LOCALE();
    const mu_plan *plan = &trainer->plan;
    const mu_settings *settings = &plan->settings;
    json_t *basis =
        json_pack("[O o o s s I I]", trainer->config->model_values, mu_data_record(data, 0),
                  mu_data_record_files(data), mu_plan_arithmetic(plan, situation).text,
                  mu_device_class(situation->device), (json_int_t)settings->data.seq_len,
                  (json_int_t)settings->train.eval_samples);
    for (const mu_key *key = mu_setting_keys; key->name; key++) {
        if (key->rule == MU_RULE_BITS)
            json_array_append(basis, json_object_get(plan->values, key->name));
    }
    if (settings->tail_average.steps) /* what is frozen loses its average */
        json_array_append(basis, settings->train.freeze);
    char *text = json_dumps(basis, JSON_COMPACT);
    mu_hash hash = text ? mu_hash_of(text, (int64_t)strlen(text)) : (mu_hash){""};
    free(text);
    json_decref(basis);
    return hash;
}

void mu_validation_rebase(mu_partial_validation *validation, const mu_trainer *trainer,
                          const mu_situation *situation, const mu_data *data)
{
    const mu_plan *plan = &trainer->plan;
    mu_hash basis = hash_basis(trainer, situation, data);
    int64_t done = validation->progress.samples, limit = plan->settings.train.eval_samples;
    /* Only an edited manifest has a count that no validation can have stopped at. */
    bool possible = done % plan->settings.train.micro_batch_size == 0 &&
                    done < mu_data_size(data) && (!limit || done < limit);
    if (!possible || strcmp(basis.text, validation->basis.text) != 0)
        *validation = (mu_partial_validation){.basis = basis};
}

json_t *mu_validation_record(const mu_partial_validation *validation)
{
    double terms[MU_SUM_DIGITS];
    json_t *list = json_array();
    for (int i = 0, count = mu_sum_terms(&validation->progress.loss, terms); i < count; i++)
        json_array_append_new(list, mu_json_number(terms[i]));
    int64_t ignored = validation->progress.ignored;
    return json_pack("{sI so so* ss}", "samples", (json_int_t)validation->progress.samples,
                     "loss_terms", list, "ignored", ignored ? json_integer(ignored) : NULL, "basis",
                     validation->basis.text);
}

mu_partial_validation mu_validation_read(const json_t *record)
{
    mu_partial_validation validation = {0};
    const json_t *terms = json_object_get(record, "loss_terms");
    if (!mu_json_get_count(record, "samples", INT64_MAX, &validation.progress.samples) ||
        (json_object_get(record, "ignored") &&
         !mu_json_get_count(record, "ignored", INT64_MAX / 2, &validation.progress.ignored)) ||
        !json_is_array(terms))
        return (mu_partial_validation){0};
    for (size_t i = 0; i < json_array_size(terms); i++) {
        const json_t *term = json_array_get(terms, i);
        mu_sum_add(&validation.progress.loss, json_is_number(term) ? json_number_value(term) : NAN);
    }
    snprintf(validation.basis.text, sizeof validation.basis.text, "%s",
             mu_json_get_text(record, "basis"));
    return validation;
}
