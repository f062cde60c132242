/*
 * An mu_fs that works on the real working folder, and also knows what a power cut could leave of
 * it. It promises no more than POSIX does:
 *
 * - Until its folder is synced, a name may mean anything that it has meant since the last sync,
 *   whatever happens to other names.
 * - Until its file is synced, each write may be there, torn or lost, whatever happens to the
 * others. A file that was never synced may be gone, even from a folder that was.
 * - As on Linux, writes that a sync failed on stay in doubt, even if a later sync succeeds.
 *
 * One thread uses it at a time. Paths are relative.
 */
#pragma once

#include "base/fs.h"

typedef enum { DISK_WORKS, DISK_FAILS, DISK_PRETENDS /* to sync */ } disk_mood;

/* Called before each operation. `name` is that of its function. */
typedef disk_mood disk_hook(void *context, const char *name);

typedef struct disk disk;

disk *disk_create(disk_hook *hook, void *context);
void disk_destroy(disk *d);
const mu_fs *disk_fs(const disk *d);

/* One way that a power cut can go. All zeros is the first. */
typedef struct {
    struct {
        int taken, options;
    } choices[64];
    int count;
} power_cut;

typedef enum { DISK_FILE, DISK_FOLDER, DISK_LINK } disk_kind;

/*
 * `bytes` are a file's content or a link's target, and a zero follows them. For a folder, return
 * whether the ways that its content can go are of interest; if not, it keeps all that was written.
 */
typedef bool disk_visitor(void *context, const char *path, disk_kind kind, const char *bytes,
                          int64_t size);

/* Shows what the cut leaves, parents first. */
void disk_walk(const disk *d, power_cut *cut, disk_visitor *visit, void *context);

/* After a walk, moves on to the next way. False if that was the last. */
bool power_cut_next(power_cut *cut);
