#include "checkpoint/store.h"

#include "base/json.h"
#include "checkpoint/checkpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/random.h>
#include <unistd.h>

enum { MOST_LOCK_BYTES = 1024 };

static mu_path in_run(const mu_store *store, const char *name)
{
    return mu_path_from(store->run_dir.text, name);
}

static mu_path own_staging(const mu_store *store)
{
    return mu_path_of("%s/staging/%s", store->run_dir.text, store->token);
}

mu_path mu_store_staged(const mu_store *store, const char *name)
{
    return mu_path_from(own_staging(store).text, name);
}

mu_path mu_store_committed(const mu_store *store, const char *name)
{
    return mu_path_from(in_run(store, MU_CHECKPOINTS).text, name);
}

mu_store mu_store_at(const mu_fs *fs, const char *run_dir)
{
    return (mu_store){fs, mu_path_of("%s", run_dir), .lock = -1};
}

/* The lock file reads "TOKEN process PID on HOST", and may go on with ", for PARTY". */
static bool fail_busy(const mu_store *store, const char *problem, mu_error *error)
{
    int64_t size;
    char *text = mu_file_read(in_run(store, "lock").text, MOST_LOCK_BYTES, &size, MU_IO, error);
    const char *owner =
        text && size > (int64_t)sizeof store->token ? text + sizeof store->token : "unknown";
    mu_error_set(error, MU_BUSY, "run_dir %s %s another muond (%.*s)", store->run_dir.text, problem,
                 (int)strcspn(owner, "\n"), owner);
    free(text);
    return false;
}

/* A killed owner keeps its lock until the kernel has freed its memory, so this waits a little. */
static bool take_lock(const mu_store *store, int file, int mode, mu_error *error)
{
    for (double began = mu_now(); flock(file, mode | LOCK_NB) != 0;) {
        if (errno != EWOULDBLOCK && errno != EINTR)
            return mu_fail_errno(error, MU_IO, "cannot lock %s; its file system must support flock",
                                 in_run(store, "lock").text);
        if (mu_now() - began > 1)
            return fail_busy(store, "is in use by", error);
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    }
    return true;
}

bool mu_store_check_free(const mu_store *store, mu_error *error)
{
    int file = open(in_run(store, "lock").text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return true;
    bool ok = take_lock(store, file, LOCK_SH, error);
    close(file);
    return ok;
}

bool mu_store_check_owner(const mu_store *store, mu_error *error)
{
    int64_t size;
    char *text = mu_file_read(in_run(store, "lock").text, MOST_LOCK_BYTES, &size, MU_IO, error);
    if (!text)
        return false;
    bool ours = strncmp(text, store->token, strlen(store->token)) == 0;
    free(text);
    return ours || fail_busy(store, "was taken over by", error);
}

static mu_text party_suffix(const mu_store *store)
{
    return store->party && store->party[0] ? mu_text_of(", for %s", store->party) : (mu_text){""};
}

bool mu_store_depose(const mu_store *store, mu_error *error)
{
    mu_path path = in_run(store, "lock");
    mu_text suffix = party_suffix(store);
    int64_t size;
    char *text = mu_file_read(path.text, MOST_LOCK_BYTES, &size, MU_IO, &(mu_error){0});
    if (text)
        text[strcspn(text, "\n")] = '\0';
    bool ours = text && suffix.text[0] && strstr(text, suffix.text);
    free(text);
    return ours && mu_fs_remove_tree(store->fs, path.text, error);
}

static bool sign(mu_store *store, const char *path, mu_error *error)
{
    uint64_t random;
    char host[HOST_NAME_MAX + 1] = "";
    if (getrandom(&random, sizeof random, 0) != sizeof random)
        return mu_fail_errno(error, MU_FAILED, "cannot get random bytes");
    snprintf(store->token, sizeof store->token, "%016" PRIx64, random);
    gethostname(host, sizeof host - 1);
    mu_text line = mu_text_of("%s process %d on %s%s\n", store->token, (int)getpid(), host,
                              party_suffix(store).text);
    /* The sync shows the token to the other nodes of a network file system. */
    return mu_fs_write(&mu_posix_fs, store->lock, path, line.text, (int64_t)strlen(line.text), 0,
                       error) &&
           (fsync(store->lock) == 0 || mu_fail_errno(error, MU_IO, "cannot sync %s", path));
}

/*
 * Empties a folder that checkpoints were withdrawn into. They leave the list for good before they
 * lose a file, so that whatever is listed is whole, also after a power cut.
 */
static bool sweep(const mu_store *store, const char *folder, mu_error *error)
{
    mu_path list = in_run(store, MU_CHECKPOINTS);
    return (mu_path_missing(list.text) || mu_fs_sync_folder(store->fs, list.text, error)) &&
           mu_fs_empty_folder(store->fs, folder, error);
}

/* What stays, as a file may while a dying rank writes it, is left to the next owner. */
static void clear_away(const mu_store *store, const char *folder)
{
    const mu_fs *fs = store->fs;
    if (fs->remove(fs, folder) != 0 && errno != ENOENT && sweep(store, folder, &(mu_error){0}))
        fs->remove(fs, folder);
}

/* The rename is the fence. It needs no space, which a dead save may have taken the last of. */
static bool evict(const mu_store *store, mu_error *error)
{
    mu_path staging = in_run(store, "staging"), dead = in_run(store, "dead");
    clear_away(store, dead.text);
    if (mu_path_missing(staging.text))
        return true;
    mu_path grave = mu_path_missing(dead.text) ? dead : mu_path_from(dead.text, store->token);
    if (!mu_fs_rename(store->fs, staging.text, grave.text, error))
        return false;
    clear_away(store, dead.text);
    return true;
}

/* Staging need not be durable: the commit moves a checkpoint out of it. */
static bool make_folders(const mu_store *store, mu_error *error)
{
    return mu_fs_make_folders(store->fs, in_run(store, MU_CHECKPOINTS).text, error) &&
           mu_fs_make_folder(store->fs, in_run(store, "staging").text, error) &&
           mu_fs_make_folder(store->fs, own_staging(store).text, error);
}

bool mu_store_claim(mu_store *store, mu_error *error)
{
    mu_path path = in_run(store, "lock");
    if (!mu_fs_make_folders(store->fs, store->run_dir.text, error))
        return false;
    store->lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (store->lock < 0)
        return mu_fail_errno(error, MU_IO, "cannot create %s", path.text);
    return take_lock(store, store->lock, LOCK_EX, error) && sign(store, path.text, error) &&
           evict(store, error) && make_folders(store, error);
}

void mu_store_release(mu_store *store)
{
    if (store->lock < 0)
        return;
    if (store->token[0]) {
        clear_away(store, own_staging(store).text);
        if (mu_store_check_owner(store, &(mu_error){0}))
            store->fs->remove(store->fs, in_run(store, "staging").text);
    }
    close(store->lock);
    store->lock = -1;
}

static bool write_manifest(const mu_fs *fs, const char *folder, const json_t *manifest,
                           mu_error *error)
{
    char *text = mu_json_dump(manifest, JSON_INDENT(1), error);
    if (!text)
        return false;
    mu_text hash = mu_text_of("%s\n", mu_hash_of(text, (int64_t)strlen(text)).text);
    bool ok = mu_fs_write_file(fs, mu_path_from(folder, MU_MANIFEST).text, text, error) &&
              mu_fs_write_file(fs, mu_path_from(folder, MU_MANIFEST_HASH).text, hash.text, error);
    free(text);
    return ok;
}

/* Under another name than it was built under, so that only a sweep removes it. */
static bool withdraw(const mu_store *store, const char *name, mu_error *error)
{
    return mu_fs_rename(store->fs, mu_store_committed(store, name).text,
                        mu_store_staged(store, mu_text_of("%s.withdrawn", name).text).text, error);
}

bool mu_store_commit(const mu_store *store, const char *name, const json_t *manifest, bool pin,
                     mu_error *error)
{
    const mu_fs *fs = store->fs;
    mu_path staged = mu_store_staged(store, name), committed = mu_store_committed(store, name);
    if (!write_manifest(fs, staged.text, manifest, error) ||
        (pin && !mu_fs_write_file(fs, mu_path_from(staged.text, MU_PIN).text,
                                  "Remove this file to let the checkpoint be pruned.\n", error)) ||
        !mu_fs_sync_folder(fs, staged.text, error) || !mu_store_check_owner(store, error) ||
        !mu_fs_rename(fs, staged.text, committed.text, error))
        return false;
    if (mu_fs_sync_folder(fs, mu_path_parent(committed.text).text, error))
        return true;
    mu_error unused;
    if (withdraw(store, name, &unused))
        sweep(store, own_staging(store).text, &unused);
    return false;
}

void mu_store_discard(const mu_store *store, const char *name)
{
    mu_error unused;
    mu_fs_remove_tree(store->fs, mu_store_staged(store, name).text, &unused);
    if (mu_store_check_owner(store, &unused))
        make_folders(store, &unused);
}

bool mu_store_link_latest(const mu_store *store, const char *name, mu_error *error)
{
    mu_path link = mu_store_staged(store, "latest"), latest = mu_store_committed(store, "latest");
    if (!mu_path_missing(link.text)) /* from an attempt that failed */
        store->fs->remove(store->fs, link.text);
    if (store->fs->symlink(store->fs, name, link.text) != 0)
        return mu_fail_errno(error, MU_IO, "cannot create the link %s", latest.text);
    return mu_fs_rename(store->fs, link.text, latest.text, error);
}

bool mu_store_prune(const mu_store *store, int64_t keep, mu_error *error)
{
    mu_catalog catalog;
    bool ok = mu_catalog_read(&catalog, store->run_dir.text, error);
    int64_t newer = 0, withdrawn = 0;
    for (int i = 0; i < catalog.count; i++) {
        const mu_catalog_entry *entry = &catalog.entries[i];
        if (entry->set_aside || newer++ < keep || mu_catalog_pinned(&catalog, i))
            continue;
        if (withdraw(store, entry->name, error))
            withdrawn++;
        else
            ok = false;
    }
    mu_catalog_free(&catalog);
    return (withdrawn == 0 || sweep(store, own_staging(store).text, error)) && ok;
}

bool mu_store_set_aside(const mu_store *store, const char *name, mu_error *error)
{
    mu_path path = mu_store_committed(store, name);
    return mu_fs_rename(store->fs, path.text, mu_path_of("%s" MU_DAMAGED_SUFFIX, path.text).text,
                        error);
}
