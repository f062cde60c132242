#include "daemon/node/wire.h"

#include "base/common.h"

#include <string.h>
#include <sys/socket.h>

enum { FIRST_CAPACITY = 4096 };

typedef struct {
    uv_write_t request;
    char text[];
} output;

mu_wire *mu_wire_new(uv_loop_t *loop, uv_handle_type type, mu_line_handler *on_line, void *owner)
{
    mu_wire *wire = malloc(sizeof *wire);
    if (!wire)
        return NULL;
    *wire = (mu_wire){.owner = owner, .limit = 4 * MU_MIB, .on_line = on_line};
    if (type == UV_TCP) {
        uv_tcp_init(loop, &wire->tcp);
        uv_tcp_nodelay(&wire->tcp, 1);
    } else {
        uv_pipe_init(loop, &wire->pipe, 0);
    }
    return wire;
}

static void destroy(uv_handle_t *handle)
{
    free(((mu_wire *)handle)->input);
    free(handle);
}

void mu_wire_close(mu_wire *wire)
{
    if (wire)
        uv_close(&wire->handle, destroy);
}

static void end(mu_wire *wire, int status)
{
    wire->status = status;
    if (!uv_is_closing(&wire->handle))
        wire->on_line(wire, NULL);
}

/* With no room left, libuv reports UV_ENOBUFS. */
static void give_buffer(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    mu_wire *wire = (mu_wire *)handle;
    if (wire->used == wire->capacity && wire->capacity < wire->limit) {
        size_t capacity = wire->capacity ? 2 * wire->capacity : FIRST_CAPACITY;
        char *input = realloc(wire->input, capacity);
        if (input) {
            wire->input = input;
            wire->capacity = capacity;
        }
    }
    *buffer = uv_buf_init(wire->input + wire->used, (unsigned)(wire->capacity - wire->used));
}

static void on_read(uv_stream_t *any, ssize_t count, const uv_buf_t *buffer)
{
    mu_wire *wire = (mu_wire *)any;
    if (count < 0) {
        end(wire, (int)count);
        return;
    }
    wire->used += (size_t)count;
    char *line = wire->input, *stop = line + wire->used, *newline;
    while (!uv_is_closing(&wire->handle) && (newline = memchr(line, '\n', (size_t)(stop - line)))) {
        *newline = '\0';
        wire->on_line(wire, line);
        line = newline + 1;
    }
    wire->used = (size_t)(stop - line);
    memmove(wire->input, line, wire->used);
}

int mu_wire_read(mu_wire *wire)
{
    return uv_read_start(&wire->any, give_buffer, on_read);
}

static void on_connected(uv_connect_t *request, int status)
{
    mu_wire *wire = (mu_wire *)request->handle;
    if (status < 0 || (status = mu_wire_read(wire)) < 0)
        end(wire, status);
}

int mu_wire_dial(mu_wire *wire, const struct sockaddr_in *from, const struct sockaddr_in *to)
{
    int status = uv_tcp_bind(&wire->tcp, (const struct sockaddr *)from, 0);
    return status < 0 ? status
                      : uv_tcp_connect(&wire->connecting, &wire->tcp, (const struct sockaddr *)to,
                                       on_connected);
}

void mu_wire_connect(mu_wire *wire, const char *path)
{
    uv_pipe_connect(&wire->connecting, &wire->pipe, path, on_connected);
}

static void on_written(uv_write_t *request, int status)
{
    free(request);
}

/* The reader then ends the wire, so that no handler runs within a send. */
static void break_off(mu_wire *wire)
{
    uv_os_fd_t descriptor;
    if (uv_fileno(&wire->handle, &descriptor) == 0)
        shutdown(descriptor, SHUT_RDWR);
}

void mu_wire_send(mu_wire *wire, const char *prefix, const char *text)
{
    size_t length = text ? strlen(prefix) + strlen(text) + 1 : 0;
    output *out = text ? malloc(sizeof *out + length + 1) : NULL;
    if (out) {
        snprintf(out->text, length + 1, "%s%s\n", prefix, text);
        uv_buf_t buffer = uv_buf_init(out->text, (unsigned)length);
        if (uv_write(&out->request, &wire->any, &buffer, 1, on_written) == 0)
            return;
    }
    free(out);
    break_off(wire);
}

void mu_wire_send_json(mu_wire *wire, json_t *message)
{
    char *text = json_dumps(message, JSON_COMPACT);
    mu_wire_send(wire, "", text);
    free(text);
    json_decref(message);
}
