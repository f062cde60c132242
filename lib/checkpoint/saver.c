#include "checkpoint/saver.h"

#include "base/json.h"
#include "base/thread.h"
#include "checkpoint/checkpoint.h"

static int64_t held_bytes(const mu_tensor *tensor)
{
    return tensor->held.count * tensor->columns * mu_dtype_size(tensor->buffer.dtype);
}

static int64_t snapshot_bytes(const mu_saver *saver)
{
    int64_t bytes = 0;
    for (int i = 0; saver->background && i < saver->tensors->count; i++)
        bytes += held_bytes(&saver->tensors->items[i]);
    return bytes;
}

void mu_saver_take_memory(mu_saver *saver, mu_memory *memory)
{
    saver->copy = saver->background
                      ? mu_memory_take_bytes(memory, MU_MEMORY_SNAPSHOT, snapshot_bytes(saver))
                      : mu_memory_take_bytes(memory, MU_MEMORY_HOST, MU_HASHED_BLOCK);
}

/* Each of the device's workers copies an equal part of the bytes. */
static void copy_part(mu_device *device, void *context, int64_t index, int worker)
{
    const mu_saver *saver = context;
    mu_range part = mu_range_shard(snapshot_bytes(saver), saver->tensors->device->workers, index),
             place = {0};
    for (int i = 0; i < saver->tensors->count; i++, place.first += place.count) {
        const mu_tensor *tensor = &saver->tensors->items[i];
        place.count = held_bytes(tensor);
        mu_range bytes = mu_range_overlap(place, part);
        if (bytes.count > 0)
            device->ops->snapshot(device, saver->copy + bytes.first,
                                  (char *)tensor->buffer.data + (bytes.first - place.first),
                                  bytes.count);
    }
}

static void take_snapshot(mu_saver *saver)
{
    mu_device *device = saver->tensors->device;
    device->ops->for_each(device, device->workers, device->workers, copy_part, saver);
}

static const void *fetch(void *context, int index, mu_range elements, mu_error *error)
{
    mu_saver *saver = context;
    mu_buffer buffer = mu_buffer_at(saver->tensors->items[index].buffer, elements.first);
    int64_t bytes = elements.count * mu_dtype_size(buffer.dtype);
    if (saver->background) {
        saver->next += bytes;
        return saver->next - bytes;
    }
    mu_device *device = saver->tensors->device;
    device->ops->download(device, saver->copy, buffer.data, bytes);
    return device->ops->finish(device, error) ? saver->copy : NULL;
}

static mu_text name_of(const mu_saver *saver)
{
    return mu_catalog_name(saver->request.sequence, saver->request.step);
}

static mu_text file_name(int rank)
{
    return mu_text_of("rank-%05d.safetensors", rank);
}

static bool write_file(mu_saver *saver, mu_error *error)
{
    mu_path folder = mu_store_staged(saver->store, name_of(saver).text);
    saver->next = saver->copy;
    return mu_store_begin(saver->store, name_of(saver).text, error) &&
           mu_tensors_write(saver->store->fs,
                            mu_path_from(folder.text, file_name(saver->comm->rank).text).text,
                            saver->tensors, fetch, saver, &saver->written, error);
}

static void clean_up(mu_saver *saver)
{
    mu_error *failure = &saver->result.failure, cause;
    mu_text removed;
    mu_store_discard(saver->store, name_of(saver).text);
    /* To a writer that was replaced halfway, its folder just seems to be gone. */
    if (!mu_store_check_owner(saver->store, &cause) && cause.code == MU_BUSY)
        *failure = cause;
    saver->made_room = failure->code == MU_NO_ROOM &&
                       mu_store_make_room(saver->store, &saver->request.retention, &removed);
    if (saver->made_room)
        mu_error_set(&saver->result.warning, MU_NO_ROOM,
                     "the disk or the quota was full, so %s was pruned and the save was repeated",
                     removed.text);
}

/* One pinned checkpoint of a milestone is enough, however often its step is saved. */
static bool is_to_be_pinned(const mu_saver *saver)
{
    const mu_save_request *request = &saver->request;
    if (request->pin || !request->is_milestone)
        return request->pin;
    mu_catalog catalog;
    mu_catalog_read(&catalog, saver->store->run_dir.text, &(mu_error){0});
    bool pinned = false;
    /* Only the newest count: one from before a rewind belongs to abandoned steps. */
    for (int i = 0; i < catalog.count && catalog.entries[i].step == request->step; i++)
        pinned |= !catalog.entries[i].set_aside && mu_catalog_pinned(&catalog, i);
    mu_catalog_free(&catalog);
    return !pinned;
}

/* On rank 0. After a failure in either phase, this only clears up. */
static void commit(mu_saver *saver)
{
    const mu_save_request *request = &saver->request;
    mu_error *failure = &saver->result.failure, *warning = &saver->result.warning, cause;
    mu_text name = name_of(saver);
    if (failure->code == MU_OK) {
        request->before_commit(request->context, warning);
        if (!mu_store_commit(saver->store, name.text, request->manifest, is_to_be_pinned(saver),
                             &cause))
            *failure = cause;
    }
    if (failure->code != MU_OK) {
        clean_up(saver);
        return;
    }
    if (!mu_store_link_latest(saver->store, name.text, &cause))
        *warning = cause;
    if (!mu_store_prune(saver->store, &request->retention, &cause))
        *warning = cause;
}

static void *work(void *context)
{
    mu_saver *saver = context;
    mu_error error;
    if (saver->phase == MU_SAVE_COMMITTING)
        commit(saver);
    else if (!write_file(saver, &error))
        saver->result.failure = error;
    atomic_store(&saver->working, false);
    return NULL;
}

/* If no thread can be started, the caller does the work: slower, and just as safe. */
static void start_work(mu_saver *saver)
{
    atomic_store(&saver->working, true);
    saver->threaded = saver->background && mu_thread_start(&saver->thread, work, saver) == 0;
    if (!saver->threaded)
        work(saver);
}

void mu_saver_await_writer(mu_saver *saver)
{
    if (saver->threaded)
        pthread_join(saver->thread, NULL);
    saver->threaded = false;
}

bool mu_saver_await_writer_briefly(mu_saver *saver)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec++;
    if (saver->threaded && pthread_timedjoin_np(saver->thread, NULL, &until) == 0)
        saver->threaded = false;
    return !saver->threaded;
}

static void *touch_snapshot(void *context)
{
    enum { PAGE = 4096 };
    const mu_saver *saver = context;
    for (int64_t at = 0, bytes = snapshot_bytes(saver); at < bytes; at += PAGE)
        saver->copy[at] = 0;
    return NULL;
}

void mu_saver_prepare(mu_saver *saver)
{
    saver->threaded = mu_thread_start(&saver->thread, touch_snapshot, saver) == 0;
}

static void begin_writing(mu_saver *saver)
{
    mu_device *device = saver->tensors->device;
    saver->phase = MU_SAVE_WRITING;
    if (!saver->background || device->ops->finish_snapshots(device, &saver->result.failure))
        start_work(saver);
}

void mu_saver_begin(mu_saver *saver, mu_save_request request)
{
    saver->began = mu_now();
    mu_saver_await_writer(saver);
    saver->request = request;
    saver->cancelled.code = MU_OK;
    saver->phase = MU_SAVE_COPYING;
    saver->result = (mu_save_result){.step = request.step,
                                     .path = mu_store_committed(saver->store, name_of(saver).text)};
    if (saver->background)
        take_snapshot(saver);
    if (!saver->background || saver->tensors->device->is_host)
        begin_writing(saver);
    saver->result.stall = mu_now() - saver->began;
}

void mu_saver_cancel(mu_saver *saver, const mu_error *cause)
{
    saver->cancelled = *cause;
}

bool mu_saver_working(const mu_saver *saver)
{
    if (saver->phase == MU_SAVE_COPYING)
        return !saver->tensors->device->ops->snapshots_done(saver->tensors->device);
    return atomic_load(&saver->working);
}

/* A new object: the request's manifest, with what the saver knows. */
static json_t *complete_manifest(const mu_saver *saver, const mu_save_request *request,
                                 json_t *files)
{
    json_t *entries = json_object();
    for (int i = 0; i < saver->tensors->count; i++) {
        const mu_tensor *tensor = &saver->tensors->items[i];
        json_object_set_new(entries, tensor->name,
                            mu_shape_json((mu_shape){.dtype = tensor->stored,
                                                     .rows = tensor->rows,
                                                     .columns = tensor->columns,
                                                     .vector = tensor->vector}));
    }
    json_t *manifest =
        json_pack("{si sI sI si}", "format", MU_FORMAT, "sequence", (json_int_t)request->sequence,
                  "step", (json_int_t)request->step, "world_size", saver->comm->world_size);
    json_object_update(manifest, request->manifest);
    json_object_set(manifest, "files", files);
    json_object_set_new(manifest, "tensors", entries);
    return manifest;
}

static json_t *describe_file(int rank, mu_written written)
{
    return json_pack("{ss sI ss}", "name", file_name(rank).text, "size", (json_int_t)written.size,
                     "header_xxh3", written.header_hash.text);
}

bool mu_saver_check(const mu_saver *saver, json_t *manifest, mu_error *error)
{
    json_t *files = json_array();
    for (int rank = 0; rank < saver->comm->world_size; rank++)
        json_array_append_new(files,
                              describe_file(rank, (mu_written){INT64_MAX, mu_hash_of("", 0)}));
    json_t *whole = complete_manifest(saver, &(mu_save_request){.manifest = manifest}, files);
    char *text = mu_manifest_format(whole, error);
    bool ok = text;
    free(text);
    json_decref(whole);
    json_decref(files);
    return ok;
}

static void gather_files(mu_saver *saver)
{
    json_t *mine = describe_file(saver->comm->rank, saver->written);
    json_t *files = mu_comm_all_gather_json(saver->comm, mine, &saver->result.failure);
    if (files && saver->comm->rank == 0) {
        json_t *whole = complete_manifest(saver, &saver->request, files);
        json_decref(saver->request.manifest);
        saver->request.manifest = whole;
    }
    json_decref(files);
    json_decref(mine);
}

/* After a failure, if rank 0 has made room. */
static bool write_again(mu_saver *saver)
{
    int64_t again = saver->made_room;
    mu_comm_all_reduce(saver->comm, &again, sizeof again);
    saver->made_room = false;
    if (!again || saver->comm->failure.code != MU_OK)
        return false;
    saver->result.failure.code = MU_OK;
    saver->phase = MU_SAVE_WRITING;
    start_work(saver);
    return true;
}

bool mu_saver_advance(mu_saver *saver)
{
    if (saver->phase == MU_SAVE_COPYING) {
        begin_writing(saver);
        return false;
    }
    mu_saver_await_writer(saver);
    mu_error *failure = &saver->result.failure;
    if (saver->phase == MU_SAVE_WRITING && saver->cancelled.code != MU_OK)
        *failure = saver->cancelled;
    bool ok = mu_comm_agree(saver->comm, failure->code == MU_OK, failure);
    if (saver->phase == MU_SAVE_COMMITTING) {
        if (!ok && write_again(saver))
            return false;
        /* A full disk, or a key that a bucket no longer takes, may pass like any other fault. */
        if (failure->code == MU_NO_ROOM || failure->code == MU_CONFIG)
            failure->code = MU_IO;
        saver->result.seconds = mu_now() - saver->began;
        mu_saver_free(saver);
        return true;
    }
    if (ok)
        gather_files(saver);
    saver->phase = MU_SAVE_COMMITTING;
    if (saver->comm->rank == 0)
        start_work(saver);
    return false;
}

void mu_saver_free(mu_saver *saver)
{
    mu_saver_await_writer(saver);
    json_decref(saver->request.manifest);
    saver->request.manifest = NULL;
    saver->phase = MU_SAVE_IDLE;
}
