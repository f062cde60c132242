#include "lm/data/mapping.h"

#include "base/file.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void close_file(mu_mapped_file *file)
{
    if (!file)
        return;
    munmap(file->first_page, 1);
    file->first_page = NULL;
}

void mu_mappings_close(mu_mappings *mappings)
{
    for (int i = 0; i < MU_OPEN_FILES; i++)
        close_file(mappings->open[i]);
}

static uint8_t *map_by_path(const mu_mapped_file *file, int64_t bytes, mu_error *error)
{
    int64_t size;
    int descriptor = mu_file_open(file->path, &size, MU_DATA, error);
    if (descriptor < 0)
        return NULL;
    void *start = mmap(NULL, (size_t)bytes, PROT_READ, MAP_SHARED, descriptor, 0);
    bool ok = start != MAP_FAILED || mu_fail_errno(error, MU_IO, "cannot map %s", file->path);
    close(descriptor);
    if (!ok)
        return NULL;
    /* Reading megabytes ahead of every shuffled sample would swamp a shared file system. */
    madvise(start, (size_t)bytes, MADV_RANDOM);
    return start;
}

static bool open_file(mu_mappings *mappings, mu_mapped_file *file, mu_error *error)
{
    if (!(file->first_page = map_by_path(file, 1, error)))
        return false;
    close_file(mappings->open[mappings->oldest]);
    mappings->open[mappings->oldest] = file;
    mappings->oldest = (mappings->oldest + 1) % MU_OPEN_FILES;
    return true;
}

/*
 * With an old size of 0, mremap makes a second mapping of the same file, of any length. QEMU's user
 * mode refuses that, so there each read opens the file again.
 */
static uint8_t *map_up_to(mu_mappings *mappings, mu_mapped_file *file, int64_t end, mu_error *error)
{
    if (!file->first_page && !open_file(mappings, file, error))
        return NULL;
    void *start = mremap(file->first_page, 0, (size_t)end, MREMAP_MAYMOVE);
    return start != MAP_FAILED ? start : map_by_path(file, end, error);
}

/* A file that is open can still be read after it was moved or removed. */
static bool check_size(const mu_mapped_file *file, mu_error *error)
{
    struct stat status;
    if (stat(file->path, &status) != 0)
        return errno == ENOENT || mu_fail_errno(error, MU_IO, "cannot read %s", file->path);
    return status.st_size == file->size ||
           mu_fail(error, MU_DATA,
                   "%s changed during the run: it had %" PRId64 " bytes, and has %" PRId64,
                   file->path, file->size, (int64_t)status.st_size);
}

/* Touching a page that is past the file's end, or unreadable, is a SIGBUS; this is an error. */
static bool fetch(const mu_mapped_file *file, uint8_t *start, mu_range bytes, mu_error *error)
{
    int64_t skew = bytes.first % sysconf(_SC_PAGESIZE);
    uint8_t *pages = start + bytes.first - skew;
    madvise(pages, (size_t)(bytes.count + skew), MADV_WILLNEED);
#ifdef MADV_POPULATE_READ /* kernels before 5.14 say EINVAL */
    if (madvise(pages, (size_t)(bytes.count + skew), MADV_POPULATE_READ) != 0 && errno == EFAULT)
        return mu_fail(error, MU_IO, "cannot read %s at byte %" PRId64, file->path, bytes.first);
#endif
    return true;
}

const uint8_t *mu_map(mu_mappings *mappings, mu_mapped_file *file, mu_range bytes, mu_error *error)
{
    pthread_mutex_lock(&mappings->lock);
    uint8_t *start = map_up_to(mappings, file, bytes.first + bytes.count, error);
    pthread_mutex_unlock(&mappings->lock);
    if (!start)
        return NULL;
    if (check_size(file, error) && fetch(file, start, bytes, error))
        return start + bytes.first;
    mu_unmap(start + bytes.first, bytes);
    return NULL;
}

void mu_unmap(const uint8_t *data, mu_range bytes)
{
    munmap((void *)(data - bytes.first), (size_t)(bytes.first + bytes.count));
}
