// Guards Jansson's parser against deep nesting and huge integers, and words its errors.
#include "format/json.h"

#include "base/file.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXACT_DIGITS = 17 }; // enough for any double

// The place after the string that opens at `at`.
static int64_t skip_string(const char *text, int64_t size, int64_t at) {
    for (at++; at < size && text[at] != '"'; at++)
        at += text[at] == '\\';
    return at < size ? at + 1 : size;
}

static bool nests_too_deeply(const char *text, int64_t size) {
    int64_t depth = 0;
    for (int64_t at = 0; at < size && depth <= JSON_MAX_NESTING;) {
        depth += (text[at] == '[' || text[at] == '{') - (text[at] == ']' || text[at] == '}');
        at = text[at] == '"' ? skip_string(text, size, at) : at + 1;
    }
    return depth > JSON_MAX_NESTING;
}

static bool is_in_number(char letter) {
    return isdigit((unsigned char)letter) || (letter && strchr("+-.eE", letter));
}

static bool is_huge_integer(const char *number, int64_t length) {
    bool negative = length > 0 && *number == '-';
    for (int64_t at = negative; at < length; at++)
        if (!isdigit((unsigned char)number[at]))
            return false;
    const char *largest = negative ? "-9223372036854775808" : "9223372036854775807";
    int64_t most = (int64_t)strlen(largest);
    return length > most || (length == most && memcmp(number, largest, (size_t)most) > 0);
}

// Copies the text with ".0" after each huge integer, so it grows by less than an eighth.
static int64_t mark_huge_integers(char *out, const char *text, int64_t size) {
    int64_t written = 0;
    for (int64_t at = 0, end = 0; at < size; at = end) {
        end = text[at] == '"' ? skip_string(text, size, at) : at + 1;
        while (is_in_number(text[at]) && end < size && is_in_number(text[end]))
            end++;
        memcpy(out + written, text + at, (size_t)(end - at));
        written += end - at;
        if (is_huge_integer(text + at, end - at)) {
            out[written++] = '.';
            out[written++] = '0';
        }
    }
    return written;
}

static bool opens_with(const char *text, int64_t size, const char *mark) {
    return size >= (int64_t)strlen(mark) && memcmp(text, mark, strlen(mark)) == 0;
}

Status json_parse(const char *text, int64_t size, const char *name, size_t flags, json_t **value,
                  Error *error) {
    *value = NULL;
    if (opens_with(text, size, "\xff\xfe") || opens_with(text, size, "\xfe\xff") ||
        (size >= 2 && !text[0] != !text[1]))
        return FAIL(error, STATUS_BAD_INPUT, "%s is in UTF-16 or UTF-32; save it as UTF-8", name);
    if (opens_with(text, size, "\xef\xbb\xbf")) {
        text += 3;
        size -= 3;
    }
    if (nests_too_deeply(text, size))
        return FAIL(error, STATUS_BAD_INPUT, "%s nests more than %d levels deep", name,
                    JSON_MAX_NESTING);
    flags |= JSON_DECODE_ANY;
    json_error_t fault;
    *value = json_loadb(text, (size_t)size, flags, &fault);
    if (!*value && json_error_code(&fault) == json_error_numeric_overflow) {
        char *marked = malloc((size_t)(size + size / 8 + 1));
        if (!marked)
            return FAIL_NO_MEMORY(error);
        *value = json_loadb(marked, (size_t)mark_huge_integers(marked, text, size), flags, &fault);
        free(marked);
    }
    if (*value)
        return STATUS_OK;
    if (!fault.text[0] || json_error_code(&fault) == json_error_out_of_memory)
        return FAIL_NO_MEMORY(error);
    return FAIL(error, STATUS_BAD_INPUT, "%s is not valid JSON: line %d, column %d: %s", name,
                fault.line, fault.column, fault.text);
}

Status json_read_object(const char *path, int64_t limit, json_t **object, Error *error) {
    *object = NULL;
    Pool pool = {0};
    char *text = NULL;
    int64_t size = 0;
    Status status = file_read_whole(&pool, path, limit, &text, &size, error);
    if (status == STATUS_OK)
        status = json_parse(text, size, path, JSON_ALLOW_NUL, object, error);
    pool_free(&pool);
    if (status != STATUS_OK || json_is_object(*object))
        return status;
    json_decref(*object);
    *object = NULL;
    return FAIL(error, STATUS_BAD_INPUT, "%s must hold a JSON object, {...}", path);
}

// Jansson's default of 17 digits would turn 0.1 into 0.10000000000000001.
static char *dump_briefly(const json_t *value, size_t flags) {
    flags |= JSON_ENCODE_ANY;
    for (size_t digits = EXACT_DIGITS - 2; digits < EXACT_DIGITS; digits++) {
        char *text = json_dumps(value, flags | JSON_REAL_PRECISION(digits));
        json_t *again = text ? json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL) : NULL;
        bool exact = json_equal(value, again);
        json_decref(again);
        if (exact)
            return text;
        free(text);
    }
    return json_dumps(value, flags | JSON_REAL_PRECISION(EXACT_DIGITS));
}

Status json_write_file(const char *path, const json_t *value, Error *error) {
    char *text = dump_briefly(value, JSON_INDENT(2));
    if (!text)
        return FAIL_NO_MEMORY(error);
    size_t length = strlen(text);
    text[length] = '\n';
    Status status = file_write_whole(path, text, (int64_t)length + 1, error);
    free(text);
    return status;
}

const json_t *field_find(const Fields *fields, const char *name) {
    const json_t *value = json_object_get(fields->object, name);
    return json_is_null(value) ? NULL : value;
}

void field_refuse(Fields *fields, const char *name, const char *format, ...) {
    if (fields->status != STATUS_OK)
        return;
    char rest[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest, sizeof rest, format, arguments);
    va_end(arguments);
    const json_t *value = json_object_get(fields->object, name);
    char *shown = value ? dump_briefly(value, 0) : NULL;
    fields->status = FAIL(fields->error, STATUS_BAD_INPUT, "%s: \"%s%s%s\" is %.80s, but %s",
                          fields->file, fields->parent ? fields->parent : "",
                          fields->parent ? "." : "", name, shown ? shown : "absent", rest);
    free(shown);
}

int64_t field_integer(Fields *fields, const char *name, int64_t fallback, int64_t low,
                      int64_t high) {
    const json_t *value = field_find(fields, name);
    int64_t number = value ? json_integer_value(value) : fallback;
    if ((!value || json_is_integer(value)) && number >= low && number <= high)
        return number;
    field_refuse(fields, name, "must be a whole number from %" PRId64 " to %" PRId64 "%s", low,
                 high,
                 json_is_real(value) || json_is_string(value) ? ", without a point or quotes" : "");
    return low;
}

double field_real(Fields *fields, const char *name, double fallback, double low, double high) {
    const json_t *value = field_find(fields, name);
    double number = value ? json_number_value(value) : fallback;
    if ((!value || json_is_number(value)) && number >= low && number <= high)
        return number;
    field_refuse(fields, name, "must be a number from %g to %g", low, high);
    return low;
}

bool field_flag(Fields *fields, const char *name, bool fallback) {
    const json_t *value = field_find(fields, name);
    if (value && !json_is_boolean(value))
        field_refuse(fields, name, "must be true or false");
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

const char *field_text(Fields *fields, const char *name, const char *fallback) {
    const json_t *value = field_find(fields, name);
    const char *text = json_string_value(value);
    if (text && strlen(text) == json_string_length(value))
        return text;
    if (value)
        field_refuse(fields, name, "must be a string without NUL characters");
    return fallback;
}
