// Reads and writes files of JSON, and checks the fields of an object.
#include "format/json.h"

#include "base/file.h"
#include "base/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXACT_DIGITS = 17 }; // enough for any double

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

Status json_read_if_present(const char *folder, const char *name, int64_t limit, json_t **object,
                            Error *error) {
    *object = NULL;
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    return path_exists(path) ? json_read_object(path, limit, object, error) : STATUS_OK;
}

// json_dumps is not used, since it leaves out part of a key if memory runs out there.
static char *dump(const json_t *value, size_t flags) {
    size_t size = json_dumpb(value, NULL, 0, flags);
    char *text = size ? calloc(size + 1, 1) : NULL;
    if (text && json_dumpb(value, text, size, flags) == size)
        return text;
    free(text);
    return NULL;
}

// Jansson's default of 17 digits would turn 0.1 into 0.10000000000000001.
char *json_print(const json_t *value, size_t flags) {
    for (size_t digits = EXACT_DIGITS - 2;; digits++) {
        char *text = dump(value, flags | JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        if (!text || digits == EXACT_DIGITS)
            return text;
        json_t *again = NULL;
        Status status =
            json_parse(text, (int64_t)strlen(text), "", JSON_ALLOW_NUL, &again, IGNORED_ERROR);
        bool exact = json_equal(value, again);
        json_decref(again);
        if (exact)
            return text;
        free(text);
        if (status == STATUS_NO_MEMORY)
            return NULL;
    }
}

Status json_write_file(const char *path, const json_t *value, Error *error) {
    char *text = json_print(value, JSON_INDENT(2));
    if (!text)
        return FAIL_NO_MEMORY(error);
    size_t length = strlen(text);
    text[length] = '\n';
    Status status = file_write_whole(path, text, (int64_t)length + 1, error);
    free(text);
    return status;
}

Status json_write_into(const char *folder, const char *name, const json_t *value, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    return json_write_file(path, value, error);
}

Status json_put(json_t *object, const char *name, json_t *value, Error *error) {
    return json_object_set_new(object, name, value) == 0 ? STATUS_OK : FAIL_NO_MEMORY(error);
}

json_t *json_with_item(json_t *array, json_t *item) {
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

json_t *json_with_member(json_t *object, const char *name, json_t *value) {
    if (json_object_set_new(object, name, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

const char *json_text(const json_t *object, const char *name) {
    return json_string_value(json_object_get(object, name));
}

int32_t json_id(const json_t *value) {
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    return id >= 0 && id < INT32_MAX ? (int32_t)id : -1;
}

json_t *json_path(const char *text) {
    json_t *string = json_string(text);
    if (string)
        return string;
    char escaped[PATH_MAX];
    text_escape(escaped, sizeof escaped, text);
    return json_string(escaped);
}

json_t *json_hash(uint64_t hash) {
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, hash);
    return json_string(digits);
}

uint64_t json_hash_value(const json_t *value) {
    return json_string_length(value) == 16 ? strtoull(json_string_value(value), NULL, 16) : 0;
}

json_t *json_real_or_null(double value) {
    return isfinite(value) ? json_real(value) : json_null();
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
    char *shown = value ? json_print(value, 0) : NULL;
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
