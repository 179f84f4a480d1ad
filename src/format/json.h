// Reading and writing JSON with Jansson, and reading an object's fields with checks.
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

enum { JSON_MAX_NESTING = 100, JSON_MAX_VALUES = 1 << 22 };

// Parses any JSON value. `flags` may hold JSON_ALLOW_NUL and JSON_REJECT_DUPLICATES. A UTF-8
// byte-order mark is skipped, and an integer beyond 64 bits (tokenizer_config.json has them)
// becomes a real. Messages start with `name`. The caller releases the value with json_decref.
Status json_parse(const char *text, int64_t size, const char *name, size_t flags, json_t **value,
                  Error *error);

// Reads a file of at most `limit` bytes that holds one object.
Status json_read_object(const char *path, int64_t limit, json_t **object, Error *error);

// Reads an object from a folder's file, or gives NULL if the folder has no such file.
Status json_read_if_present(const char *folder, const char *name, int64_t limit, json_t **object,
                            Error *error);

// Prints with Jansson's encoding `flags`, and reals in the fewest digits that keep them all exact.
// The caller frees the text, which is NULL if memory runs out.
char *json_print(const json_t *value, size_t flags);

// Both write indented JSON to a file that appears whole or not at all. Here and in json_put, a NULL
// value means that memory ran out while it was made.
Status json_write_file(const char *path, const json_t *value, Error *error);
Status json_write_into(const char *folder, const char *name, const json_t *value, Error *error);

Status json_put(json_t *object, const char *name, json_t *value, Error *error); // takes the value

// Both take the two values, and return the first with the second added. They give NULL if either is
// NULL or memory runs out, so a run of them is checked once.
json_t *json_with_item(json_t *array, json_t *item);
json_t *json_with_member(json_t *object, const char *name, json_t *value);

const char *json_text(const json_t *object, const char *name); // NULL unless that is a string
int32_t json_id(const json_t *value); // -1 unless it is a whole number from 0 to INT32_MAX - 1

json_t *json_real_or_null(double value); // JSON has no NaN or infinity

json_t *json_path(const char *text); // a string, escaped if it is not UTF-8, as JSON must be

// These turn a hash into a string of 16 hexadecimal digits, and back. Any other value reads as 0.
json_t *json_hash(uint64_t hash);
uint64_t json_hash_value(const json_t *value);

// Reads one object's fields. After a failure, `status` keeps the first one and the functions still
// return something in range, so a run of reads is checked once. Null counts as absent.
typedef struct {
    const json_t *object;
    const char *file;   // for messages
    const char *parent; // for messages: the field that holds this object, or NULL
    Status status;
    Error *error;
} Fields;

const json_t *field_find(const Fields *fields, const char *name); // NULL if absent
int64_t field_integer(Fields *fields, const char *name, int64_t fallback, int64_t low,
                      int64_t high);
double field_real(Fields *fields, const char *name, double fallback, double low, double high);
bool field_flag(Fields *fields, const char *name, bool fallback);
const char *field_text(Fields *fields, const char *name, const char *fallback);

// Fails with `<file>: "<name>" is <its value>, but <the rest>`.
void field_refuse(Fields *fields, const char *name, const char *format, ...) PRINTF_LIKE(3);
