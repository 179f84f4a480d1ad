// JSON's limits and tolerances, and the checked reading of fields.
#include "format/json.h"
#include "support/check.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static Status parse(const char *text, json_t **value, Error *error) {
    return json_parse(text, (int64_t)strlen(text), "a.json", 0, value, error);
}

static void a_byte_order_mark_is_skipped_and_utf16_is_named(void **state) {
    (void)state;
    Error error;
    json_t *value = NULL;
    assert_ok(parse("\xef\xbb\xbf[7]\r\n", &value, &error));
    assert_int_equal(json_integer_value(json_array_get(value, 0)), 7);
    json_decref(value);
    assert_fails(json_parse("\xff\xfe{\0}\0", 6, "a", 0, &value, &error), STATUS_BAD_INPUT,
                 "UTF-16");
    assert_fails(json_parse("{\0}\0", 4, "a", 0, &value, &error), STATUS_BAD_INPUT, "UTF-16");
}

static void a_syntax_error_names_the_file_and_line(void **state) {
    (void)state;
    Error error;
    json_t *value = NULL;
    assert_fails(parse("{\n\"a\": 1,\n}", &value, &error), STATUS_BAD_INPUT,
                 "a.json is not valid JSON: line 3");
    assert_fails(parse("{}\n {}", &value, &error), STATUS_BAD_INPUT,
                 "line 2, column 2: more text follows the value");
    assert_fails(parse("1, 2", &value, &error), STATUS_BAD_INPUT, "more text follows the value");
    assert_fails(parse("[1", &value, &error), STATUS_BAD_INPUT, "end of file");
    assert_fails(parse("", &value, &error), STATUS_BAD_INPUT, "not valid JSON");
    assert_fails(parse("\"\\", &value, &error), STATUS_BAD_INPUT, "not valid JSON");
}

static void nesting_is_limited_but_not_within_strings(void **state) {
    (void)state;
    Error error;
    json_t *value = NULL;
    char text[2 * JSON_MAX_NESTING + 8] = "";
    memset(text, '[', JSON_MAX_NESTING);
    memset(text + JSON_MAX_NESTING, ']', JSON_MAX_NESTING);
    assert_ok(parse(text, &value, &error));
    json_decref(value);
    memset(text, '[', sizeof text - 1);
    assert_fails(parse(text, &value, &error), STATUS_BAD_INPUT, "levels deep");
    text[0] = text[2] = text[sizeof text - 2] = '"';
    text[1] = '\\';
    assert_ok(parse(text, &value, &error));
    json_decref(value);
}

static void only_integers_beyond_64_bits_become_reals(void **state) {
    (void)state;
    Error error;
    json_t *value = NULL;
    assert_ok(parse("[1000000000000000019884624838656, 9223372036854775807, -9223372036854775809,"
                    "0.50000000000000000000000, \"99999999999999999999\"]",
                    &value, &error));
    assert_true(json_real_value(json_array_get(value, 0)) == 1e30);
    assert_true(json_integer_value(json_array_get(value, 1)) == INT64_MAX);
    assert_true(json_real_value(json_array_get(value, 2)) == -0x1p63);
    assert_true(json_real_value(json_array_get(value, 3)) == 0.5);
    assert_string_equal(json_string_value(json_array_get(value, 4)), "99999999999999999999");
    json_decref(value);
}

static int32_t allocations, first_failure, last_failure;

static void *allocate_or_fail(size_t size) {
    if (++allocations < first_failure || allocations > last_failure)
        return malloc(size);
    errno = ENOMEM;
    return NULL;
}

// Jansson's token buffer grows at 16, 32 and 64 bytes, so some of these tokens end just there.
static void a_failed_allocation_is_reported_wherever_a_token_ends(void **state) {
    (void)state;
    Error error;
    json_set_alloc_funcs(allocate_or_fail, free);
    for (int32_t variant = 0; variant < 4 * 70; variant++) {
        char text[128];
        snprintf(text, sizeof text, variant & 1 ? "[\"%0*d\", 1]" : "[0.%0*d, 1]", variant / 4, 7);
        json_t *value = NULL;
        allocations = first_failure = last_failure = 0;
        assert_ok(parse(text, &value, &error));
        json_decref(value);
        for (int32_t count = allocations; ++first_failure <= count;) {
            allocations = 0;
            last_failure = variant & 2 ? INT32_MAX : first_failure;
            assert_fails(parse(text, &value, &error), STATUS_NO_MEMORY, "out of memory");
        }
    }
    json_set_alloc_funcs(malloc, free);
}

static void fields_fall_back_and_keep_the_first_failure(void **state) {
    (void)state;
    Error error;
    json_t *value = NULL;
    assert_ok(parse("{\"n\": 3, \"none\": null, \"rate\": 0.1, \"on\": 1}", &value, &error));
    Fields fields = {.object = value, .file = "a.json", .parent = "top", .error = &error};
    assert_int_equal(field_integer(&fields, "n", 5, 3, 3), 3);
    assert_int_equal(field_integer(&fields, "none", 5, 1, 9), 5);
    assert_true(field_real(&fields, "n", 0, 0, 9) == 3);
    assert_ok(fields.status);
    assert_int_equal(field_integer(&fields, "rate", 5, 1, 9), 1);
    assert_false(field_flag(&fields, "on", false));
    assert_fails(fields.status, STATUS_BAD_INPUT,
                 "a.json: \"top.rate\" is 0.1, but must be a whole number from 1 to 9");
    json_decref(value);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_byte_order_mark_is_skipped_and_utf16_is_named),
        cmocka_unit_test(a_syntax_error_names_the_file_and_line),
        cmocka_unit_test(nesting_is_limited_but_not_within_strings),
        cmocka_unit_test(only_integers_beyond_64_bits_become_reals),
        cmocka_unit_test(a_failed_allocation_is_reported_wherever_a_token_ends),
        cmocka_unit_test(fields_fall_back_and_keep_the_first_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
