#include "target.h"

#include "base/fs.h"

#include <unistd.h>

static char scratch[] = "/dev/shm/muond-fuzz-XXXXXX";

static void remove_scratch(void)
{
    mu_fs_remove_tree(&mu_posix_fs, scratch, &(mu_error){0});
}

void enter_scratch(void)
{
    if (!mkdtemp(scratch) || chdir(scratch) != 0 || atexit(remove_scratch) != 0)
        abort();
}

void put_file(const char *path, const void *bytes, int64_t size)
{
    mu_error error;
    int file = mu_fs_create(&mu_posix_fs, path, &error);
    if (file < 0 || !mu_fs_write(&mu_posix_fs, file, path, bytes, size, 0, &error))
        abort();
    close(file);
}

bool verdict(bool ok, const mu_error *error)
{
    assert(ok || error->code == MU_CONFIG || error->code == MU_DATA || error->code == MU_DAMAGED);
    assert(ok || error->text[0]);
    return ok;
}
