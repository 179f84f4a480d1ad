// Copies JSON values as they are spelled, and quotes those of a table.
#include "data/read/record_chat.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

// clang-format off
const char *const chat_extras[] = {
    "system", "system_prompt", "history", "tools", "functions", "documents", "chat_template_kwargs",
    NULL};
// clang-format on

// A text that spells messages may also be meant as it is, as in a corpus of code or a prompt that
// asks for a chat to be judged.
bool record_is_chat(const Cells *row, const Layout *layout, const Cell *first, const Cell *second,
                    const RecordRules *rules) {
    if (rules->old_rules || layout->kind == LAYOUT_IDS)
        return false;
    if (layout->kind == LAYOUT_CHAT || (second && (rules->templated || second->list_position)))
        return true;
    if (layout->kind == LAYOUT_INSTRUCTION || !cell_has_messages(row, first))
        return false;
    return first->list_position || (second ? cell_has_messages(row, second) : layout->first.given);
}

static bool is_nested(const Cells *row, const Cell *cell) {
    return cell && row->is_json && strchr("[{", *cell_value(row, cell));
}

bool pair_is_chat(const Cells *row, const Cell *prompt, const Cell *chosen, const Cell *rejected,
                  const RecordRules *rules) {
    return rules->templated || is_nested(row, prompt) || is_nested(row, chosen) ||
           is_nested(row, rejected) ||
           (cell_has_messages(row, chosen) && cell_has_messages(row, rejected));
}

static Status add_member(Cells *row, Bytes *line, const char *name, RecordText json, Error *error) {
    bytes_append(&row->pool, line, line->count == 0 ? "{\"" : ",\"", 2);
    bytes_append(&row->pool, line, name, (int64_t)strlen(name));
    bytes_append(&row->pool, line, "\":", 2);
    int32_t begin = line->count;
    bytes_append(&row->pool, line, json.bytes, json.size);
    for (int32_t at = begin; at < line->count; at++)
        if (line->items[at] == '\n')
            line->items[at] = ' ';
    return POOL_STATUS(&row->pool, error);
}

Status chat_line_add_text(Cells *row, Bytes *line, const char *name, RecordText text,
                          Error *error) {
    json_t *value = json_stringn_nocheck(text.bytes, (size_t)text.size);
    char *quoted = value ? json_print(value, JSON_ENCODE_ANY) : NULL;
    Status status =
        quoted ? add_member(row, line, name, (RecordText){quoted, (int32_t)strlen(quoted)}, error)
               : FAIL_NO_MEMORY(error);
    free(quoted);
    json_decref(value);
    return status;
}

Status chat_line_add_cell(Cells *row, Bytes *line, const char *name, const Cell *cell,
                          Error *error) {
    RecordText value = {cell_value(row, cell), cell->size};
    if (cell->dropped)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is larger than the limit of %s; divide it",
                          cell_name(row, cell), text_bytes(RECORD_SIZE_LIMIT).text);
    return (row->is_json ? add_member : chat_line_add_text)(row, line, name, value, error);
}

static bool is_example_field(const Layout *layout, const char *name) {
    return field_names_match(name, layout->first.name) ||
           (layout->second.name && field_names_match(name, layout->second.name)) ||
           (layout->kind == LAYOUT_PAIR && field_names_match(name, layout->optional[0].name));
}

// Two system prompts become one name twice, which the helper refuses.
Status chat_line_finish(Cells *row, const Layout *layout, Bytes *line, Error *error) {
    for (const char *const *name = chat_extras; *name; name++) {
        const Cell *cell = NULL;
        TRY(layout_find_cell(row, (FieldName){.name = *name}, &cell, error));
        if (cell && !cell_is_blank(row, cell) && !is_example_field(layout, *name))
            TRY(chat_line_add_cell(row, line, text_starts_with(*name, "system") ? "system" : *name,
                                   cell, error));
    }
    bytes_append(&row->pool, line, "}\n", 2);
    return POOL_STATUS(&row->pool, error);
}
