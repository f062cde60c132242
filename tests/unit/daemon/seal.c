#include "daemon/node/seal.h"

#include <setjmp.h>
#include <sodium.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static const mu_secret KEY = {{1}}, OTHER_KEY = {{2}};

typedef struct {
    mu_seal a, b;
} ends;

static ends shake_hands(const mu_secret *of_a, const mu_secret *of_b)
{
    char *a = mu_seal_greeting("a"), *b = mu_seal_greeting("b");
    ends made = {mu_seal_begin(of_a, a, b), mu_seal_begin(of_b, b, a)};
    free(a);
    free(b);
    return made;
}

static mu_text sealed(mu_seal *seal, const char *text)
{
    return mu_text_of("%s%s", mu_seal_sign(seal, text).text, text);
}

static void lines_pass_both_ways(void **state)
{
    ends e = shake_hands(&KEY, &KEY);
    assert_string_equal(mu_seal_open(&e.b, sealed(&e.a, "one").text), "one");
    assert_string_equal(mu_seal_open(&e.b, sealed(&e.a, "").text), "");
    assert_string_equal(mu_seal_open(&e.a, sealed(&e.b, "two").text), "two");
}

static void another_key_opens_nothing(void **state)
{
    ends e = shake_hands(&KEY, &OTHER_KEY);
    assert_null(mu_seal_open(&e.b, sealed(&e.a, "one").text));
    assert_null(mu_seal_open(&e.a, sealed(&e.b, "one").text));
}

static void a_line_is_good_once_in_its_place(void **state)
{
    ends e = shake_hands(&KEY, &KEY), later = shake_hands(&KEY, &KEY);
    mu_text first = sealed(&e.a, "stop"), second = sealed(&e.a, "stop");
    mu_seal early = e.b;
    assert_null(mu_seal_open(&early, second.text));
    assert_null(mu_seal_open(&later.b, first.text));
    assert_null(mu_seal_open(&e.a, first.text));
    assert_non_null(mu_seal_open(&e.b, first.text));
    assert_null(mu_seal_open(&e.b, first.text));
}

static void any_changed_or_missing_byte_shows(void **state)
{
    ends e = shake_hands(&KEY, &KEY);
    mu_text line = sealed(&e.a, "launch");
    for (size_t at = 0; at < strlen(line.text); at++) {
        mu_text changed = line, cut = line;
        changed.text[at] ^= 1;
        cut.text[at] = '\0';
        ends tries = {e.b, e.b};
        assert_null(mu_seal_open(&tries.a, changed.text));
        assert_null(mu_seal_open(&tries.b, cut.text));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lines_pass_both_ways),
        cmocka_unit_test(another_key_opens_nothing),
        cmocka_unit_test(a_line_is_good_once_in_its_place),
        cmocka_unit_test(any_changed_or_missing_byte_shows),
    };
    return sodium_init() < 0 ? 1 : cmocka_run_group_tests(tests, NULL, NULL);
}
