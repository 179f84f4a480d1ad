// Prints each row of a file of examples as a line of JSON, or the error with status 2.
//
//     print_records FILE [text=NAME] [prompt=NAME] [completion=NAME] [ignore=NAME] [lines]
//         [templated] [skip] [old]
#include "base/size.h"
#include "base/text.h"
#include "data/read/records.h"

#include <jansson.h>
#include <stdio.h>
#include <string.h>

static void add_text(json_t *row, const char *name, RecordText text) {
    if (text.bytes)
        json_object_set_new(row, name, json_stringn(text.bytes, (size_t)text.size));
}

static void add_ids(json_t *row, const char *name, const int32_t *ids, int32_t count) {
    if (!ids)
        return;
    json_t *list = json_array();
    for (int32_t i = 0; i < count; i++)
        json_array_append_new(list, json_integer(ids[i]));
    json_object_set_new(row, name, list);
}

static Status print_rows(RecordReader *reader, bool with_lines, Error *error) {
    for (;;) {
        Record record;
        TRY(records_read(reader, &record, error));
        if (record.kind == RECORD_END)
            return STATUS_OK;
        json_t *row = json_object();
        if (with_lines)
            json_object_set_new(row, "line", json_integer(record.line));
        if (record.kind == RECORD_BAD)
            json_object_set_new(row, "bad", json_integer(record.line));
        add_text(row, record.kind == RECORD_CHAT ? "chat" : "text", record.text);
        add_text(row, "prompt", record.prompt);
        add_text(row, "completion", record.completion);
        add_ids(row, "input_ids", record.ids, record.id_count);
        add_ids(row, "labels", record.labels, record.id_count);
        json_dumpf(row, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(row);
    }
}

static Status print_file(const char *path, RecordRules rules, bool with_lines, Error *error) {
    DataFormat format = DATA_TEXT;
    TRY(data_format_find(path, &format, error));
    if (!data_format_holds_examples(format))
        return FAIL(error, STATUS_BAD_INPUT, "%s is a stream of tokens", path);
    RecordReader *reader = NULL;
    TRY(records_open(&reader, path, format, rules, error));
    Status status = print_rows(reader, with_lines, error);
    records_close(reader);
    return status;
}

static const char *find_setting(const char **arguments, const char *prefix) {
    for (; *arguments; arguments++)
        if (text_starts_with(*arguments, prefix))
            return *arguments + strlen(prefix);
    return NULL;
}

int main(int count, const char **arguments) {
    if (count < 2)
        return 1;
    const char **settings = arguments + 2;
    const char *ignored[8];
    int32_t ignored_count = 0;
    for (const char **at = settings; *at && ignored_count < COUNT_OF(ignored); at++)
        if (text_starts_with(*at, "ignore="))
            ignored[ignored_count++] = *at + strlen("ignore=");
    RecordRules rules = {
        .fields = {find_setting(settings, "text="), find_setting(settings, "prompt="),
                   find_setting(settings, "completion="), NULL},
        .ignored = {ignored, .count = ignored_count},
        .templated = find_setting(settings, "templated"),
        .skips_bad = find_setting(settings, "skip"),
        .old_rules = find_setting(settings, "old"),
    };
    Error error;
    Status status = print_file(arguments[1], rules, find_setting(settings, "lines"), &error);
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", error.message);
    return status == STATUS_OK ? 0 : status == STATUS_BAD_INPUT ? 2 : 1;
}
