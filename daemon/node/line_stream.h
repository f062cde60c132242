/*
 * Sends and receives lines over a TCP connection, a Unix socket or a pipe, on a libuv loop. No call
 * blocks, and the handler runs within none but the drain. Every failure shows as the end of the
 * stream.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <uv.h>

typedef struct mu_line_stream mu_line_stream;

/* Gets each line without its newline, and at the end NULL; then it must close the stream. */
typedef void mu_line_handler(mu_line_stream *stream, char *line);

struct mu_line_stream {
    union {
        uv_handle_t handle;
        uv_stream_t base;
        uv_tcp_t tcp;
        uv_pipe_t pipe;
    };
    void *owner;
    size_t limit; /* a longer line ends the stream */
    /* Instead, the handler gets such a line in pieces, and also a last line with no newline. */
    bool takes_partial_lines;
    int status; /* at the end: libuv's error */

    mu_line_handler *on_line;
    uv_connect_t connecting;
    char *input;
    size_t used, capacity;
};

/* `type` is UV_TCP or UV_NAMED_PIPE. NULL if memory is short. */
mu_line_stream *mu_line_stream_new(uv_loop_t *loop, uv_handle_type type, mu_line_handler *on_line,
                                   void *owner);

/* The handler is not called again. NULL is allowed. */
void mu_line_stream_close(mu_line_stream *stream);

/* Each starts to read. Lines may be sent at once. The first two return libuv's status. */
int mu_line_stream_read(mu_line_stream *stream);
int mu_line_stream_connect_tcp(mu_line_stream *stream, const struct sockaddr_in *from,
                               const struct sockaddr_in *to);
void mu_line_stream_connect_unix(mu_line_stream *stream, const char *path);

/* Hands over the lines that have arrived, now and within this call. */
void mu_line_stream_drain(mu_line_stream *stream);

/* Sends `prefix` and `text` as one line. A failure shows as the end of the stream. */
void mu_line_stream_send(mu_line_stream *stream, const char *prefix, const char *text);

/* Takes over the message. */
void mu_line_stream_send_json(mu_line_stream *stream, json_t *message);
