#include "data/stream.h"

#include "base/text.h"
#include "data/paths.h"

#include <assert.h>
#include <endian.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

static bool add_file(void *context, const char *path, mu_error *error)
{
    mu_stream *stream = context;
    mu_token_file file = {.first = stream->tokens};
    if (!mu_token_format_find(path, stream->token_dtype, &file.format, error))
        return false;
    if (file.format.count == 0)
        return true;
    if (stream->file_count == stream->capacity) {
        int64_t capacity = 2 * stream->capacity + 1;
        mu_token_file *files = reallocarray(stream->files, (size_t)capacity, sizeof *files);
        if (!files)
            return mu_fail(error, MU_FAILED, "out of memory for the list of files");
        stream->files = files;
        stream->capacity = capacity;
    }
    file.path = strdup(path);
    if (!file.path)
        return mu_fail(error, MU_FAILED, "out of memory for the list of files");
    stream->files[stream->file_count++] = file;
    stream->tokens += file.format.count;
    return true;
}

bool mu_stream_open(mu_stream *stream, const char *folder, const json_t *patterns, mu_error *error)
{
    for (size_t i = 0; i < json_array_size(patterns); i++) {
        const char *pattern = json_string_value(json_array_get(patterns, i));
        if (!mu_paths_visit(folder, pattern, add_file, stream, error))
            return false;
    }
    return true;
}

void mu_stream_free(mu_stream *stream)
{
    for (int64_t i = 0; i < stream->file_count; i++)
        free(stream->files[i].path);
    free(stream->files);
}

static void unmap(struct mu_mapping *slot)
{
    if (!slot->file)
        return;
    munmap(slot->bytes, (size_t)slot->file->format.file_size);
    close(slot->descriptor);
    slot->file = NULL;
}

void mu_mappings_close(mu_mappings *mappings)
{
    for (int i = 0; i < MU_OPEN_FILES; i++)
        unmap(&mappings->slots[i]);
}

static const struct mu_mapping *map(mu_mappings *mappings, const mu_token_file *file,
                                    mu_error *error)
{
    for (int i = 0; i < MU_OPEN_FILES; i++) {
        if (mappings->slots[i].file == file)
            return &mappings->slots[i];
    }
    struct mu_mapping *slot = &mappings->slots[mappings->oldest];
    mappings->oldest = (mappings->oldest + 1) % MU_OPEN_FILES;
    unmap(slot);

    int64_t size;
    int descriptor = mu_file_open(file->path, &size, MU_DATA, error);
    if (descriptor < 0)
        return NULL;
    void *bytes = mmap(NULL, (size_t)file->format.file_size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (bytes == MAP_FAILED) {
        mu_error_set_errno(error, MU_IO, "cannot map %s", file->path);
        close(descriptor);
        return NULL;
    }
    /* Reading megabytes ahead of every shuffled sample would swamp a shared file system. */
    madvise(bytes, (size_t)file->format.file_size, MADV_RANDOM);
    *slot = (struct mu_mapping){file, descriptor, bytes};
    return slot;
}

/* Touching a page that is past the file's end, or unreadable, is a SIGBUS; this is an error. */
static bool fetch(const struct mu_mapping *mapping, mu_range bytes, mu_error *error)
{
    const mu_token_file *file = mapping->file;
    struct stat status;
    if (fstat(mapping->descriptor, &status) != 0)
        return mu_fail_errno(error, MU_IO, "cannot read %s", file->path);
    if (status.st_size != file->format.file_size)
        return mu_fail(error, MU_DATA,
                       "%s changed during the run: it had %" PRId64 " bytes, and has %" PRId64,
                       file->path, file->format.file_size, (int64_t)status.st_size);
    int64_t skew = bytes.first % sysconf(_SC_PAGESIZE);
    uint8_t *pages = mapping->bytes + bytes.first - skew;
    madvise(pages, (size_t)(bytes.count + skew), MADV_WILLNEED);
#ifdef MADV_POPULATE_READ /* kernels before 5.14 say EINVAL */
    if (madvise(pages, (size_t)(bytes.count + skew), MADV_POPULATE_READ) != 0 && errno == EFAULT)
        return mu_fail(error, MU_IO, "cannot read %s at byte %" PRId64, file->path, bytes.first);
#endif
    return true;
}

static bool read_file(const mu_stream *stream, const mu_token_file *file, mu_range range,
                      int32_t *tokens, mu_error *error)
{
    const mu_token_format *format = &file->format;
    mu_range bytes = {format->offset + range.first * format->width, range.count * format->width};
    const struct mu_mapping *mapping = map(stream->mappings, file, error);
    if (!mapping || !fetch(mapping, bytes, error))
        return false;
    uint64_t sign = format->is_signed ? 1ULL << (8 * format->width - 1) : 0;
    for (int64_t i = 0; i < range.count; i++) {
        int64_t at = bytes.first + i * format->width;
        uint64_t bits = mu_integer_at(mapping->bytes + at, format->width, format->big_endian);
        uint64_t token = (bits ^ sign) - sign;
        if (token >= (uint64_t)stream->vocab_size)
            return mu_fail(error, MU_DATA,
                           "%s: token %" PRId64 " (at byte %" PRId64 ") is %s, outside the "
                           "model's vocabulary of %" PRId64,
                           file->path, range.first + i, at,
                           sign ? mu_text_of("%" PRId64, (int64_t)token).text
                                : mu_text_of("%" PRIu64, token).text,
                           stream->vocab_size);
        tokens[i] = (int32_t)token;
    }
    return true;
}

static int compare_token_to_file(const void *key, const void *element)
{
    int64_t token = *(const int64_t *)key;
    const mu_token_file *file = element;
    return token < file->first ? -1 : token >= file->first + file->format.count;
}

bool mu_stream_read(const mu_stream *stream, mu_range range, int32_t *tokens, mu_error *error)
{
    assert(range.first >= 0 && range.count > 0 && range.first + range.count <= stream->tokens);
    const mu_token_file *file = bsearch(&range.first, stream->files, (size_t)stream->file_count,
                                        sizeof *file, compare_token_to_file);
    for (int64_t done = 0; done < range.count; file++) {
        mu_range part = mu_range_overlap(range, (mu_range){file->first, file->format.count});
        if (!read_file(stream, file, (mu_range){part.first - file->first, part.count},
                       tokens + done, error))
            return false;
        done += part.count;
    }
    return true;
}

bool mu_stream_fingerprint(const mu_stream *stream, uint64_t *fingerprint, mu_error *error)
{
    enum { WINDOWS = 64, WINDOW = 1024 };
    int32_t tokens[WINDOW] = {0};
    int64_t count = mu_min(WINDOW, stream->tokens);
    *fingerprint = (uint64_t)stream->tokens;
    for (int window = 0; window < WINDOWS; window++) {
        int64_t first = (int64_t)((__int128)(stream->tokens - count) * window / (WINDOWS - 1));
        if (!mu_stream_read(stream, (mu_range){first, count}, tokens, error))
            return false;
        for (int64_t i = 0; i < count; i++)
            tokens[i] = (int32_t)htole32((uint32_t)tokens[i]);
        *fingerprint = XXH3_64bits_withSeed(tokens, (size_t)count * sizeof *tokens, *fingerprint);
    }
    return true;
}
