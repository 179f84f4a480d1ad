// A data set's texts are unescaped as Jansson would unescape them.
#include "base/size.h"
#include "data/read/json_rows.h"
#include "format/json.h"
#include "support/check.h"

#include <stdio.h>

static void every_pair_of_escapes_is_read_as_jansson_reads_it(void **state) {
    (void)state;
    static const char *const pieces[] = {
        "",        "a",         "é",       "\t",      "\\\"",    "\\\\",    "\\/",
        "\\b\\f",  "\\n\\r\\t", "\\x",     "\\u",     "\\u00e",  "\\u+0e9", "\\u0000",
        "\\u00E9", "\\ud7ff",   "\\ud800", "\\udbff", "\\udc00", "\\udfff", "\\ue000"};
    for (int32_t i = 0; i < COUNT_OF(pieces) * COUNT_OF(pieces); i++) {
        char quoted[32];
        snprintf(quoted, sizeof quoted, "\"%s%s\"", pieces[i / COUNT_OF(pieces)],
                 pieces[i % COUNT_OF(pieces)]);
        json_t *expected = json_loads(quoted, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
        int32_t size = json_rows_unescape(quoted);
        assert_int_equal(size, expected ? (int32_t)json_string_length(expected) : -1);
        if (expected)
            assert_memory_equal(quoted, json_string_value(expected), (size_t)size);
        json_decref(expected);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_pair_of_escapes_is_read_as_jansson_reads_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
