/*
 * For LD_PRELOAD: makes everything under $ODD_FOLDER behave as the file system $ODD_KIND does.
 *
 * - nfs remembers that a name was absent until the process tries to create it, and grants an
 *   exclusive lock only on a descriptor that is open for writing.
 * - smb has no links, and lets only the process that holds a file's lock read the file.
 * - localflock grants every lock, as to clients on different machines.
 * - gcsfuse cannot rename a folder.
 * - mountpoint cannot do that either, and writes a file only from its start to its end.
 * - quota refuses a write that would bring the folder over $ODD_QUOTA bytes, unless it fits in
 *   the blocks that its file has already.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved */

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static bool is_on(const char *kind, const char *path)
{
    const char *folder = getenv("ODD_FOLDER"), *chosen = getenv("ODD_KIND");
    return folder && chosen && strcmp(kind, chosen) == 0 &&
           strncmp(path, folder, strlen(folder)) == 0;
}

static bool is_open_on(const char *kind, int file)
{
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && is_on(kind, path);
}

static int refuse(int cause)
{
    errno = cause;
    return -1;
}

/* As in the kernel, the first name that was looked for and absent hides all below it. */
static struct {
    pthread_mutex_t mutex;
    char path[PATH_MAX];
} absent = {PTHREAD_MUTEX_INITIALIZER};

static bool seems_absent(const char *path)
{
    const char *folder = getenv("ODD_FOLDER");
    if (!folder || !is_on("nfs", path))
        return false;
    pthread_mutex_lock(&absent.mutex);
    if (strcmp(path, folder) == 0 && access(path, F_OK) != 0)
        snprintf(absent.path, sizeof absent.path, "%s", path);
    bool hidden = absent.path[0] && strncmp(path, absent.path, strlen(absent.path)) == 0;
    pthread_mutex_unlock(&absent.mutex);
    return hidden;
}

int stat(const char *path, struct stat *status)
{
    return seems_absent(path) ? refuse(ENOENT) : REAL(stat)(path, status);
}

int lstat(const char *path, struct stat *status)
{
    return seems_absent(path) ? refuse(ENOENT) : REAL(lstat)(path, status);
}

int open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it is started above */
    int mode = flags & O_CREAT ? va_arg(arguments, int) : 0;
    va_end(arguments);
    return seems_absent(path) ? refuse(ENOENT) : REAL(open)(path, flags, mode);
}

int mkdir(const char *path, mode_t mode)
{
    pthread_mutex_lock(&absent.mutex);
    if (strcmp(path, absent.path) == 0)
        absent.path[0] = '\0';
    pthread_mutex_unlock(&absent.mutex);
    return REAL(mkdir)(path, mode);
}

int flock(int file, int operation)
{
    if (is_open_on("localflock", file))
        return 0;
    if (is_open_on("nfs", file) && (operation & LOCK_EX) &&
        (fcntl(file, F_GETFL) & O_ACCMODE) == O_RDONLY)
        return refuse(EBADF);
    int result = REAL(flock)(file, operation);
    return result != 0 && is_open_on("smb", file) ? refuse(EACCES) : result;
}

ssize_t pread(int file, void *data, size_t size, off_t offset)
{
    if (is_open_on("smb", file) && REAL(flock)(file, LOCK_SH | LOCK_NB) != 0)
        return refuse(EACCES);
    return REAL(pread)(file, data, size, offset);
}

int symlink(const char *target, const char *path)
{
    return is_on("smb", path) ? refuse(EOPNOTSUPP) : REAL(symlink)(target, path);
}

int rename(const char *from, const char *to)
{
    struct stat status;
    bool folder = REAL(lstat)(from, &status) == 0 && S_ISDIR(status.st_mode);
    if (folder && is_on("gcsfuse", from))
        return refuse(EMFILE);
    return folder && is_on("mountpoint", from) ? refuse(EPERM) : REAL(rename)(from, to);
}

static _Thread_local off_t used;

static int count_bytes(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    used += kind == FTW_F ? status->st_size : 0;
    return 0;
}

static off_t blocks_for(off_t size)
{
    enum { BLOCK_BYTES = 1024 };
    return (size + BLOCK_BYTES - 1) / BLOCK_BYTES;
}

static bool exceeds_quota(off_t old_size, off_t new_size)
{
    const char *folder = getenv("ODD_FOLDER"), *quota = getenv("ODD_QUOTA");
    used = 0;
    if (folder)
        nftw(folder, count_bytes, 16, FTW_PHYS);
    return quota && blocks_for(new_size) > blocks_for(old_size) &&
           used + new_size - old_size > strtoll(quota, NULL, 10);
}

ssize_t pwrite(int file, const void *data, size_t size, off_t offset)
{
    struct stat status;
    if (fstat(file, &status) != 0)
        return -1;
    if (is_open_on("mountpoint", file) && offset != status.st_size)
        return refuse(EINVAL);
    if (is_open_on("quota", file) && exceeds_quota(status.st_size, offset + (off_t)size))
        return refuse(EDQUOT);
    return REAL(pwrite)(file, data, size, offset);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
