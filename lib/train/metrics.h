/*
 * RUN_DIR/metrics.jsonl: a line per step, which reads as one run across restores. Lines that a
 * restore cuts off go to metrics.abandoned.jsonl. A cut replaces the file, so an earlier owner that
 * still has it open writes into nothing; and with its draft in the owner's staging folder, such an
 * owner cannot cut either.
 */
#pragma once

#include "base/file.h"
#include "base/fs.h"

#include <jansson.h>

typedef struct {
    const mu_fs *fs;
    mu_path run_dir;
    mu_path draft; /* where a cut builds the new file; set it before the first */
    int file;      /* -1 until the first cut */
    int64_t size;  /* of what is written */
    char *pending; /* lines that a write failed on, or NULL */
    bool in_doubt; /* the latest sync failed */
} mu_metrics;

mu_metrics mu_metrics_at(const mu_fs *fs, const char *run_dir);
void mu_metrics_close(mu_metrics *metrics);

/*
 * Keeps the steps up to `step`, and opens the file for appending. `line` receives that step's line
 * as a new object, or NULL. With an `amended` line, that takes its place.
 */
bool mu_metrics_cut(mu_metrics *metrics, int64_t step, const json_t *amended, json_t **line,
                    mu_error *error);

/* After a failure the line is held, and the next append or flush tries again. */
bool mu_metrics_append(mu_metrics *metrics, const json_t *line, mu_error *error);
bool mu_metrics_flush(mu_metrics *metrics, mu_error *error);

/* Makes what is written durable. Another thread may call this while lines are appended. */
bool mu_metrics_sync(mu_metrics *metrics, mu_error *error);
