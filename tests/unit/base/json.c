#include "base/json.h"

#include "base/random.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

/* The value as it is shown, or the error. */
static mu_text relaxed(const char *given)
{
    mu_error error;
    mu_text text = mu_text_of("%s", given);
    int64_t size = (int64_t)strlen(given);
    mu_json_relax(text.text, size);
    json_t *value = mu_json_parse(text.text, size, MU_CONFIG, &error);
    text = value ? mu_json_show(value) : mu_text_of("%.16s", error.text);
    json_decref(value);
    return text;
}

static void comments_and_trailing_commas_are_accepted(void **state)
{
    assert_string_equal(relaxed("\xef\xbb\xbf{\"a\": [1, /* , */ ], // }\n # x\n}").text,
                        "{\"a\": [1]}");
    assert_string_equal(relaxed("[\"// \\\" ,] #\",]").text, "[\"// \\\" ,] #\"]");
}

static void errors_keep_their_place(void **state)
{
    assert_string_equal(relaxed("/*\n*/[,]").text, "line 2, column 4");
    assert_string_equal(relaxed("[1,,]").text, "line 1, column 4");
    assert_string_equal(relaxed("[1 /* ]").text, "line 1, column 4");
    assert_string_equal(relaxed("{\"a\":1,\n\"a\":2}").text, "line 2, column 3");
    assert_string_equal(relaxed("\"\\").text, "line 1, column 2");
}

static bool parses(const char *text, int64_t size)
{
    mu_error error;
    json_t *value = mu_json_parse(text, size, MU_DATA, &error);
    bool parsed = value;
    json_decref(value);
    assert_true(parsed || (error.code == MU_DATA && strstr(error.text, "more than")));
    return parsed;
}

static void depth_and_size_are_limited(void **state)
{
    static char text[2 * MU_JSON_MAX_VALUES + 3];
    for (int64_t depth = MU_JSON_MAX_DEPTH; depth <= MU_JSON_MAX_DEPTH + 1; depth++) {
        memset(text, '[', (size_t)depth);
        memset(text + depth, ']', (size_t)depth);
        assert_int_equal(parses(text, 2 * depth), depth == MU_JSON_MAX_DEPTH);
    }
    for (size_t i = 1; i < sizeof text; i++)
        text[i] = ",0"[i % 2];
    text[sizeof text - 1] = ']';
    assert_false(parses(text, sizeof text));
}

static void reals_are_short_and_exact(void **state)
{
    assert_string_equal(relaxed("[0.02, -1e-15, 3.0, 10, \"0.10\"]").text,
                        "[0.02, -1e-15, 3.0, 10, \"0.10\"]");
    for (uint64_t i = 0; i < 3000; i++) {
        uint64_t bits = mu_random(4, i);
        json_t *value = mu_json_number(ldexp((double)(int64_t)bits, (int)(bits % 2200) - 1137));
        json_t *again = json_loads(mu_json_show(value).text, JSON_DECODE_ANY, NULL);
        assert_true(json_equal(value, again));
        json_decref(value);
        json_decref(again);
    }
    assert_true(json_is_null(mu_json_number(NAN)));
}

static void any_bytes_become_text(void **state)
{
    json_t *value = mu_json_text("a\xff\xc3\xa9");
    assert_string_equal(json_string_value(value), "a\xef\xbf\xbd\xc3\xa9");
    json_decref(value);
}

static void getters_survive_other_types(void **state)
{
    json_t *object = json_pack("{si si ss s[is]}", "n", 5, "minus", -1, "s", "x", "list", 1, "y");
    int64_t count;
    assert_string_equal(mu_json_get_text(object, "s"), "x");
    assert_string_equal(mu_json_get_text(object, "n"), "");
    assert_int_equal(mu_json_get_integer(object, "absent"), 0);
    assert_true(mu_json_get_count(object, "n", 5, &count) && count == 5);
    assert_false(mu_json_get_count(object, "n", 4, &count));
    assert_false(mu_json_get_count(object, "minus", 4, &count));
    assert_false(mu_json_get_count(object, "s", 4, &count));
    assert_true(mu_json_lists(json_object_get(object, "list"), "y"));
    assert_false(mu_json_lists(object, "x"));
    json_decref(object);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(comments_and_trailing_commas_are_accepted),
        cmocka_unit_test(errors_keep_their_place),
        cmocka_unit_test(depth_and_size_are_limited),
        cmocka_unit_test(reals_are_short_and_exact),
        cmocka_unit_test(any_bytes_become_text),
        cmocka_unit_test(getters_survive_other_types),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
