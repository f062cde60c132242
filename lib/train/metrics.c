#include "train/metrics.h"

#include "base/common.h"
#include "base/json.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { BUFFER_BYTES = 32 * 1024 };

static mu_path path_of(const mu_metrics *metrics, const char *infix)
{
    return mu_path_of("%s/metrics%s.jsonl", metrics->run_dir.text, infix);
}

mu_metrics mu_metrics_at(const mu_fs *fs, const char *run_dir)
{
    return (mu_metrics){fs, mu_path_of("%s", run_dir), .file = -1};
}

void mu_metrics_close(mu_metrics *metrics)
{
    if (metrics->file >= 0)
        metrics->fs->close(metrics->fs, metrics->file);
    free(metrics->pending);
    *metrics = (mu_metrics){metrics->fs, metrics->run_dir, metrics->draft, .file = -1};
}

/* A file that is written through a buffer, and opened when it first gets something. */
typedef struct {
    const mu_fs *fs;
    mu_path path;
    int file;
    int64_t size;
    size_t used;
    char buffer[BUFFER_BYTES];
} output;

static bool drain(output *out, const char *text, size_t length, mu_error *error)
{
    if (out->file < 0 &&
        (out->file = out->fs->open(out->fs, out->path.text, O_WRONLY | O_CREAT)) < 0)
        return mu_fail_errno(error, MU_IO, "cannot open %s", out->path.text);
    out->size += (int64_t)length;
    out->used = 0;
    return mu_fs_write(out->fs, out->file, out->path.text, text, (int64_t)length,
                       out->size - (int64_t)length, error);
}

static bool put(output *out, const char *text, size_t length, mu_error *error)
{
    if (out->used + length > sizeof out->buffer && !drain(out, out->buffer, out->used, error))
        return false;
    if (length > sizeof out->buffer)
        return drain(out, text, length, error);
    memcpy(out->buffer + out->used, text, length);
    out->used += length;
    return true;
}

/* The step of a whole line, else 0. A power cut may leave a line torn, or filled with zeros. */
static int64_t step_of(const char *text, size_t length)
{
    static const char start[] = "{\"step\":";
    bool whole = strlen(text) == length && strncmp(text, start, strlen(start)) == 0 &&
                 strcmp(text + length - 2, "}\n") == 0;
    return whole ? strtoll(text + strlen(start), NULL, 10) : 0;
}

typedef struct {
    int64_t step;
    const char *amended; /* or NULL */
    json_t *line;
    output kept, abandoned;
} cutting;

static bool sort_lines(cutting *cut, const char *path, mu_error *error)
{
    FILE *stream = fopen(path, "re");
    if (!stream)
        return errno == ENOENT || mu_fail_errno(error, MU_IO, "cannot read %s", path);
    char *text = NULL;
    size_t capacity;
    bool ok = true;
    int64_t last = 0;
    for (ssize_t length; ok && (length = getline(&text, &capacity, stream)) > 0;) {
        int64_t step = step_of(text, (size_t)length);
        if (step <= last || step > cut->step) {
            ok = put(&cut->abandoned, text, (size_t)length, error) &&
                 (text[length - 1] == '\n' || put(&cut->abandoned, "\n", 1, error));
            continue;
        }
        last = step;
        const char *kept = step == cut->step && cut->amended ? cut->amended : text;
        if (step == cut->step)
            cut->line = json_loads(kept, 0, NULL);
        ok = put(&cut->kept, kept, strlen(kept), error);
    }
    if (ok && ferror(stream))
        ok = mu_fail_errno(error, MU_IO, "cannot read %s", path);
    free(text);
    fclose(stream);
    return ok;
}

static bool finish(output *out, bool ok, mu_error *error)
{
    ok = ok && (out->used == 0 || drain(out, out->buffer, out->used, error));
    return out->file < 0 ? ok : mu_fs_finish(out->fs, out->file, out->path.text, ok, error);
}

static bool rewrite(mu_metrics *metrics, cutting *cut, mu_error *error)
{
    const mu_fs *fs = metrics->fs;
    mu_path path = path_of(metrics, "");
    struct stat status;
    cut->abandoned = (output){fs, path_of(metrics, ".abandoned"), .file = -1};
    cut->abandoned.size = stat(cut->abandoned.path.text, &status) == 0 ? status.st_size : 0;
    cut->kept = (output){fs, metrics->draft};
    if ((cut->kept.file = mu_fs_create(fs, cut->kept.path.text, error)) < 0)
        return false;
    bool ok = finish(&cut->abandoned, sort_lines(cut, path.text, error), error);
    if (!finish(&cut->kept, ok, error) ||
        !mu_fs_rename(fs, cut->kept.path.text, path.text, error) ||
        !mu_fs_sync_folder(fs, metrics->run_dir.text, error))
        return false;
    mu_metrics_close(metrics);
    metrics->size = cut->kept.size;
    metrics->file = fs->open(fs, path.text, O_RDWR);
    return metrics->file >= 0 || mu_fail_errno(error, MU_IO, "cannot open %s", path.text);
}

bool mu_metrics_cut(mu_metrics *metrics, int64_t step, const json_t *amended, json_t **line,
                    mu_error *error)
{
    char *text = amended ? mu_json_dump(amended, JSON_COMPACT, error) : NULL;
    cutting cut = {step, text};
    bool ok =
        (text || !amended) && mu_metrics_flush(metrics, error) && rewrite(metrics, &cut, error);
    *line = cut.line;
    free(text);
    return ok;
}

bool mu_metrics_flush(mu_metrics *metrics, mu_error *error)
{
    if (!metrics->pending)
        return true;
    int64_t length = (int64_t)strlen(metrics->pending);
    if (!mu_fs_write(metrics->fs, metrics->file, path_of(metrics, "").text, metrics->pending,
                     length, metrics->size, error))
        return false;
    metrics->size += length;
    free(metrics->pending);
    metrics->pending = NULL;
    return true;
}

bool mu_metrics_append(mu_metrics *metrics, const json_t *line, mu_error *error)
{
    char *text = mu_json_dump(line, JSON_COMPACT, error), *joined;
    int length =
        text ? asprintf(&joined, "%s%s", metrics->pending ? metrics->pending : "", text) : -1;
    free(text);
    if (length < 0)
        return mu_fail(error, MU_FAILED, "out of memory for a line of metrics");
    free(metrics->pending);
    metrics->pending = joined;
    return mu_metrics_flush(metrics, error);
}

/* After a failed sync, Linux takes the pages for clean, and no later sync would write them. */
static bool write_again(const mu_metrics *metrics, const char *path, mu_error *error)
{
    char buffer[BUFFER_BYTES];
    for (int64_t done = 0, got;; done += got) {
        if ((got = pread(metrics->file, buffer, sizeof buffer, done)) <= 0)
            return got == 0 || mu_fail_errno(error, MU_IO, "cannot read %s", path);
        if (!mu_fs_write(metrics->fs, metrics->file, path, buffer, got, done, error))
            return false;
    }
}

bool mu_metrics_sync(mu_metrics *metrics, mu_error *error)
{
    /* Before the first cut, as in the commit that starts a branch, there is nothing of ours. */
    if (metrics->file < 0)
        return true;
    mu_path path = path_of(metrics, "");
    if (metrics->in_doubt && !write_again(metrics, path.text, error))
        return false;
    metrics->in_doubt = metrics->fs->fsync(metrics->fs, metrics->file) != 0;
    return !metrics->in_doubt || mu_fail_errno(error, MU_IO, "cannot sync %s", path.text);
}
