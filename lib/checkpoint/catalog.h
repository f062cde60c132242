/* The checkpoints of a run, by their folders' names: RUN_DIR/checkpoints/SEQUENCE-step-STEP. */
#pragma once

#include "base/file.h"
#include "base/text.h"

#define MU_CHECKPOINTS "checkpoints"
#define MU_DAMAGED_SUFFIX ".damaged"
#define MU_PIN "pinned" /* a checkpoint with a file of this name is never pruned */

typedef struct {
    char name[64];
    int64_t sequence, step;
    bool set_aside; /* as damaged */
} mu_catalog_entry;

typedef struct {
    mu_path folder;
    mu_catalog_entry *entries; /* newest first */
    int count;
} mu_catalog;

mu_text mu_catalog_name(int64_t sequence, int64_t step);

/* A run without the folder has no checkpoints. Free the catalog even if this fails. */
bool mu_catalog_read(mu_catalog *catalog, const char *run_dir, mu_error *error);
void mu_catalog_free(mu_catalog *catalog);

mu_path mu_catalog_path(const mu_catalog *catalog, int index);
bool mu_catalog_pinned(const mu_catalog *catalog, int index);

/* The newest that is not set aside. Fails with MU_DATA if there is none. */
bool mu_catalog_newest(const char *run_dir, mu_path *path, mu_error *error);

bool mu_is_run_dir(const char *path);

/* The checkpoint at `path`, or if that is a run's folder, its newest. */
bool mu_catalog_resolve(const char *path, mu_path *checkpoint, mu_error *error);
