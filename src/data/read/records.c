// Turns a file's rows into records: picks out the fields, and checks and decodes their values.
#include "data/read/records.h"

#include "base/text.h"
#include "data/read/csv_rows.h"
#include "data/read/json_rows.h"
#include "data/read/record_chat.h"
#include "data/read/record_ids.h"
#include "data/read/record_label.h"
#include "data/read/unused_fields.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct RecordReader {
    RecordRules rules;
    Cursor cursor;
    Cells row;
    JsonRows json;
    CsvRows csv;
    bool has_rows, has_layout, has_good_row;
    Layout layout;
    Bytes instruction; // with its input
    Bytes chat;
    IdRow ids;
    bool has_prompt; // beside the first row's pair
    Label label;
    json_t *class_names; // the lists that a columnar file has for some columns
};

static bool is_ignored(const RecordReader *reader, const Cell *cell) {
    Names ignored = reader->rules.ignored;
    for (int32_t i = 0; i < ignored.count; i++)
        if (field_names_match(cell_name(&reader->row, cell), ignored.items[i]))
            return true;
    return false;
}

static void drop_ignored(RecordReader *reader) {
    Cells *row = &reader->row;
    int32_t kept = 0;
    for (int32_t i = 0; i < row->cells.count; i++)
        if (!is_ignored(reader, &row->cells.items[i]))
            row->cells.items[kept++] = row->cells.items[i];
    row->cells.count = kept;
}

static Status read_row(RecordReader *reader, bool *found, Error *error) {
    Cells *row = &reader->row;
    Status status = row->is_json ? json_rows_read(&reader->json, found, error)
                                 : csv_rows_read(&reader->csv, found, error);
    reader->has_rows |= *found;
    TRY(status);
    drop_ignored(reader);
    row->skippable &= *found;
    if (!reader->has_rows)
        return FAIL(error, STATUS_BAD_INPUT, "%s has no rows; fill it or leave it out", row->path);
    return STATUS_OK;
}

// A file such as {"version": 1, "data": [{...}, {...}]} has its rows one level down.
static Status unwrap_rows(RecordReader *reader, Error *error) {
    Cells *row = &reader->row;
    const Cell *list = NULL;
    row->skippable = false;
    for (int32_t i = 0; i < row->cells.count; i++) {
        const Cell *cell = &row->cells.items[i];
        if (cell->list_position && list)
            return REFUSE_ROW(row, error,
                              "both \"%.80s\" and \"%.80s\" hold rows; name the one not to use in "
                              "--ignore-fields",
                              cell_name(row, list), cell_name(row, cell));
        list = cell->list_position ? cell : list;
    }
    if (!list)
        return STATUS_OK;
    reader->json.by_lines = false;
    TRY(json_rows_enter(&reader->json, list, error));
    return read_row(reader, &(bool){false}, error);
}

// The cells are looked for now, so that a duplicate column is blamed on the header's line.
static Status choose_layout(RecordReader *reader, Error *error) {
    const Cells *row = &reader->row;
    Layout *layout = &reader->layout;
    const Cell *cell = NULL;
    TRY(layout_choose(row, &reader->rules, layout, error));
    TRY(layout_find_cell(row, layout->first, &cell, error));
    TRY(layout_find_cell(row, layout->second, &cell, error));
    TRY(layout_find_cell(row, layout->optional[0], &cell, error));
    reader->ids.has_labels = reader->has_prompt = cell != NULL;
    TRY(layout_find_cell(row, layout->label, &cell, error));
    reader->has_layout = true;
    return STATUS_OK;
}

// A row without fields may be bad, but several sets of them call for an option.
static Status choose_json_layout(RecordReader *reader, Error *error) {
    Cells *row = &reader->row;
    bool has_fields = layout_count_matches(row, &reader->rules) > 0;
    bool dropped = false;
    for (int32_t i = 0; i < row->cells.count; i++)
        dropped |= reader->json.may_wrap && row->cells.items[i].dropped;
    reader->json.may_wrap = false;
    if (!has_fields && row->format == DATA_JSON && !reader->json.in_wrapper &&
        json_rows_is_whole_file(&reader->json)) {
        TRY(unwrap_rows(reader, error));
    } else if (dropped) {
        reader->json.in_array = false;
        TRY(cursor_open(&reader->cursor, row->path, error));
        TRY(read_row(reader, &(bool){false}, error));
    }
    Status status = choose_layout(reader, error);
    row->skippable &= status == STATUS_OK || !has_fields;
    return status;
}

static Status start(RecordReader *reader, Error *error) {
    const Cells *row = &reader->row;
    const RecordRules *rules = &reader->rules;
    if (!row->is_json) {
        TRY(csv_rows_start(&reader->csv, error));
        drop_ignored(reader);
        return choose_layout(reader, error);
    }
    reader->json.by_lines = data_format_is_columnar(row->format);
    if (reader->json.by_lines) {
        TRY(cursor_open_columnar(&reader->cursor, rules->helper, row->path, row->format,
                                 rules->ignored, error));
        reader->class_names = json_incref(json_object_get(rules->helper->reply, "classes"));
        return STATUS_OK;
    }
    if (rules->skips_bad) {
        TRY(cursor_open(&reader->cursor, row->path, error));
        json_rows_find_lines(&reader->json);
    }
    reader->json.may_wrap = !reader->json.by_lines;
    return cursor_open(&reader->cursor, row->path, error);
}

Status records_open(RecordReader **reader, const char *path, DataFormat format, RecordRules rules,
                    Error *error) {
    RecordReader *made = calloc(1, sizeof *made);
    *reader = NULL;
    if (!made)
        return FAIL_NO_MEMORY(error);
    made->rules = rules;
    Cells *row = &made->row;
    row->path = pool_copy_text(&row->pool, path);
    row->format = format;
    row->is_json = format != DATA_CSV && format != DATA_TSV;
    made->json = (JsonRows){.cursor = &made->cursor, .row = row};
    made->csv = (CsvRows){.cursor = &made->cursor, .row = row, .rules = &made->rules};
    Status status = row->path ? start(made, error) : FAIL_NO_MEMORY(error);
    status = cursor_status(&made->cursor, status, error);
    if (status == STATUS_OK)
        *reader = made;
    else
        records_close(made);
    return status;
}

static void add_paragraph(Pool *pool, Bytes *out, RecordText text) {
    bytes_append(pool, out, text.bytes, text.size);
    bytes_append(pool, out, "\n\n", 2);
}

// Joins the instruction with any input and context, each followed by a blank line.
static Status read_instruction(RecordReader *reader, const Cell *instruction, const Cell *output,
                               RecordText *prompt, Error *error) {
    Cells *row = &reader->row;
    Bytes *joined = &reader->instruction;
    joined->count = 0;
    TRY(cell_text(row, instruction, prompt, error));
    add_paragraph(&row->pool, joined, *prompt);
    for (int32_t i = 0; i < LAYOUT_OPTIONALS; i++) {
        const Cell *cell = NULL;
        RecordText input = {0};
        TRY(layout_find_cell(row, reader->layout.optional[i], &cell, error));
        bool is_null =
            cell && row->is_json && *cell_value(row, cell) != '"' && cell_is_blank(row, cell);
        if (cell && cell != output && !is_null &&
            cell_text(row, cell, &input, error) != STATUS_OK) {
            text_append(error->message, sizeof error->message, ", or give --ignore-fields %s",
                        reader->layout.optional[i].name);
            return STATUS_BAD_INPUT;
        }
        if (input.size > 0)
            add_paragraph(&row->pool, joined, input);
    }
    *prompt = (RecordText){joined->items, joined->count};
    return POOL_STATUS(&row->pool, error);
}

static Status finish_chat(RecordReader *reader, Record *record, Error *error) {
    TRY(chat_line_finish(&reader->row, &reader->layout, &reader->chat, error));
    record->kind = RECORD_CHAT;
    record->text = (RecordText){reader->chat.items, reader->chat.count};
    return STATUS_OK;
}

static Status read_chat(RecordReader *reader, const Cell *first, const Cell *second, Record *record,
                        Error *error) {
    Cells *row = &reader->row;
    Bytes *line = &reader->chat;
    line->count = 0;
    if (reader->layout.kind == LAYOUT_INSTRUCTION) {
        RecordText prompt;
        TRY(read_instruction(reader, first, second, &prompt, error));
        prompt.size -= 2; // the template ends the turn
        TRY(chat_line_add_text(row, line, "prompt", prompt, error));
    } else {
        TRY(chat_line_add_cell(row, line, second ? "prompt" : "messages", first, error));
    }
    if (second)
        TRY(chat_line_add_cell(row, line, "completion", second, error));
    return finish_chat(reader, record, error);
}

static Status read_filled(Cells *row, const Cell *cell, RecordText *text, Error *error) {
    TRY(cell_text(row, cell, text, error));
    if (field_trim(*text).size == 0)
        return REFUSE_ROW(row, error, "the field \"%.80s\" is empty; fill it or remove the row",
                          cell_name(row, cell));
    return STATUS_OK;
}

static Status read_pair(RecordReader *reader, const Cell *chosen, const Cell *rejected,
                        Record *record, Error *error) {
    Cells *row = &reader->row;
    const Cell *prompt = NULL;
    TRY((reader->has_prompt ? layout_need_cell : layout_find_cell)(row, reader->layout.optional[0],
                                                                   &prompt, error));
    if (prompt == chosen || prompt == rejected) {
        row->skippable = false;
        return REFUSE_ROW(row, error,
                          "--prompt-field names a side of the pair; name another field");
    }
    bool is_chat = pair_is_chat(row, prompt, chosen, rejected, &reader->rules);
    TRY(unused_fields_check(row, &reader->layout, is_chat, error));
    if (is_chat) {
        reader->chat.count = 0;
        if (prompt)
            TRY(chat_line_add_cell(row, &reader->chat, "prompt", prompt, error));
        TRY(chat_line_add_cell(row, &reader->chat, "chosen", chosen, error));
        TRY(chat_line_add_cell(row, &reader->chat, "rejected", rejected, error));
        return finish_chat(reader, record, error);
    }
    record->kind = RECORD_PAIR;
    if (prompt)
        TRY(cell_text(row, prompt, &record->prompt, error));
    TRY(read_filled(row, chosen, &record->completion, error));
    return read_filled(row, rejected, &record->rejected, error);
}

static Status read_label(RecordReader *reader, const Cell *text, Record *record, Error *error) {
    Cells *row = &reader->row;
    const Cell *cell = NULL;
    TRY(layout_need_cell(row, reader->layout.label, &cell, error));
    if (cell == text) {
        row->skippable = false;
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is both text and label; give --text-field and "
                          "--label-field different names",
                          cell_name(row, cell));
    }
    record->label = &reader->label;
    return record_read_label(row, cell, json_object_get(reader->class_names, cell_name(row, cell)),
                             &reader->label, error);
}

// A corpus's other fields describe the document, just as they do beside a --text-field. The text is
// taken as a file with those bytes would be.
static Status read_document(RecordReader *reader, const Cell *cell, Record *record, Error *error) {
    static const char mark[] = "\xef\xbb\xbf";
    enum { MARK_SIZE = sizeof mark - 1 };
    Cells *row = &reader->row;
    if (cell->list_position)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" holds a chat or another list, but --stream on joins "
                          "texts; leave --stream out to train on chats as examples",
                          cell_name(row, cell));
    Layout named = reader->layout;
    named.first.given = true;
    TRY(unused_fields_check(row, &named, false, error));
    RecordText text;
    TRY(cell_text(row, cell, &text, error));
    if (text.size >= MARK_SIZE && memcmp(text.bytes, mark, MARK_SIZE) == 0)
        text = (RecordText){text.bytes + MARK_SIZE, text.size - MARK_SIZE};
    *record = (Record){.kind = RECORD_TEXT, .text = text};
    return STATUS_OK;
}

static Status read_fields(RecordReader *reader, Record *record, Error *error) {
    Cells *row = &reader->row;
    const Layout *layout = &reader->layout;
    const Cell *first = NULL, *second = NULL;
    TRY(layout_need_cell(row, layout->first, &first, error));
    if (reader->rules.streams)
        return read_document(reader, first, record, error);
    if (layout->second.name)
        TRY(layout_need_cell(row, layout->second, &second, error));
    if (second && layout->kind == LAYOUT_PAIR)
        return read_pair(reader, first, second, record, error);
    if (second && first == second)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is both prompt and completion; give --prompt-field "
                          "and --completion-field different names",
                          cell_name(row, first));
    bool is_chat = record_is_chat(row, layout, first, second, &reader->rules);
    if (!reader->rules.old_rules)
        TRY(unused_fields_check(row, layout, is_chat, error));
    if (layout->label.name)
        TRY(read_label(reader, first, record, error));
    if (is_chat)
        return read_chat(reader, first, second, record, error);
    if (layout->kind == LAYOUT_IDS) {
        record->kind = RECORD_IDS;
        return record_read_ids(row, layout, reader->rules.old_rules, &reader->ids, record, error);
    }
    record->kind = second ? RECORD_PROMPT : RECORD_TEXT;
    if (!second)
        return (record->label ? read_filled : cell_text)(row, first, &record->text, error);
    TRY(layout->kind == LAYOUT_INSTRUCTION
            ? read_instruction(reader, first, second, &record->prompt, error)
            : cell_text(row, first, &record->prompt, error));
    return cell_text(row, second, &record->completion, error);
}

static Status read_record(RecordReader *reader, Record *record, Error *error) {
    bool found = false;
    TRY(read_row(reader, &found, error));
    if (found && !reader->has_layout)
        TRY(choose_json_layout(reader, error));
    return found ? read_fields(reader, record, error) : STATUS_OK;
}

Status records_read(RecordReader *reader, Record *record, Error *error) {
    *record = (Record){.kind = RECORD_END};
    Status status = read_record(reader, record, error);
    if (status == STATUS_BAD_INPUT && reader->row.skippable && reader->rules.skips_bad) {
        *record = (Record){.kind = RECORD_BAD};
        status = STATUS_OK;
    } else if (status == STATUS_BAD_INPUT && reader->row.skippable &&
               (reader->has_good_row || (reader->rules.streams && reader->has_layout))) {
        records_offer_skipping(error);
    }
    reader->has_good_row |= status == STATUS_OK;
    record->line = reader->row.line;
    return cursor_status(&reader->cursor, status, error);
}

json_t *records_chat_names(const RecordReader *reader) {
    const Layout *layout = &reader->layout;
    if (layout->kind == LAYOUT_PAIR)
        return json_pack("{so}", "prompt", json_path(layout->optional[0].name));
    if (!layout->second.name)
        return json_pack("{so}", "messages", json_path(layout->first.name));
    return json_pack("{so so}", "prompt", json_path(layout->first.name), "completion",
                     json_path(layout->second.name));
}

Status records_offer_skipping(Error *error) {
    text_append(error->message, sizeof error->message, " (--bad-rows skip leaves such rows out)");
    return STATUS_BAD_INPUT;
}

void record_locate(const char *path, DataFormat format, int64_t line, Error *error) {
    error_prefix(error, "%s, %s %" PRId64, path, data_format_is_columnar(format) ? "row" : "line",
                 line);
}

int64_t records_offset(const RecordReader *reader) {
    return reader->cursor.offset;
}

void records_close(RecordReader *reader) {
    if (!reader)
        return;
    cursor_close(&reader->cursor);
    json_decref(reader->class_names);
    pool_free(&reader->row.pool);
    free(reader);
}
