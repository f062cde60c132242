#include "daemon/node/line_stream.h"

#include "base/common.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { FIRST_CAPACITY = 4096 };

typedef struct {
    uv_write_t request;
    char text[];
} output;

mu_line_stream *mu_line_stream_new(uv_loop_t *loop, uv_handle_type type, mu_line_handler *on_line,
                                   void *owner)
{
    mu_line_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return NULL;
    *stream = (mu_line_stream){.owner = owner, .limit = 4 * MU_MIB, .on_line = on_line};
    if (type == UV_TCP) {
        uv_tcp_init(loop, &stream->tcp);
        uv_tcp_nodelay(&stream->tcp, 1);
    } else {
        uv_pipe_init(loop, &stream->pipe, 0);
    }
    return stream;
}

static void destroy(uv_handle_t *handle)
{
    free(((mu_line_stream *)handle)->input);
    free(handle);
}

void mu_line_stream_close(mu_line_stream *stream)
{
    if (stream)
        uv_close(&stream->handle, destroy);
}

static void finish_last_line(mu_line_stream *stream)
{
    if (!stream->takes_partial_lines || stream->used == 0 || uv_is_closing(&stream->handle))
        return;
    stream->input[stream->used] = '\0';
    stream->used = 0;
    stream->on_line(stream, stream->input);
}

static void end(mu_line_stream *stream, int status)
{
    finish_last_line(stream);
    stream->status = status;
    if (!uv_is_closing(&stream->handle))
        stream->on_line(stream, NULL);
}

/* With no room left, libuv reports UV_ENOBUFS. */
static void give_buffer(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    mu_line_stream *stream = (mu_line_stream *)handle;
    if (stream->used == stream->capacity && stream->capacity < stream->limit) {
        size_t capacity = stream->capacity ? 2 * stream->capacity : FIRST_CAPACITY;
        char *input = realloc(stream->input, capacity + 1); /* for the NUL of a last line */
        if (input) {
            stream->input = input;
            stream->capacity = capacity;
        }
    }
    *buffer =
        uv_buf_init(stream->input + stream->used, (unsigned)(stream->capacity - stream->used));
}

/* Hands over a full buffer but for its last UTF-8 character, and returns where that begins. */
static char *split_line(mu_line_stream *stream)
{
    char *stop = stream->input + stream->used, *cut = stop - 1;
    while (stop - cut < 4 && (*cut & 0xC0) == 0x80)
        cut--;
    char first = *cut;
    *cut = '\0';
    stream->on_line(stream, stream->input);
    *cut = first;
    return cut;
}

static void on_read(uv_stream_t *base, ssize_t count, const uv_buf_t *buffer)
{
    mu_line_stream *stream = (mu_line_stream *)base;
    if (count < 0) {
        end(stream, (int)count);
        return;
    }
    stream->used += (size_t)count;
    char *line = stream->input, *stop = line + stream->used, *newline;
    while (!uv_is_closing(&stream->handle) &&
           (newline = memchr(line, '\n', (size_t)(stop - line)))) {
        *newline = '\0';
        stream->on_line(stream, line);
        line = newline + 1;
    }
    if (stream->takes_partial_lines && line == stream->input && stream->used >= stream->limit)
        line = split_line(stream);
    stream->used = (size_t)(stop - line);
    memmove(stream->input, line, stream->used);
}

void mu_line_stream_drain(mu_line_stream *stream)
{
    uv_os_fd_t descriptor;
    uv_buf_t buffer;
    while (uv_fileno(&stream->handle, &descriptor) == 0) {
        give_buffer(&stream->handle, 0, &buffer);
        ssize_t count = read(descriptor, buffer.base, buffer.len);
        if (count <= 0)
            break;
        on_read(&stream->base, count, &buffer);
    }
    finish_last_line(stream);
}

int mu_line_stream_read(mu_line_stream *stream)
{
    return uv_read_start(&stream->base, give_buffer, on_read);
}

static void on_connected(uv_connect_t *request, int status)
{
    mu_line_stream *stream = (mu_line_stream *)request->handle;
    if (status < 0 || (status = mu_line_stream_read(stream)) < 0)
        end(stream, status);
}

int mu_line_stream_connect_tcp(mu_line_stream *stream, const struct sockaddr_in *from,
                               const struct sockaddr_in *to)
{
    int status = uv_tcp_bind(&stream->tcp, (const struct sockaddr *)from, 0);
    return status < 0 ? status
                      : uv_tcp_connect(&stream->connecting, &stream->tcp,
                                       (const struct sockaddr *)to, on_connected);
}

void mu_line_stream_connect_unix(mu_line_stream *stream, const char *path)
{
    uv_pipe_connect(&stream->connecting, &stream->pipe, path, on_connected);
}

static void on_written(uv_write_t *request, int status)
{
    free(request);
}

/* The reader then ends the stream, so that no handler runs within a send. */
static void shut_down(mu_line_stream *stream)
{
    uv_os_fd_t descriptor;
    if (uv_fileno(&stream->handle, &descriptor) == 0)
        shutdown(descriptor, SHUT_RDWR);
}

void mu_line_stream_send(mu_line_stream *stream, const char *prefix, const char *text)
{
    size_t length = text ? strlen(prefix) + strlen(text) + 1 : 0;
    output *out = text ? malloc(sizeof *out + length + 1) : NULL;
    if (out) {
        snprintf(out->text, length + 1, "%s%s\n", prefix, text);
        uv_buf_t buffer = uv_buf_init(out->text, (unsigned)length);
        if (uv_write(&out->request, &stream->base, &buffer, 1, on_written) == 0)
            return;
    }
    free(out);
    shut_down(stream);
}

void mu_line_stream_send_json(mu_line_stream *stream, json_t *message)
{
    char *text = json_dumps(message, JSON_COMPACT);
    mu_line_stream_send(stream, "", text);
    free(text);
    json_decref(message);
}
