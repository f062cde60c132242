/*
 * Files, end to end, as one array of tokens. Opening reads only their headers; a file is mapped
 * when it is read, and only a few stay open, however many files and streams there are.
 */
#pragma once

#include "data/format.h"

#include <jansson.h>

typedef struct {
    char *path;
    mu_token_format format;
    int64_t first; /* its first token's index in the stream */
} mu_token_file;

/* Starts as all zeros. Streams may share one, and must outlive its contents. */
enum { MU_OPEN_FILES = 16 };
typedef struct {
    struct mu_mapping {
        const mu_token_file *file; /* NULL in a free slot */
        int descriptor;
        uint8_t *bytes;
    } slots[MU_OPEN_FILES];
    int oldest;
} mu_mappings;

/* Set the first three fields, and zero the rest. */
typedef struct {
    mu_mappings *mappings;
    const char *token_dtype; /* used while opening */
    int64_t vocab_size;

    mu_token_file *files; /* without the empty ones */
    int64_t file_count, capacity;
    int64_t tokens;
} mu_stream;

/* `patterns` is a list of names and globs. Free the stream even if this fails. */
bool mu_stream_open(mu_stream *stream, const char *folder, const json_t *patterns, mu_error *error);
void mu_stream_free(mu_stream *stream);
void mu_mappings_close(mu_mappings *mappings);

/* Fails on a token outside the vocabulary, naming its file and offset. */
bool mu_stream_read(const mu_stream *stream, mu_range range, int32_t *tokens, mu_error *error);

/* A hash of the count and of evenly spread windows of values. Checkpoints depend on it. */
bool mu_stream_fingerprint(const mu_stream *stream, uint64_t *fingerprint, mu_error *error);
