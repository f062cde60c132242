#include "proto/address.h"

#include "base/common.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <xxhash.h>

mu_path mu_runtime_folder(void)
{
    /* Batch jobs often inherit the variable on nodes where its folder does not exist. */
    const char *folder = getenv("XDG_RUNTIME_DIR");
    if (folder && folder[0] == '/' && access(folder, W_OK) == 0)
        return mu_path_from(folder, "muond");
    return mu_path_of("/tmp/muond-%u", (unsigned)geteuid());
}

mu_path mu_default_socket(const char *run_dir)
{
    mu_path run = mu_path_canonical(run_dir);
    return mu_path_of("%s/%016" PRIx64 ".sock", mu_runtime_folder().text,
                      (uint64_t)XXH3_64bits(run.text, strlen(run.text)));
}

bool mu_socket_address(const char *path, struct sockaddr_un *address, mu_error *error)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address->sun_path)
        return mu_fail(
            error, MU_CONFIG,
            "a socket's path can have %zu bytes, and this has %zu; give a shorter --socket: %s",
            sizeof address->sun_path - 1, strlen(path), path);
    memcpy(address->sun_path, path, strlen(path));
    return true;
}
