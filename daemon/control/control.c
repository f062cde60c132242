#include "daemon/control/control.h"

#include "base/common.h"
#include "base/json.h"
#include "base/thread.h"
#include "daemon/control/listener.h"
#include "daemon/control/server.h"

#include <string.h>

/* The queue needs a limit, since a request stays in it even if its client disconnects. */
enum { MAX_QUEUED_BYTES = 128 * 1024 };

/* Each JSON value belongs to one thread at a time: they cross as deep copies. */
struct mu_control {
    mu_status_cache *status_cache;
    mu_listener listener;
    pthread_t thread;
    uv_loop_t loop;
    uv_async_t wake;
    mu_server *server;
    json_t *stop_tickets; /* the stops to answer at the close; only the loop's thread uses it */

    pthread_mutex_t mutex; /* guards the fields below */
    mu_pending pending;
    json_t *requests;    /* for the training thread */
    size_t queued_bytes; /* the size of those requests as text */
    json_t *outbox;      /* for the loop: answers and events */
    bool closing;
    mu_error failure;
};

static void await_close(mu_control *control, int64_t ticket)
{
    if (json_array_size(control->stop_tickets) == MU_MAX_CLIENTS)
        json_array_remove(control->stop_tickets, 0); /* the oldest, whose client has been dropped */
    json_array_append_new(control->stop_tickets, json_integer(ticket));
}

static void queue_stop(mu_control *control, int64_t ticket, bool preempt)
{
    await_close(control, ticket);
    pthread_mutex_lock(&control->mutex);
    *(preempt ? &control->pending.preemptions : &control->pending.stops) += 1;
    pthread_mutex_unlock(&control->mutex);
}

static bool queue_request(mu_control *control, int64_t ticket, mu_method method, json_t *params,
                          mu_error *error)
{
    json_t *request = json_pack("{sI si so}", "ticket", (json_int_t)ticket, "method", method,
                                "params", json_deep_copy(params));
    size_t bytes = json_dumpb(request, NULL, 0, JSON_COMPACT);
    pthread_mutex_lock(&control->mutex);
    if (json_array_size(control->requests) == 0)
        control->queued_bytes = 0;
    bool fits = control->queued_bytes + bytes <= MAX_QUEUED_BYTES;
    if (fits) {
        json_array_append_new(control->requests, request);
        control->queued_bytes += bytes;
    }
    pthread_mutex_unlock(&control->mutex);
    if (fits)
        return true;
    json_decref(request);
    return mu_fail(error, MU_BUSY, "%s of commands are waiting already; try again later",
                   mu_text_size(MAX_QUEUED_BYTES).text);
}

static void on_request(void *context, int64_t ticket, mu_method method, json_t *params)
{
    mu_control *control = context;
    mu_params bound = mu_params_bind(method, params);
    mu_error error;
    if (method == MU_METHOD_STATUS)
        mu_server_answer(control->server, ticket, mu_status_cache_read(control->status_cache),
                         NULL);
    else if (method == MU_METHOD_STOP && !bound.if_saved)
        queue_stop(control, ticket, bound.preempt);
    else if (!queue_request(control, ticket, method, params, &error))
        mu_server_answer(control->server, ticket, NULL, &error);
}

static json_t *take_list(mu_control *control, json_t **list)
{
    json_t *empty = json_array();
    pthread_mutex_lock(&control->mutex);
    json_t *taken = *list;
    *list = empty;
    pthread_mutex_unlock(&control->mutex);
    return taken;
}

static void deliver(mu_control *control, const json_t *item)
{
    mu_error error;
    mu_error_set(&error, (mu_code)mu_json_get_integer(item, "code"), "%s",
                 mu_json_get_text(item, "error"));
    if (json_object_get(item, "event"))
        mu_server_publish(control->server, json_incref(json_object_get(item, "event")));
    else if (json_object_get(item, "at_close"))
        await_close(control, mu_json_get_integer(item, "ticket"));
    else
        mu_server_answer(control->server, mu_json_get_integer(item, "ticket"),
                         json_incref(json_object_get(item, "result")), &error);
}

/* The training thread is waiting for this one, so nothing is shared any more. */
static void answer_remaining(mu_control *control)
{
    mu_error refusal;
    mu_code cause = control->failure.code;
    mu_error_set(&refusal, cause ? cause : MU_FAILED, "the daemon is ending%s%s", cause ? ": " : "",
                 control->failure.text);
    for (size_t i = 0; i < json_array_size(control->requests); i++) {
        const json_t *request = json_array_get(control->requests, i);
        int64_t method = mu_json_get_integer(request, "method"),
                ticket = mu_json_get_integer(request, "ticket");
        if (method == MU_METHOD_STOP)
            await_close(control, ticket);
        else
            mu_server_answer(control->server, ticket,
                             method == MU_METHOD_PAUSE ? mu_status_cache_read(control->status_cache)
                                                       : NULL,
                             &refusal);
    }
    for (size_t i = 0; i < json_array_size(control->stop_tickets); i++)
        mu_server_answer(control->server,
                         json_integer_value(json_array_get(control->stop_tickets, i)),
                         control->failure.code ? NULL : mu_status_cache_read(control->status_cache),
                         &control->failure);
}

static void on_wake(uv_async_t *wake)
{
    mu_control *control = wake->data;
    pthread_mutex_lock(&control->mutex);
    bool closing = control->closing;
    pthread_mutex_unlock(&control->mutex);
    json_t *outbox = take_list(control, &control->outbox);
    for (size_t i = 0; i < json_array_size(outbox); i++)
        deliver(control, json_array_get(outbox, i));
    json_decref(outbox);
    if (closing) {
        answer_remaining(control);
        mu_server_close(control->server);
        uv_close((uv_handle_t *)wake, NULL);
    }
}

static void *run_loop(void *context)
{
    uv_run(&((mu_control *)context)->loop, UV_RUN_DEFAULT);
    return NULL;
}

static void destroy(mu_control *control)
{
    mu_listener_close(&control->listener);
    uv_loop_close(&control->loop);
    json_decref(control->stop_tickets);
    json_decref(control->requests);
    json_decref(control->outbox);
    free(control);
}

static bool start(mu_control *control, const char *path, mu_error *error)
{
    int descriptor = mu_listener_open(&control->listener, path, error);
    if (descriptor < 0 ||
        !(control->server = mu_server_open(&control->loop, descriptor, on_request, control, error)))
        return false;
    uv_async_init(&control->loop, &control->wake, on_wake);
    control->wake.data = control;
    int status = mu_thread_start(&control->thread, run_loop, control);
    if (status == 0)
        return true;
    mu_server_close(control->server);
    uv_close((uv_handle_t *)&control->wake, NULL);
    return mu_fail(error, MU_FAILED, "cannot start the socket's thread: %s", strerror(status));
}

mu_control *mu_control_open(const char *path, mu_status_cache *status_cache, mu_error *error)
{
    mu_control *control = mu_allocate(1, sizeof *control, error);
    if (!control)
        return NULL;
    int status = uv_loop_init(&control->loop);
    if (status != 0) {
        mu_error_set(error, MU_FAILED, "cannot create an event loop: %s", uv_strerror(status));
        free(control);
        return NULL;
    }
    pthread_mutex_init(&control->mutex, NULL);
    control->status_cache = status_cache;
    control->stop_tickets = json_array();
    control->requests = json_array();
    control->outbox = json_array();
    if (start(control, path, error))
        return control;
    run_loop(control);
    destroy(control);
    return NULL;
}

void mu_control_close(mu_control *control, const mu_error *failure)
{
    if (!control)
        return;
    mu_listener_close(&control->listener);
    pthread_mutex_lock(&control->mutex);
    control->closing = true;
    if (failure)
        control->failure = *failure;
    uv_async_send(&control->wake); /* within the lock, so before the loop can close the handle */
    pthread_mutex_unlock(&control->mutex);
    pthread_join(control->thread, NULL);
    destroy(control);
}

mu_pending mu_control_pending(mu_control *control)
{
    if (!control)
        return (mu_pending){0};
    pthread_mutex_lock(&control->mutex);
    mu_pending pending = control->pending;
    pending.requests = (int64_t)json_array_size(control->requests);
    for (int64_t i = 0; i < pending.requests; i++) {
        int64_t method =
            mu_json_get_integer(json_array_get(control->requests, (size_t)i), "method");
        pending.urgent +=
            method == MU_METHOD_GET || method == MU_METHOD_STOP || method == MU_METHOD_RELOAD;
    }
    pthread_mutex_unlock(&control->mutex);
    return pending;
}

json_t *mu_control_take(mu_control *control)
{
    return control ? take_list(control, &control->requests) : json_array();
}

static void post(mu_control *control, json_t *item)
{
    if (control) {
        json_t *copy = json_deep_copy(item);
        pthread_mutex_lock(&control->mutex);
        json_array_append_new(control->outbox, copy);
        pthread_mutex_unlock(&control->mutex);
        uv_async_send(&control->wake);
    }
    json_decref(item);
}

void mu_control_answer(mu_control *control, int64_t ticket, json_t *result, const mu_error *error)
{
    post(control, result ? json_pack("{sI so}", "ticket", (json_int_t)ticket, "result", result)
                         : json_pack("{sI si so}", "ticket", (json_int_t)ticket, "code",
                                     error->code, "error", mu_json_text(error->text)));
}

void mu_control_answer_at_close(mu_control *control, int64_t ticket)
{
    post(control, json_pack("{sI sb}", "ticket", (json_int_t)ticket, "at_close", true));
}

void mu_control_publish(mu_control *control, json_t *event)
{
    post(control, json_pack("{so}", "event", event));
}
