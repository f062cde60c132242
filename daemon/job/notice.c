#include "daemon/job/notice.h"

#include "base/json.h"
#include "base/path.h"
#include "base/text.h"
#include "base/thread.h"
#include "daemon/process/log.h"
#include "storage/http.h"

#include <pthread.h>
#include <semaphore.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

enum { HTTP_OK = 200, HTTP_NOT_FOUND = 404 };

typedef struct cloud cloud;

struct mu_notice_watcher {
    const cloud *cloud;
    mu_path url;
    mu_path token; /* AWS's, or empty */
    mu_text name;  /* of this VM on Azure, or empty */
    mu_notice_handler *handler;
    void *context;
    pthread_t thread;
    atomic_bool stopping;
    sem_t wake;
};

struct cloud {
    const char *title, *url;
    double timeout; /* in seconds */
    /* Fails if the service gave no usable answer. */
    bool (*poll)(mu_notice_watcher *watcher, bool *due, mu_error *error);
};

/* Succeeds only with the status 200. The caller frees the reply in any case. */
static bool ask(mu_notice_watcher *watcher, const char *method, const char *path,
                const char *header, mu_http_reply *reply, mu_error *error)
{
    mu_path url = mu_path_of("%s%s", watcher->url.text, path);
    mu_http_request request = {.method = method,
                               .url = url.text,
                               .headers = (const char *const[]){header, NULL},
                               .timeout = watcher->cloud->timeout,
                               .cancel = &watcher->stopping};
    *reply = (mu_http_reply){0};
    return mu_http_send(&request, reply, error) &&
           (reply->status == HTTP_OK ||
            mu_fail(error, MU_IO, "%s answers with status %d", url.text, reply->status));
}

static int first_line_length(const char *text)
{
    return (int)strcspn(text, "\r\n");
}

static bool fetch_aws_token(mu_notice_watcher *watcher, mu_error *error)
{
    mu_http_reply reply;
    bool ok = ask(watcher, "PUT", "/latest/api/token",
                  "X-aws-ec2-metadata-token-ttl-seconds: 21600", &reply, error);
    if (ok)
        watcher->token = mu_path_of("%.*s", first_line_length(reply.body), reply.body);
    mu_http_reply_free(&reply);
    return ok;
}

static bool ask_aws(mu_notice_watcher *watcher, bool *due, mu_error *error)
{
    mu_http_reply reply;
    *due = ask(watcher, "GET", "/latest/meta-data/spot/instance-action",
               mu_path_of("X-aws-ec2-metadata-token: %s", watcher->token.text).text, &reply, error);
    bool ok = *due || reply.status == HTTP_NOT_FOUND;
    mu_http_reply_free(&reply);
    return ok;
}

/* A token expires, so a failure is tried again with a new one. */
static bool poll_aws(mu_notice_watcher *watcher, bool *due, mu_error *error)
{
    return (watcher->token.text[0] && ask_aws(watcher, due, error)) ||
           (fetch_aws_token(watcher, error) && ask_aws(watcher, due, error));
}

static bool poll_gcp(mu_notice_watcher *watcher, bool *due, mu_error *error)
{
    mu_http_reply reply;
    bool ok = ask(watcher, "GET", "/computeMetadata/v1/instance/preempted",
                  "Metadata-Flavor: Google", &reply, error);
    *due = ok && strncmp(reply.body, "TRUE", strlen("TRUE")) == 0;
    mu_http_reply_free(&reply);
    return ok;
}

/* A VM's name is usually its host name, but not in a scale set. */
static bool is_this_azure_vm(mu_notice_watcher *watcher, const char *resource)
{
    mu_http_reply reply = {0};
    if (!watcher->name.text[0] &&
        ask(watcher, "GET", "/metadata/instance/compute/name?api-version=2021-02-01&format=text",
            "Metadata: true", &reply, &(mu_error){0}))
        watcher->name = mu_text_of("%.*s", first_line_length(reply.body), reply.body);
    mu_http_reply_free(&reply);
    mu_text name = watcher->name;
    if (!name.text[0])
        gethostname(name.text, sizeof name.text - 1);
    return resource && strcasecmp(resource, name.text) == 0;
}

/* A VM also sees its neighbours' events, and events such as Freeze, which it survives. */
static bool evicts_this_azure_vm(mu_notice_watcher *watcher, const json_t *event)
{
    const char *type = mu_json_get_text(event, "EventType");
    if (strcmp(type, "Preempt") != 0 && strcmp(type, "Terminate") != 0)
        return false;
    const json_t *resources = json_object_get(event, "Resources");
    for (size_t i = 0; i < json_array_size(resources); i++) {
        if (is_this_azure_vm(watcher, json_string_value(json_array_get(resources, i))))
            return true;
    }
    return false;
}

static bool poll_azure(mu_notice_watcher *watcher, bool *due, mu_error *error)
{
    mu_http_reply reply;
    bool ok = ask(watcher, "GET", "/metadata/scheduledevents?api-version=2020-07-01",
                  "Metadata: true", &reply, error);
    json_t *answer = ok ? json_loads(reply.body, 0, NULL) : NULL;
    const json_t *events = json_object_get(answer, "Events");
    ok = ok && (json_is_array(events) || mu_fail(error, MU_IO, "its answer has no list of events"));
    for (size_t i = 0; i < json_array_size(events); i++)
        *due = *due || evicts_this_azure_vm(watcher, json_array_get(events, i));
    json_decref(answer);
    mu_http_reply_free(&reply);
    return ok;
}

static const cloud clouds[] = {
    [MU_NOTICE_AWS] = {"AWS", "http://169.254.169.254", 5, poll_aws},
    [MU_NOTICE_GCP] = {"GCP", "http://metadata.google.internal", 5, poll_gcp},
    /* Its first answer may take two minutes. */
    [MU_NOTICE_AZURE] = {"Azure", "http://169.254.169.254", 150, poll_azure},
};

static void sleep_a_second(mu_notice_watcher *watcher)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec++;
    sem_clockwait(&watcher->wake, CLOCK_MONOTONIC, &until);
}

static void *watch(void *argument)
{
    mu_notice_watcher *watcher = argument;
    const char *title = watcher->cloud->title;
    for (bool answered = true;; sleep_a_second(watcher)) {
        mu_error error;
        bool due = false, answers = watcher->cloud->poll(watcher, &due, &error);
        if (atomic_load(&watcher->stopping))
            return NULL;
        if (due)
            break;
        if (answered && !answers)
            mu_log(MU_LOG_WARNING, "cannot watch for %s's preemption notice: %s", title,
                   error.text);
        else if (answers && !answered)
            mu_log(MU_LOG_INFO, "watching for %s's preemption notice again", title);
        answered = answers;
    }
    watcher->handler(watcher->context, mu_text_of("%s has given a preemption notice", title).text);
    return NULL;
}

static mu_path base_url(const cloud *provider, const char *given)
{
    const char *url = given ? given : provider->url;
    size_t length = strlen(url);
    return mu_path_of("%.*s", (int)(url[length - 1] == '/' ? length - 1 : length), url);
}

bool mu_notice_watch(mu_notice_watcher **result, const mu_settings *settings,
                     mu_notice_handler *handler, void *context, mu_error *error)
{
    *result = NULL;
    if (settings->preemption.notice == MU_NOTICE_OFF)
        return true;
    mu_notice_watcher *watcher = mu_allocate(1, sizeof *watcher, error);
    if (!watcher)
        return false;
    watcher->cloud = &clouds[settings->preemption.notice];
    watcher->url = base_url(watcher->cloud, settings->preemption.url);
    watcher->handler = handler;
    watcher->context = context;
    sem_init(&watcher->wake, 0, 0);
    int cause = mu_thread_start(&watcher->thread, watch, watcher);
    if (cause != 0) {
        free(watcher);
        return mu_fail(error, MU_FAILED, "cannot start a thread: %s", strerror(cause));
    }
    *result = watcher;
    return true;
}

void mu_notice_stop(mu_notice_watcher *watcher)
{
    if (!watcher)
        return;
    atomic_store(&watcher->stopping, true);
    sem_post(&watcher->wake);
    pthread_join(watcher->thread, NULL);
    sem_destroy(&watcher->wake);
    free(watcher);
}
