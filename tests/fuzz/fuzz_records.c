// A file of examples, read as JSON and as CSV or TSV, and checked as text.
#include "data/classes.h"
#include "data/find/contents.h"
#include "data/read/records.h"
#include "fuzzing.h"

#include <string.h>
#include <utf8proc.h>

#define NAME "rows"

static void check_text(RecordText text) {
    require(text.bytes != NULL, "a text of the row's kind is there");
    for (int64_t at = 0, size = 0; at < text.size; at += size) {
        int32_t point = 0;
        size = utf8proc_iterate((const uint8_t *)text.bytes + at, text.size - at, &point);
        require(size > 0, "a text is valid UTF-8");
    }
}

static void check_record(const Record *record) {
    if (record->kind == RECORD_TEXT || record->kind == RECORD_CHAT)
        check_text(record->text);
    if (record->kind == RECORD_PROMPT) {
        check_text(record->prompt);
        check_text(record->completion);
    }
    if (record->kind == RECORD_PAIR) {
        check_text(record->completion);
        check_text(record->rejected);
        require(record->completion.size > 0 && record->rejected.size > 0, "no side is empty");
    }
    if (record->label) {
        const char *name = record->label->name;
        require(label_is_valid(record->label), "a label is within its limits");
        require(record->label->number != NO_NUMBER || *name, "a label has a number or a name");
        check_text((RecordText){name, (int32_t)strlen(name)});
    }
    for (int32_t i = 0; i < record->id_count; i++) {
        int32_t label = record->labels ? record->labels[i] : 0;
        require(record->ids[i] >= 0, "no id is negative");
        require(label >= 0 || label == LABEL_IGNORED, "a label is an id or is ignored");
    }
}

static void read_rows(DataFormat format, RecordRules rules) {
    RecordReader *reader = NULL;
    Error error = {""};
    if (!accepted(records_open(&reader, path_of(NAME).text, format, rules, &error), &error))
        return;
    Record record;
    Record last = {.kind = RECORD_END, .line = 1};
    while (accepted(records_read(reader, &record, &error), &error) && record.kind != RECORD_END) {
        require(record.kind != RECORD_BAD || rules.skips_bad, "rows are skipped only on request");
        require(last.line <= record.line, "lines do not go back");
        check_record(&record);
        last = record;
    }
    records_close(reader);
}

static bool mentions(Part part, const char *word) {
    return memmem(part.data, part.size, word, strlen(word));
}

static Objective choose_objective(Part part) {
    if (mentions(part, "chosen"))
        return OBJECTIVE_DPO;
    return mentions(part, "label") && !mentions(part, "labels") ? OBJECTIVE_CLASSIFY
                                                                : OBJECTIVE_NEXT_TOKEN;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_part(NAME, (Part){data, size});
    RecordRules rules = {.fields.completion = size % 4 == 0 ? "input" : NULL,
                         .templated = size % 5 == 0,
                         .skips_bad = size % 3 == 0};
    rules.objective = choose_objective((Part){data, size});
    read_rows(DATA_JSON, rules);
    read_rows(size % 2 ? DATA_CSV : DATA_TSV, rules);
    Error error = {""};
    accepted(contents_check(path_of(NAME).text, DATA_TEXT, false, &error), &error);
    return 0;
}
