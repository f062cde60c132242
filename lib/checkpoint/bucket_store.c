#include "checkpoint/bucket_store.h"

#include "base/json.h"
#include "base/thread.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/heartbeat.h"
#include "checkpoint/waste.h"
#include "storage/lookup.h"

#include <pthread.h>
#include <string.h>

#define SET_ASIDE_TEXT "The checkpoint is damaged. Remove this file once it is repaired.\n"

enum {
    RESERVED_SEQUENCES = 100, /* renewed when half are used */
    MAX_RACES = 8,            /* for the next number, before the run counts as busy */
};

typedef struct {
    mu_heartbeat *heartbeat;
    int64_t begun; /* the highest sequence number that a rank may have uploaded under */
    mu_commit_record claim;
    pthread_t cleaner;
    bool cleaning;
} bucket_hold;

static mu_path checkpoint_path(const mu_store *store, const char *name)
{
    return mu_path_from(mu_path_from(store->run_dir.text, MU_CHECKPOINTS).text, name);
}

static int64_t sequence_of(const char *name)
{
    mu_catalog_entry entry = {0};
    mu_catalog_parse_name(name, &entry);
    return entry.sequence;
}

/* Records. */

/* The newest record, if the run is still ours. Free it even if this fails. */
static bool read_own_record(const mu_store *store, const mu_storage *storage,
                            mu_commit_record *record, mu_error *error)
{
    const char *run_dir = store->run_dir.text;
    if (!mu_commit_log_read(storage, run_dir, record, error))
        return false;
    if (record->number == 0)
        return mu_fail(error, MU_IO, "the records in %s/" MU_COMMITS " are gone", run_dir);
    return (!record->released && strcmp(record->owner.token, store->token) == 0) ||
           mu_owner_fail_busy(record->released ? &(mu_owner){0} : &record->owner, run_dir,
                              "was taken over by", error);
}

/* Lists the checkpoints that were copied in, which a higher `reserved` would hide. */
static bool adopt_copies(const mu_store *store, const mu_storage *storage, mu_commit_record *record,
                         int64_t *highest, mu_error *error)
{
    mu_catalog found;
    bool ok = mu_catalog_read_uploads(&found, storage, store->run_dir.text, error);
    for (int i = found.count - 1; i >= 0; i--) {
        const mu_catalog_entry *entry = &found.entries[i];
        *highest = mu_max(*highest, entry->sequence);
        if (entry->sequence > record->reserved && !entry->set_aside)
            json_array_append_new(record->checkpoints, json_string(entry->name));
    }
    mu_catalog_free(&found);
    return ok;
}

/* What the owner's next record changes. */
typedef struct {
    int64_t used;          /* the sequence number of a save that has ended, or 0 */
    const char *committed; /* or NULL */
    json_t *withdrawn;     /* names, or NULL */
} change;

static bool apply(const mu_store *store, const mu_storage *storage, change next,
                  mu_commit_record *record, mu_error *error)
{
    for (size_t i = json_array_size(record->checkpoints); i-- > 0;) {
        const char *name = json_string_value(json_array_get(record->checkpoints, i));
        if (!name || mu_json_lists(next.withdrawn, name))
            json_array_remove(record->checkpoints, i);
    }
    if (next.committed)
        json_array_append_new(record->checkpoints, json_string(next.committed));
    record->used = mu_max(record->used, next.used);
    if (record->reserved - record->used >= RESERVED_SEQUENCES / 2)
        return true;
    bool ok = adopt_copies(store, storage, record, &(int64_t){0}, error);
    record->reserved = record->used + RESERVED_SEQUENCES;
    return ok;
}

/*
 * Adds a record, which the caller frees in any case. The number may be taken by a record of our
 * own that arrives late. Once this succeeds, none can.
 */
static bool record_change(const mu_store *store, const mu_storage *storage, change next,
                          mu_commit_record *record, mu_error *error)
{
    for (int races = 0;; races++) {
        if (!read_own_record(store, storage, record, error) ||
            !apply(store, storage, next, record, error))
            return false;
        if (mu_commit_log_append(storage, store->run_dir.text, record, error))
            return true;
        if (error->code != MU_BUSY || races == MAX_RACES)
            return false;
        mu_commit_record_free(record);
    }
}

/* Ownership. */

static bool check_vacated(const mu_store *store, const mu_commit_record *record, mu_error *error)
{
    return record->released || mu_heartbeat_check_dead(store->run_dir.text, &record->owner, error);
}

static bool vacate(const mu_store *store, mu_error *error)
{
    for (int races = 0;; races++) {
        mu_commit_record record;
        bool ok = mu_commit_log_read(&mu_storage_default, store->run_dir.text, &record, error) &&
                  ((mu_owner_works_for(&record.owner, store->cluster_id) &&
                    mu_may_take_over(store->claimant, record.owner.claimant)) ||
                   check_vacated(store, &record, error));
        bool appends = ok && !record.released;
        record.released = true;
        if (appends)
            ok = mu_commit_log_append(&mu_storage_default, store->run_dir.text, &record, error);
        mu_commit_record_free(&record);
        if (ok || !appends || error->code != MU_BUSY || races == MAX_RACES)
            return ok;
    }
}

/* Of the jobs that claim a vacant run together, one gets the next number. */
static bool take_over(mu_store *store, const mu_owner *self, mu_commit_record *record,
                      mu_error *error)
{
    const char *run_dir = store->run_dir.text;
    if (!mu_commit_log_read(&mu_storage_default, run_dir, record, error) ||
        !check_vacated(store, record, error))
        return false;
    record->used = mu_max(record->reserved, 0);
    if (!adopt_copies(store, &mu_storage_default, record, &record->used, error))
        return false;
    record->reserved = record->used + RESERVED_SEQUENCES;
    record->owner = *self;
    record->released = false;
    return mu_commit_log_append(&mu_storage_default, run_dir, record, error) ||
           (error->code == MU_BUSY &&
            mu_fail(error, MU_BUSY, "another muond wrote to %s while this one started", run_dir));
}

static bool is_abandoned(void *context, const char *upload)
{
    const mu_commit_record *record = context;
    return sequence_of(mu_path_name(mu_path_parent(upload).text)) <= record->used;
}

/* Runs beside the restore. What it leaves is only waste, which the next owner tries again. */
static void *clear_away_dead_saves(void *context)
{
    const mu_store *store = context;
    bucket_hold *hold = store->hold;
    mu_error unused;
    mu_storage_abort_uploads(&mu_storage_brief,
                             mu_path_from(store->run_dir.text, MU_CHECKPOINTS).text, is_abandoned,
                             &hold->claim, &unused);
    mu_waste_sweep(&mu_storage_brief, store->run_dir.text, &hold->claim, &unused);
    return NULL;
}

static bool claim(mu_store *store, const mu_owner *self, mu_error *error)
{
    const char *run_dir = store->run_dir.text;
    bucket_hold *hold = store->hold = mu_allocate(1, sizeof *hold, error);
    if (!hold || !mu_storage_check_create(&mu_storage_default, run_dir, error) ||
        !take_over(store, self, &hold->claim, error) ||
        !(hold->heartbeat = mu_heartbeat_start(run_dir, store->token, error)))
        return false;
    store->epoch = hold->claim.number;
    store->used_sequence = hold->claim.used;
    hold->cleaning = mu_thread_start(&hold->cleaner, clear_away_dead_saves, store) == 0;
    return true;
}

/* Spares the next owner its wait, and hands it the sequence numbers that were not needed. */
static void release(mu_store *store)
{
    bucket_hold *hold = store->hold;
    mu_commit_record record = {0};
    mu_error unused;
    if (hold->cleaning)
        pthread_join(hold->cleaner, NULL);
    mu_heartbeat_stop(hold->heartbeat);
    if (hold->heartbeat && read_own_record(store, &mu_storage_brief, &record, &unused)) {
        record.reserved = mu_max(record.used, mu_min(hold->begun, record.reserved));
        record.released = true;
        mu_commit_log_append(&mu_storage_brief, store->run_dir.text, &record, &unused);
    }
    mu_commit_record_free(&record);
    mu_commit_record_free(&hold->claim);
    free(hold);
}

/* Each node has its own credentials and endpoint, which had better fail now than at a save. */
static bool join(const mu_store *store, mu_error *error)
{
    mu_commit_record record;
    bool ok = read_own_record(store, &mu_storage_default, &record, error);
    mu_commit_record_free(&record);
    return ok || mu_fail_within(error, "it does not see the run that rank 0 writes");
}

static bool check_owner(const mu_store *store, mu_error *error)
{
    mu_commit_record record;
    bool ok = read_own_record(store, &mu_storage_brief, &record, error);
    mu_commit_record_free(&record);
    return ok;
}

static bool check_reachable(const mu_store *store, mu_error *error)
{
    const bucket_hold *hold = store->hold;
    return !hold || !hold->heartbeat || mu_heartbeat_check_written(hold->heartbeat, error);
}

/* Saving. */

static void note_begun(const mu_store *store, const char *name)
{
    bucket_hold *hold = store->hold;
    if (hold)
        hold->begun = sequence_of(name);
}

static bool check_name_is_free(const mu_store *store, const mu_commit_record *record,
                               const char *name, mu_error *error)
{
    if (sequence_of(name) > record->reserved)
        return mu_fail(error, MU_IO,
                       "earlier failures have used up the names that were reserved for "
                       "checkpoints; the next save will have new ones");
    mu_path folder = checkpoint_path(store, name);
    bool taken;
    return mu_storage_find(&mu_storage_default, mu_path_from(folder.text, MU_MANIFEST).text,
                           &(mu_entry){0}, &taken, error) &&
           (!taken || mu_fail(error, MU_IO,
                              "a checkpoint was copied to %s; the next save will have another name",
                              folder.text));
}

static bool begin(const mu_store *store, const char *name, mu_error *error)
{
    mu_commit_record record;
    note_begun(store, name);
    bool ok = read_own_record(store, &mu_storage_default, &record, error) &&
              check_name_is_free(store, &record, name, error) &&
              (!store->hold || mu_waste_note_save(store->run_dir.text, name, NULL, error));
    mu_commit_record_free(&record);
    return ok;
}

static bool write_text(const char *path, const char *text, mu_error *error)
{
    return mu_storage_write(&mu_storage_default, path, text, (int64_t)strlen(text), error);
}

static bool write_staged(const mu_store *store, const char *path, const char *text, mu_error *error)
{
    mu_path folder = mu_path_parent(path);
    return (strcmp(mu_path_name(path), MU_MANIFEST) != 0 ||
            mu_waste_note_save(store->run_dir.text, mu_path_name(folder.text), text, error)) &&
           write_text(path, text, error);
}

static bool publish(const mu_store *store, const char *name, mu_error *error)
{
    mu_commit_record record;
    bool ok = record_change(store, &mu_storage_default,
                            (change){.used = sequence_of(name), .committed = name}, &record, error);
    mu_commit_record_free(&record);
    return ok;
}

/* A commit that failed may yet be in the log, so the files go only after a record without it. */
static void discard(const mu_store *store, const char *name)
{
    const mu_storage *storage = &mu_storage_brief;
    mu_path folder = checkpoint_path(store, name);
    change next = {.used = sequence_of(name), .withdrawn = json_pack("[s]", name)};
    mu_commit_record record;
    mu_error unused;
    note_begun(store, name);
    if (record_change(store, storage, next, &record, &unused) &&
        mu_waste_discard(storage, store->run_dir.text, name, &unused))
        mu_storage_abort_uploads(storage, folder.text, NULL, NULL, &unused);
    mu_commit_record_free(&record);
    json_decref(next.withdrawn);
}

static bool remove_expired(const mu_store *store, const mu_catalog *catalog, mu_error *error)
{
    change next = {.withdrawn = json_array()};
    bool ok = true;
    for (int i = 0; ok && i < catalog->count; i++) {
        const mu_catalog_entry *entry = &catalog->entries[i];
        if (entry->expired && (ok = mu_waste_note_expired(store->run_dir.text, entry->name, error)))
            json_array_append_new(next.withdrawn, json_string(entry->name));
    }
    mu_commit_record record = {0};
    if (ok && json_array_size(next.withdrawn) > 0)
        ok = record_change(store, &mu_storage_default, next, &record, error) &&
             mu_waste_sweep(&mu_storage_default, store->run_dir.text, &record, error);
    mu_commit_record_free(&record);
    json_decref(next.withdrawn);
    return ok;
}

static bool pin(const mu_store *store, const char *name, mu_error *error)
{
    return write_text(mu_path_from(checkpoint_path(store, name).text, MU_PIN).text, MU_PIN_TEXT,
                      error);
}

static bool set_aside(const mu_store *store, const char *name, mu_error *error)
{
    mu_path mark = mu_path_of("%s" MU_DAMAGED_SUFFIX, checkpoint_path(store, name).text);
    return write_text(mark.text, SET_ASIDE_TEXT, error);
}

static bool post(const char *path, const char *text)
{
    return mu_storage_write(&mu_storage_brief, path, text, (int64_t)strlen(text), &(mu_error){0});
}

const mu_store_ops mu_bucket_store = {
    .vacate = vacate,
    .claim = claim,
    .release = release,
    .join = join,
    .check_owner = check_owner,
    .check_reachable = check_reachable,
    .staged = checkpoint_path,
    .begin = begin,
    .write = write_staged,
    .publish = publish,
    .discard = discard,
    .remove_expired = remove_expired,
    .pin = pin,
    .set_aside = set_aside,
    .post = post,
};
