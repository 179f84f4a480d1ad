// Turns a file's rows into records: picks out the fields, and checks and decodes their values.
#include "data/read/records.h"

#include "data/read/csv_rows.h"
#include "data/read/json_rows.h"
#include "data/read/record_layout.h"
#include "format/json.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

struct RecordReader {
    Cursor cursor;
    Cells row;
    JsonRows json;
    CsvRows csv;
    Layout layout;
    bool row_waits;    // the first one, which was read to choose the layout
    bool has_labels;   // as the first row has or not
    Bytes instruction; // with its input
    Ids ids, labels;
};

static Status read_row(RecordReader *reader, bool *found, Error *error) {
    return reader->row.is_json ? json_rows_read(&reader->json, found, error)
                               : csv_rows_read(&reader->csv, found, error);
}

static Status read_first_row(RecordReader *reader, Error *error) {
    TRY(read_row(reader, &reader->row_waits, error));
    if (!reader->row_waits)
        return FAIL(error, STATUS_BAD_INPUT, "%s has no rows; fill it or leave it out",
                    reader->row.path);
    return STATUS_OK;
}

// A file such as {"version": 1, "data": [{...}, {...}]} has its rows one level down.
static Status unwrap_rows(RecordReader *reader, Error *error) {
    const Cells *row = &reader->row;
    const Cell *list = NULL;
    for (int32_t i = 0; i < row->cells.count; i++) {
        const Cell *cell = &row->cells.items[i];
        if (layout_is_chat(row, cell))
            return STATUS_OK;
        if (cell->list_position && list)
            return REFUSE_ROW(row, error,
                              "both \"%.80s\" and \"%.80s\" hold rows; save the ones to use in a "
                              "file of their own, as with jq '.[\"%.80s\"]'",
                              cell_name(row, list), cell_name(row, cell), cell_name(row, list));
        list = cell->list_position ? cell : list;
    }
    if (!list)
        return STATUS_OK;
    TRY(json_rows_enter(&reader->json, list, error));
    return read_first_row(reader, error);
}

static Status start(RecordReader *reader, const RecordFields *fields, Error *error) {
    const Cells *row = &reader->row;
    if (row->is_json) {
        TRY(cursor_open(&reader->cursor, row->path, error));
        TRY(read_first_row(reader, error));
        if (layout_count_matches(row, fields) == 0 && json_rows_is_whole_file(&reader->json))
            TRY(unwrap_rows(reader, error));
    } else {
        TRY(csv_rows_start(&reader->csv, fields, error));
    }
    Layout *layout = &reader->layout;
    const Cell *cell = NULL;
    TRY(layout_choose(row, fields, layout, error));
    // The cells are looked for now, so that a duplicate column is blamed on the header's line.
    TRY(layout_find_cell(row, layout->first, &cell, error));
    TRY(layout_find_cell(row, layout->second, &cell, error));
    TRY(layout_find_cell(row, layout->optional, &cell, error));
    reader->has_labels = layout->kind == LAYOUT_IDS && cell;
    return row->is_json ? STATUS_OK : read_first_row(reader, error);
}

Status records_open(RecordReader **reader, const char *path, DataFormat format, RecordFields fields,
                    Error *error) {
    RecordReader *made = calloc(1, sizeof *made);
    *reader = NULL;
    if (!made)
        return FAIL_NO_MEMORY(error);
    Cells *row = &made->row;
    row->path = pool_copy_text(&row->pool, path);
    row->is_json = format == DATA_JSON;
    made->json = (JsonRows){.cursor = &made->cursor, .row = row};
    made->csv = (CsvRows){
        .cursor = &made->cursor, .row = row, .separator = format == DATA_TSV ? '\t' : ','};
    Status status = row->path ? start(made, &fields, error) : FAIL_NO_MEMORY(error);
    status = cursor_status(&made->cursor, status, error);
    if (status == STATUS_OK)
        *reader = made;
    else
        records_close(made);
    return status;
}

static Status need_cell(const Cells *row, FieldName field, const Cell **cell, Error *error) {
    TRY(layout_find_cell(row, field, cell, error));
    if (!*cell)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is missing, which the %s has; add it or remove the "
                          "row",
                          field.name, row->is_json ? "first row" : "header");
    return STATUS_OK;
}

static Status refuse_type(const Cells *row, const Cell *cell, const char *needed, Error *error) {
    const char *value = cell_value(row, cell);
    const char *found = *value == '{'   ? "an object"
                        : *value == '[' ? "a list"
                        : *value == '"' ? "a text"
                        : *value        ? value
                                        : "empty";
    return REFUSE_ROW(row, error, "the field \"%.80s\" is %.40s, but must be %s; %s",
                      cell_name(row, cell), found, needed,
                      *value == '{' ? "if pandas wrote the file, pass it orient=\"records\""
                                    : "mend or remove the row");
}

// Bad JSON gives NULL. The parser's own message would count lines from the value's start.
static Status parse_cell(const Cells *row, const Cell *cell, json_t **value, Error *error) {
    Status status =
        json_parse(cell_value(row, cell), cell->size, "a value", JSON_ALLOW_NUL, value, error);
    return status == STATUS_BAD_INPUT ? STATUS_OK : status;
}

static Status decode_text(Cells *row, const Cell *cell, RecordText *text, Error *error) {
    char *bytes = row->text.items + cell->value;
    *text = (RecordText){bytes, cell->size};
    if (!row->is_json)
        return STATUS_OK;
    if (cell->list_position)
        return layout_refuse_chat(row, cell, error);
    if (*bytes != '"')
        return refuse_type(row, cell, "a text in quotes", error);
    text->size = json_rows_unescape(bytes);
    if (text->size < 0)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" has an invalid escape, half of a surrogate pair or "
                          "a control character; write a backslash as \\\\ and a tab as \\t",
                          cell_name(row, cell));
    return STATUS_OK;
}

static Status read_pair(RecordReader *reader, Record *record, Error *error) {
    Cells *row = &reader->row;
    const Cell *prompt = NULL;
    const Cell *completion = NULL;
    TRY(need_cell(row, reader->layout.first, &prompt, error));
    TRY(need_cell(row, reader->layout.second, &completion, error));
    if (prompt == completion)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is both prompt and completion; give --prompt-field "
                          "and --completion-field different names",
                          cell_name(row, prompt));
    TRY(decode_text(row, prompt, &record->prompt, error));
    return decode_text(row, completion, &record->completion, error);
}

static void add_paragraph(Pool *pool, Bytes *out, RecordText text) {
    bytes_append(pool, out, text.bytes, text.size);
    bytes_append(pool, out, "\n\n", 2);
}

static Status read_instruction(RecordReader *reader, Record *record, Error *error) {
    Cells *row = &reader->row;
    const Cell *cell = NULL;
    RecordText input = {0};
    TRY(read_pair(reader, record, error));
    TRY(layout_find_cell(row, reader->layout.optional, &cell, error));
    if (cell && cell_value(row, cell) != record->completion.bytes &&
        !(row->is_json && strcmp(cell_value(row, cell), "null") == 0))
        TRY(decode_text(row, cell, &input, error));
    Bytes *joined = &reader->instruction;
    joined->count = 0;
    add_paragraph(&row->pool, joined, record->prompt);
    if (input.size > 0)
        add_paragraph(&row->pool, joined, input);
    record->prompt = (RecordText){joined->items, joined->count};
    return POOL_STATUS(&row->pool, error);
}

static Status copy_ids(Cells *row, const Cell *cell, const json_t *list, bool are_labels, Ids *ids,
                       Error *error) {
    int32_t count = (int32_t)json_array_size(list);
    ids->count = 0;
    if (!ARRAY_RESERVE(&row->pool, ids, count))
        return FAIL_NO_MEMORY(error);
    for (; ids->count < count; ids->count++) {
        const json_t *item = json_array_get(list, (size_t)ids->count);
        double id = json_is_number(item) ? json_number_value(item) : -1;
        bool is_id = id >= 0 && id <= INT32_MAX && id == (int32_t)id;
        if (!is_id && !(are_labels && id == LABEL_IGNORED))
            return REFUSE_ROW(row, error,
                              "item %d of the field \"%.80s\" is not a token id, which is a whole "
                              "number from 0%s; mend or remove the row",
                              ids->count + 1, cell_name(row, cell), are_labels ? ", or -100" : "");
        ids->items[ids->count] = (int32_t)id;
    }
    return STATUS_OK;
}

// Reads a list that is spelled as programs write ids, several times as fast as Jansson does.
// Returns false for any other text, valid or not.
static bool read_plain_ids(Pool *pool, const char *at, bool are_labels, Ids *ids) {
    ids->count = 0;
    for (char mark = '['; *at == mark && ids->count < JSON_MAX_VALUES; mark = ',') {
        at += at[1] == ' ' ? 2 : 1;
        char *end = NULL;
        long id = strtol(at, &end, 10);
        bool is_id = isdigit((uint8_t)*at) && (*at != '0' || end == at + 1) && id <= INT32_MAX;
        bool is_ignored = are_labels && id == LABEL_IGNORED && end == at + strlen("-100");
        if (!(is_id || is_ignored) || !ARRAY_PUSH(pool, ids, (int32_t)id))
            return false;
        at = end;
    }
    return ids->count > 0 && strcmp(at, "]") == 0;
}

static Status decode_ids(Cells *row, const Cell *cell, bool are_labels, Ids *ids, Error *error) {
    if (read_plain_ids(&row->pool, cell_value(row, cell), are_labels, ids))
        return STATUS_OK;
    json_t *list = NULL;
    TRY(parse_cell(row, cell, &list, error));
    Status status =
        json_is_array(list)
            ? copy_ids(row, cell, list, are_labels, ids, error)
            : refuse_type(row, cell, "at most 4 million whole numbers, such as [5, 17]", error);
    json_decref(list);
    return status;
}

// All ids up to the last target are attended to, so padding is harmless only after it.
static Status check_padding(Cells *row, const Record *record, Error *error) {
    const Cell *cell = NULL;
    TRY(layout_find_cell(row, (FieldName){.name = "attention_mask"}, &cell, error));
    if (!cell || !strchr(cell_value(row, cell), '0'))
        return STATUS_OK;
    int32_t used = record->id_count;
    while (record->labels && used > 0 && record->labels[used - 1] == LABEL_IGNORED)
        used--;
    json_t *mask = NULL;
    TRY(parse_cell(row, cell, &mask, error));
    int32_t at = 0;
    for (; at < used; at++) {
        const json_t *item = json_array_get(mask, (size_t)at);
        if (json_is_number(item) && json_number_value(item) == 0)
            break;
    }
    json_decref(mask);
    if (at < used)
        return REFUSE_ROW(
            row, error,
            "item %d of the field \"%.80s\" marks padding, which would be trained on; "
            "tokenise without padding, or pad on the right and label it -100",
            at + 1, cell_name(row, cell));
    return STATUS_OK;
}

static Status read_ids(RecordReader *reader, Record *record, Error *error) {
    Cells *row = &reader->row;
    const Cell *cell = NULL;
    TRY(need_cell(row, reader->layout.first, &cell, error));
    TRY(decode_ids(row, cell, false, &reader->ids, error));
    record->ids = reader->ids.items;
    record->id_count = reader->ids.count;
    TRY(reader->has_labels ? need_cell(row, reader->layout.optional, &cell, error)
                           : layout_find_cell(row, reader->layout.optional, &cell, error));
    if (!cell)
        return STATUS_OK;
    TRY(decode_ids(row, cell, true, &reader->labels, error));
    if (reader->labels.count != reader->ids.count)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" has %d items for %d ids; give each id a label, "
                          "unshifted, with -100 where it is not to be trained",
                          cell_name(row, cell), reader->labels.count, reader->ids.count);
    record->labels = reader->labels.items;
    return STATUS_OK;
}

static Status read_record(RecordReader *reader, Record *record, Error *error) {
    bool found = reader->row_waits;
    reader->row_waits = false;
    if (!found)
        TRY(read_row(reader, &found, error));
    *record = (Record){.kind = RECORD_END, .line = reader->row.line};
    if (!found)
        return STATUS_OK;
    const Cell *cell = NULL;
    switch (reader->layout.kind) {
    case LAYOUT_TEXT:
        record->kind = RECORD_TEXT;
        TRY(need_cell(&reader->row, reader->layout.first, &cell, error));
        return decode_text(&reader->row, cell, &record->text, error);
    case LAYOUT_PROMPT:
        record->kind = RECORD_PROMPT;
        return read_pair(reader, record, error);
    case LAYOUT_INSTRUCTION:
        record->kind = RECORD_PROMPT;
        return read_instruction(reader, record, error);
    default:
        record->kind = RECORD_IDS;
        TRY(read_ids(reader, record, error));
        return check_padding(&reader->row, record, error);
    }
}

Status records_read(RecordReader *reader, Record *record, Error *error) {
    return cursor_status(&reader->cursor, read_record(reader, record, error), error);
}

int64_t records_offset(const RecordReader *reader) {
    return reader->cursor.text.offset;
}

void records_close(RecordReader *reader) {
    if (!reader)
        return;
    cursor_close(&reader->cursor);
    pool_free(&reader->row.pool);
    free(reader);
}
