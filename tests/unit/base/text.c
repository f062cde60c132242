#include "base/text.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static void long_texts_are_cut_visibly(void **state)
{
    assert_int_equal(strlen(mu_text_of("%255d", 1).text), 255);
    assert_string_equal(mu_text_of("%255d", 1).text + 252, "  1");
    assert_string_equal(mu_text_of("%256d", 1).text + 252, "...");
}

static void sizes_and_durations(void **state)
{
    assert_string_equal(mu_text_size(1023).text, "1023 B");
    assert_string_equal(mu_text_size(3 << 29).text, "1.5 GiB");
    assert_string_equal(mu_text_size(INT64_MAX).text, "8.0 EiB");
    assert_string_equal(mu_text_duration(59.4).text, "59s");
    assert_string_equal(mu_text_duration(59.6).text, "1m 00s");
    assert_string_equal(mu_text_duration(7500).text, "2h 05m");
    assert_string_equal(mu_text_duration(90000).text, "1d 01h");
    assert_string_equal(mu_text_duration(NAN).text, "unknown");
}

static void only_valid_utf8_has_a_length(void **state)
{
    static const char *const valid[] = {"a", "\xc3\xa9", "\xe2\x82\xac", "\xf4\x8f\xbf\xbf"};
    static const char *const invalid[] = {"\x80",         "\xc0\xaf",         "\xe2\x82",
                                          "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xff"};
    for (int i = 0; i < 4; i++)
        assert_int_equal(mu_text_character_length(valid[i]), i + 1);
    for (int i = 0; i < 6; i++)
        assert_int_equal(mu_text_character_length(invalid[i]), 0);
}

static void control_characters_are_escaped(void **state)
{
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    mu_text_write_escaped(stream, "\xc3\xa9\n\x1b[2J\xff\xc2\x9b!");
    fclose(stream);
    assert_string_equal(text, "\xc3\xa9\\x0a\\x1b[2J\\xff\\xc2\\x9b!");
    free(text);
}

static mu_text hint_for(const char *word)
{
    mu_suggestion suggestion = {.word = word};
    mu_suggestion_consider(&suggestion, "train.stems");
    mu_suggestion_consider(&suggestion, "train.steps");
    mu_suggestion_consider(&suggestion, "data.seq_len");
    return suggestion.hint;
}

static void the_closest_word_is_suggested(void **state)
{
    assert_string_equal(hint_for("Train.step").text, "; did you mean \"train.steps\"?");
    assert_string_equal(hint_for("train.seq_len").text, "; did you mean \"data.seq_len\"?");
    assert_string_equal(hint_for("train.epochs").text, "");
    assert_string_equal(hint_for(mu_text_of("%200d", 1).text).text, "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(long_texts_are_cut_visibly),
        cmocka_unit_test(sizes_and_durations),
        cmocka_unit_test(only_valid_utf8_has_a_length),
        cmocka_unit_test(control_characters_are_escaped),
        cmocka_unit_test(the_closest_word_is_suggested),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
