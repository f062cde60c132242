#include "storage/s3_upload.h"

#include "base/thread.h"
#include "storage/s3_listing.h"
#include "storage/xml.h"

#include <errno.h>

enum { MIN_PART = 8 << 20, MAX_PARTS = 10000, ABORT_SECONDS = 2 };

static mu_range bytes_of(const mu_s3_writer *w, int64_t index)
{
    return mu_range_piece(w->base.size, w->part_size, index);
}

static bool put_part(mu_s3_writer *w, const mu_storage *storage, int64_t index, const char *data,
                     mu_error *error)
{
    mu_text number = mu_text_of("%" PRId64, index + 1);
    mu_s3_request request = {
        .action = "write",
        .location = w->base.location.text,
        .method = "PUT",
        .query = {{"partNumber", w->upload_id ? number.text : NULL}, {"uploadId", w->upload_id}},
        .body = data,
        .body_size = bytes_of(w, index).count,
        .missing = MU_IO,
    };
    mu_s3_reply reply;
    if (!mu_s3_send(storage, &request, &reply, error))
        return false;
    w->etags[index] = mu_text_of("%s", reply.http.etag);
    mu_s3_reply_free(&reply);
    return true;
}

static void *send_part(void *context)
{
    mu_s3_part *part = context;
    mu_s3_writer *w = part->writer;
    mu_storage storage = w->base.storage;
    storage.cancel = &w->stop;
    if (!put_part(w, &storage, part->index, part->buffer, &part->failure))
        w->stop = true;
    return NULL;
}

static void await_part(mu_s3_writer *w, mu_s3_part *part)
{
    const atomic_bool *cancel = w->base.storage.cancel;
    while (part->under_way) {
        if (cancel && *cancel)
            w->stop = true;
        double soon = mu_wall_time() + 0.05;
        struct timespec limit = {(time_t)soon, (long)((soon - (double)(time_t)soon) * 1e9)};
        part->under_way = pthread_timedjoin_np(part->thread, NULL, &limit) == ETIMEDOUT;
    }
}

/* Fails with the error of the part that stopped the others. */
static bool await_all(mu_s3_writer *w, mu_error *error)
{
    mu_error cause = {0};
    for (mu_s3_part *part = w->parts; part < w->parts + MU_S3_PARTS_AT_ONCE; part++) {
        await_part(w, part);
        if (part->failure.code && (!cause.code || cause.code == MU_INTERRUPTED))
            cause = part->failure;
    }
    if (cause.code)
        *error = cause;
    return !cause.code;
}

/* The buffer in which that part is put together, once the part that it held has been sent. */
static char *buffer_of(mu_s3_writer *w, int64_t index, mu_error *error)
{
    mu_s3_part *part = &w->parts[index % MU_S3_PARTS_AT_ONCE];
    await_part(w, part);
    if (w->stop && !await_all(w, error))
        return NULL;
    if (!part->buffer)
        part->buffer = mu_allocate(w->part_size, 1, error);
    return part->buffer;
}

static bool start_part(mu_s3_writer *w, int64_t index, mu_error *error)
{
    mu_s3_part *part = &w->parts[index % MU_S3_PARTS_AT_ONCE];
    part->writer = w;
    part->index = index;
    part->under_way = !(errno = mu_thread_start(&part->thread, send_part, part));
    return part->under_way || mu_fail_errno(error, MU_IO, "cannot start a thread for an upload");
}

static bool start_upload(mu_s3_writer *w, mu_error *error)
{
    mu_s3_request request = {.action = "write",
                             .location = w->base.location.text,
                             .method = "POST",
                             .query = {{"uploads", ""}},
                             .root = "InitiateMultipartUploadResult",
                             .missing = MU_CONFIG};
    mu_s3_reply reply;
    if (!mu_s3_send(&w->base.storage, &request, &reply, error))
        return false;
    w->upload_id = strdup(mu_xml_text(reply.xml, "UploadId"));
    mu_s3_reply_free(&reply);
    return w->upload_id || mu_fail(error, MU_FAILED, "out of memory for an upload");
}

static void release(mu_s3_writer *w)
{
    for (int i = 0; i < MU_S3_PARTS_AT_ONCE; i++)
        free(w->parts[i].buffer);
    free(w->front);
    free(w->etags);
    free(w->upload_id);
}

bool mu_s3_begin(mu_writer *writer, mu_error *error)
{
    mu_s3_writer *w = (mu_s3_writer *)writer;
    w->part_size = mu_max(MIN_PART, mu_round_up(mu_divide_up(writer->size, MAX_PARTS), MU_MIB));
    w->part_count = mu_max(1, mu_divide_up(writer->size, w->part_size));
    w->front_size = mu_min(writer->size, mu_round_up(mu_max(writer->head_size, 1), w->part_size));
    bool ok = (w->front = mu_allocate(w->front_size, 1, error)) &&
              (w->etags = mu_allocate(w->part_count, sizeof *w->etags, error)) &&
              (w->part_count == 1 || start_upload(w, error));
    if (!ok)
        release(w);
    return ok;
}

bool mu_s3_append(mu_writer *writer, const void *data, int64_t size, mu_error *error)
{
    mu_s3_writer *w = (mu_s3_writer *)writer;
    mu_range all = {writer->position, size};
    for (int64_t at = all.first; at < all.first + size;) {
        int64_t index = at / w->part_size;
        mu_range part = bytes_of(w, index), piece = mu_range_overlap(all, part);
        bool kept_back = at < w->front_size;
        char *buffer = kept_back ? w->front + part.first : buffer_of(w, index, error);
        if (!buffer)
            return false;
        memcpy(buffer + (at - part.first), (const char *)data + (at - all.first),
               (size_t)piece.count);
        at += piece.count;
        if (!kept_back && at == part.first + part.count && !start_part(w, index, error))
            return false;
    }
    return true;
}

/* The body of the request that completes the upload, for free(). */
static char *list_parts(const mu_s3_writer *w, size_t *size)
{
    char *text = NULL;
    FILE *xml = open_memstream(&text, size);
    if (!xml)
        return NULL;
    fputs("<CompleteMultipartUpload>", xml);
    for (int64_t i = 0; i < w->part_count; i++) {
        fprintf(xml, "<Part><PartNumber>%" PRId64 "</PartNumber><ETag>", i + 1);
        for (const char *c = w->etags[i].text; *c; c++)
            fprintf(xml, strchr("&<>", *c) ? "&#%d;" : "%c", *c);
        fputs("</ETag></Part>", xml);
    }
    fputs("</CompleteMultipartUpload>", xml);
    if (fclose(xml) == 0)
        return text;
    free(text);
    return NULL;
}

/* Whether the object has our size and begins with our bytes, among which are the checksums. */
static bool is_stored(const mu_s3_writer *w)
{
    mu_s3_request request = {.action = "read",
                             .location = w->base.location.text,
                             .range = {0, w->front_size},
                             .limit = w->front_size,
                             .missing = MU_IO};
    mu_s3_reply reply;
    if (!mu_s3_send(&w->base.storage, &request, &reply, &(mu_error){0}))
        return false;
    bool same = reply.http.total_size == w->base.size && reply.http.size == w->front_size &&
                memcmp(reply.http.body, w->front, (size_t)w->front_size) == 0;
    mu_s3_reply_free(&reply);
    return same;
}

/* An upload that the store no longer knows was aborted, or completed by a try whose reply was lost.
 */
static bool complete(const mu_s3_writer *w, mu_error *error)
{
    size_t size;
    char *parts = list_parts(w, &size);
    if (!parts)
        return mu_fail(error, MU_FAILED, "out of memory for an upload");
    mu_s3_request request = {.action = "write",
                             .location = w->base.location.text,
                             .method = "POST",
                             .query = {{"uploadId", w->upload_id}},
                             .body = parts,
                             .body_size = (int64_t)size,
                             .root = "CompleteMultipartUploadResult"};
    mu_s3_reply reply;
    bool ok = mu_s3_send(&w->base.storage, &request, &reply, error);
    free(parts);
    if (!ok)
        return false;
    ok = reply.xml || is_stored(w) ||
         mu_fail(error, MU_IO, "cannot write %s: its upload was aborted", request.location);
    mu_s3_reply_free(&reply);
    return ok;
}

bool mu_s3_finish(mu_writer *writer, const void *head, mu_error *error)
{
    mu_s3_writer *w = (mu_s3_writer *)writer;
    if (writer->head_size > 0)
        memcpy(w->front, head, (size_t)writer->head_size);
    bool ok = true;
    for (int64_t i = 0; ok && i * w->part_size < mu_max(w->front_size, 1); i++)
        ok = put_part(w, &writer->storage, i, w->front + i * w->part_size, error);
    ok = ok && await_all(w, error) && (!w->upload_id || complete(w, error));
    if (ok)
        release(w);
    else
        mu_s3_abandon(writer);
    return ok;
}

static bool abort_upload(const mu_storage *storage, const char *location, const char *upload_id,
                         mu_error *error)
{
    mu_s3_request request = {.action = "abort an upload to",
                             .location = location,
                             .method = "DELETE",
                             .query = {{"uploadId", upload_id}}};
    return mu_s3_send(storage, &request, NULL, error);
}

/* If the store does not answer soon, the upload is left to mu_s3_abort_uploads. */
void mu_s3_abandon(mu_writer *writer)
{
    mu_s3_writer *w = (mu_s3_writer *)writer;
    w->stop = true;
    await_all(w, &(mu_error){0});
    if (w->upload_id)
        abort_upload(&(mu_storage){.timeout = ABORT_SECONDS, .is_chore = true},
                     writer->location.text, w->upload_id, &(mu_error){0});
    release(w);
}

bool mu_s3_abort_uploads(const mu_storage *storage, const char *folder, mu_upload_filter *filter,
                         void *context, mu_error *error)
{
    mu_s3_pages pages;
    bool ok = mu_s3_pages_begin(&pages, storage, MU_S3_UPLOADS, folder, "", error);
    while (ok && !pages.done && (ok = mu_s3_pages_next(&pages, error))) {
        const json_t *uploads = json_object_get(pages.page, "Upload");
        for (size_t i = 0; ok && i < json_array_size(uploads); i++) {
            const json_t *upload = json_array_get(uploads, i);
            const char *name = mu_s3_pages_name(&pages, mu_xml_text(upload, "Key"));
            mu_path location = mu_path_of("%s/%s", pages.folder.text, name ? name : "");
            if (name && (!filter || filter(context, location.text)))
                ok = abort_upload(storage, location.text, mu_xml_text(upload, "UploadId"), error);
        }
    }
    mu_s3_pages_end(&pages);
    return ok;
}
