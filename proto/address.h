/* Where sockets lie. */
#pragma once

#include "base/file.h"

#include <sys/un.h>

/* The daemon's record of itself in the run's folder. */
#define MU_STATUS_FILE "status.json"

/* This user's node-local folder for sockets. */
mu_path mu_runtime_folder(void);

/* A run's socket, unless its daemon was given another. */
mu_path mu_default_socket(const char *run_dir);

/* Fails with MU_CONFIG on a path that is too long. */
bool mu_socket_address(const char *path, struct sockaddr_un *address, mu_error *error);
