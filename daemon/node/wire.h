/* Lines over a TCP connection, a Unix socket or a pipe, on a libuv loop. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <uv.h>

typedef struct mu_wire mu_wire;

/* Gets each line without its newline, and at the end NULL; then it must close the wire. */
typedef void mu_line_handler(mu_wire *wire, char *line);

struct mu_wire {
    union {
        uv_handle_t handle;
        uv_stream_t any;
        uv_tcp_t tcp;
        uv_pipe_t pipe;
    };
    void *owner;
    size_t limit; /* a longer line ends the wire */
    int status;   /* at the end: libuv's error */

    mu_line_handler *on_line;
    uv_connect_t connecting;
    char *input;
    size_t used, capacity;
};

/* `type` is UV_TCP or UV_NAMED_PIPE. NULL if memory is short. */
mu_wire *mu_wire_new(uv_loop_t *loop, uv_handle_type type, mu_line_handler *on_line, void *owner);

/* The handler is not called again. NULL is allowed. */
void mu_wire_close(mu_wire *wire);

/* Each starts to read. Lines may be sent at once. The first two return libuv's status. */
int mu_wire_read(mu_wire *wire);
int mu_wire_dial(mu_wire *wire, const struct sockaddr_in *from, const struct sockaddr_in *to);
void mu_wire_connect(mu_wire *wire, const char *path);

/* Sends `prefix` and `text` as one line. A failure shows as the end of the wire. */
void mu_wire_send(mu_wire *wire, const char *prefix, const char *text);

/* Takes over the message. */
void mu_wire_send_json(mu_wire *wire, json_t *message);
