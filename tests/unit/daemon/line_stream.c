#include "daemon/node/line_stream.h"

#include "base/common.h"

#include <fcntl.h>
#include <locale.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

enum { LIMIT = 8192, MAX_TEXT = 4 * LIMIT };

typedef enum { BY_END_OF_FILE, BY_DRAIN } ending;

typedef struct {
    char text[MAX_TEXT]; /* all lines, with nothing between them */
    size_t length;
    int status;
} received;

static void collect(mu_line_stream *stream, char *line)
{
    received *all = stream->owner;
    if (!line) {
        all->status = stream->status;
        mu_line_stream_close(stream);
        return;
    }
    assert_int_not_equal(mbstowcs(NULL, line, 0), (size_t)-1); /* no character is cut */
    all->length += (size_t)snprintf(all->text + all->length, MAX_TEXT - all->length, "%s", line);
}

static received pass_through(const char *text, bool takes_partial_lines, ending how)
{
    received all = {0};
    uv_loop_t loop;
    int ends[2];
    assert_int_equal(uv_loop_init(&loop), 0);
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    assert_int_equal(write(ends[1], text, strlen(text)), strlen(text));
    mu_line_stream *stream = mu_line_stream_new(&loop, UV_NAMED_PIPE, collect, &all);
    assert_non_null(stream);
    stream->limit = LIMIT;
    stream->takes_partial_lines = takes_partial_lines;
    uv_pipe_open(&stream->pipe, ends[0]);
    mu_line_stream_read(stream);
    if (how == BY_DRAIN) {
        mu_line_stream_drain(stream);
        mu_line_stream_close(stream);
    }
    close(ends[1]);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
    return all;
}

/* Characters of every width meet the ends of the buffer at every offset. */
static void partial_lines_arrive_with_all_their_characters(void **state)
{
    static const char *const characters[] = {"a", "\u00e9", "\u2588", "\U0001F600"};
    static const int sizes[] = {LIMIT / 2, LIMIT, 3 * LIMIT};
    static char text[MAX_TEXT];
    for (int i = 0; i < MU_COUNT(characters) * MU_COUNT(sizes) * 4; i++) {
        const char *character = characters[i / 4 % MU_COUNT(characters)];
        char *end = stpcpy(text, &"xxx"[i % 4]);
        while (end - text < sizes[i / 4 / MU_COUNT(characters)])
            end = stpcpy(end, character);
        assert_string_equal(pass_through(text, true, BY_END_OF_FILE).text, text);
        assert_string_equal(pass_through(text, true, BY_DRAIN).text, text);
    }
}

static void a_stream_of_messages_takes_only_whole_lines(void **state)
{
    assert_string_equal(pass_through("whole\nhalf", false, BY_END_OF_FILE).text, "whole");
    static char text[LIMIT + 2];
    memset(text, 'a', LIMIT);
    text[LIMIT] = '\n';
    received all = pass_through(text, false, BY_END_OF_FILE);
    assert_int_equal(all.length, 0);
    assert_int_equal(all.status, UV_ENOBUFS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(partial_lines_arrive_with_all_their_characters),
        cmocka_unit_test(a_stream_of_messages_takes_only_whole_lines),
    };
    return setlocale(LC_CTYPE, "C.UTF-8") ? cmocka_run_group_tests(tests, NULL, NULL) : 1;
}
