#include "engine/state.h"

#include "checkpoint/average.h"
#include "optim/grouping.h"

typedef struct {
    mu_state *state;
    const mu_layout *layout;
    json_t *group_of; /* by the name of a parameter */
    const json_t *afresh;
    mu_dtype dtype, momentum_dtype;
    bool averages;
} listing;

/* NULL for a parameter that is not trained. */
static const mu_algorithm *algorithm_of(const listing *list, int parameter)
{
    return mu_group_algorithm(
        json_object_get(list->group_of, list->layout->parameters[parameter].name));
}

static void add(mu_state *state, mu_state_place place, mu_tensor tensor)
{
    state->places[state->tensors.count] = place;
    state->tensors.items[state->tensors.count++] = tensor;
}

static void add_weights(const listing *list)
{
    for (int i = 0; i < list->layout->parameter_count; i++) {
        const mu_parameter *parameter = &list->layout->parameters[i];
        if (parameter->status != MU_BASE)
            add(list->state, (mu_state_place){i, MU_WEIGHTS},
                (mu_tensor){.name = parameter->name,
                            .rows = parameter->rows,
                            .columns = parameter->columns,
                            .vector = mu_parameter_is_vector(parameter),
                            .buffer.dtype = algorithm_of(list, i) ? MU_FP32 : list->dtype,
                            .unmeasured = true});
    }
    list->state->weight_count = list->state->tensors.count;
}

/* Rank 0 holds the only row, and saves it for all. */
static void add_buffers(const listing *list)
{
    for (int i = 0; i < list->layout->buffer_count; i++) {
        mu_parameter form = mu_model_buffer_form(&list->layout->buffers[i]);
        add(list->state, (mu_state_place){i, MU_BUFFER},
            (mu_tensor){.name = form.name,
                        .rows = form.rows,
                        .columns = form.columns,
                        .buffer.dtype = MU_FP32,
                        .replicated = true});
    }
}

static bool add_averages(const listing *list, mu_error *error)
{
    mu_state *state = list->state;
    for (int i = 0; list->averages && i < state->weight_count; i++) {
        mu_tensor average = state->tensors.items[i];
        int parameter = state->places[i].parameter;
        if (!algorithm_of(list, parameter))
            continue;
        average.name = state->names[state->tensors.count] = mu_average_name(average.name, error);
        if (!average.name)
            return false;
        add(state, (mu_state_place){parameter, MU_AVERAGE}, average);
    }
    return true;
}

/* `trained` is the parameter's index among those that are. */
static bool add_states_of(const listing *list, const mu_parameter *parameter, int trained,
                          mu_state_storage storage, mu_error *error)
{
    mu_state *state = list->state;
    mu_group group;
    bool ok = mu_group_init(&group, json_object_get(list->group_of, parameter->name), error);
    for (int index = 0; ok && index < mu_algorithm_state_count(group.algorithm); index++) {
        const mu_state_spec *spec = &group.algorithm->states[index];
        if (spec->storage != storage || !mu_group_keeps(&group, spec))
            continue;
        char *name = mu_state_tensor_name(spec, parameter, error);
        if (!(ok = name))
            break;
        state->names[state->tensors.count] = name;
        mu_state_dimensions whole = mu_group_state_dimensions(&group, spec, parameter);
        add(state, (mu_state_place){trained, index},
            (mu_tensor){.name = name,
                        .rows = whole.rows,
                        .columns = whole.columns,
                        .vector = whole.vector,
                        .buffer.dtype = mu_state_spec_dtype(spec, list->momentum_dtype),
                        .replicated = storage == MU_REPLICATED,
                        .afresh = json_object_get(list->afresh, name)});
    }
    mu_group_free(&group);
    return ok;
}

static bool add_states(const listing *list, mu_state_storage storage, mu_error *error)
{
    for (int i = 0, trained = 0; i < list->layout->parameter_count; i++) {
        if (algorithm_of(list, i) &&
            !add_states_of(list, &list->layout->parameters[i], trained++, storage, error))
            return false;
    }
    return true;
}

static bool add_all(const listing *list, mu_error *error)
{
    mu_state *state = list->state;
    int64_t count = list->layout->buffer_count;
    for (int i = 0; i < list->layout->parameter_count; i++)
        count += 1 + list->averages +
                 (algorithm_of(list, i) ? mu_algorithm_state_count(algorithm_of(list, i)) : 0);
    if (!(state->tensors.items = mu_allocate(count, sizeof(mu_tensor), error)) ||
        !(state->places = mu_allocate(count, sizeof(mu_state_place), error)) ||
        !(state->names = mu_allocate(count, sizeof(char *), error)))
        return false;
    add_weights(list);
    add_buffers(list);
    /* What may have two bytes per value comes last, so that every tensor is aligned in its file. */
    return add_averages(list, error) && add_states(list, MU_SHARDED, error) &&
           add_states(list, MU_REPLICATED, error) && add_states(list, MU_SHARDED_MOMENTUM, error);
}

bool mu_state_list(mu_state *state, const mu_layout *layout, const mu_plan *plan, int world_size,
                   int rank, mu_error *error)
{
    *state = (mu_state){0};
    listing list = {.state = state,
                    .layout = layout,
                    .group_of = mu_groups_by_parameter(plan->groups),
                    .afresh = plan->afresh,
                    .dtype = plan->settings.train.dtype,
                    .momentum_dtype = plan->settings.momentum_dtype,
                    .averages = plan->settings.tail_average.steps > 0};
    bool ok = add_all(&list, error);
    json_decref(list.group_of);
    for (int i = 0; i < state->tensors.count; i++) {
        mu_tensor *tensor = &state->tensors.items[i];
        tensor->held = mu_range_shard(tensor->rows, world_size, rank);
        bool wide =
            i < state->weight_count || plan->settings.checkpoint.state_dtype == MU_STATE_FP32;
        tensor->stored = wide ? MU_FP32 : tensor->buffer.dtype;
    }
    return ok;
}

void mu_state_free(mu_state *state)
{
    for (int i = 0; i < state->tensors.count; i++)
        free(state->names[i]);
    free(state->names);
    free(state->tensors.items);
    free(state->places);
}

void mu_state_bind(mu_state *state, const mu_weights *weights, const mu_buffers *buffers,
                   const mu_states *optimizer_states)
{
    for (int i = 0; i < state->tensors.count; i++) {
        mu_tensor *tensor = &state->tensors.items[i];
        mu_state_place place = state->places[i];
        if (place.state == MU_WEIGHTS)
            tensor->buffer = weights->shards[place.parameter];
        else if (place.state == MU_AVERAGE)
            tensor->buffer = weights->averages[place.parameter];
        else if (place.state == MU_BUFFER)
            tensor->buffer = mu_buffers_saved(buffers, place.parameter);
        else
            tensor->buffer = optimizer_states->of_shard[place.parameter][place.state];
        if (tensor->replicated)
            tensor->buffer = mu_buffer_at(tensor->buffer, tensor->held.first * tensor->columns);
    }
}
