// Holds a row to its limits, and reads its values.
#include "data/read/cells.h"

#include "base/size.h"
#include "base/text.h"
#include "data/read/json_rows.h"

#include <string.h>

void cells_put_plain(Cells *row, Cursor *cursor, int stop) {
    int32_t most =
        (int32_t)size_min(cursor->block.count - cursor->at, RECORD_SIZE_LIMIT - row->text.count);
    if (most <= 0)
        return;
    const char *bytes = cursor->block.items + cursor->at;
    int32_t size = 0;
    while (size < most && bytes[size] != '"' && bytes[size] != '\n' && bytes[size] != (char)stop)
        size++;
    bytes_append(&row->pool, &row->text, bytes, size);
    cursor->at += size;
    cursor->position += size;
}

Status cells_add(Cells *row, Cell cell, Error *error) {
    cell.size = row->text.count - cell.value;
    cells_put(row, '\0');
    TRY(cells_check(row, error));
    if (row->cells.count == CELL_LIMIT)
        return REFUSE_ROW(row, error,
                          "the row has more than the limit of %d fields; remove the unused ones",
                          CELL_LIMIT);
    return ARRAY_PUSH(&row->pool, &row->cells, cell) ? STATUS_OK : FAIL_NO_MEMORY(error);
}

Status cells_check(const Cells *row, Error *error) {
    if (row->too_large)
        return REFUSE_ROW(row, error,
                          "the row is larger than the limit of %s; if no quote or bracket is left "
                          "open, divide it, or save so long a text as a .txt file",
                          text_bytes(RECORD_SIZE_LIMIT).text);
    return POOL_STATUS(&row->pool, error);
}

void cells_locate(const Cells *row, Error *error) {
    record_locate(row->path, row->format, row->line, error);
}

bool cell_is_blank(const Cells *row, const Cell *cell) {
    const char *value = cell_value(row, cell);
    const char *fill = row->is_json ? " \t\n\"[]{}" : " \t\n[]";
    return !cell->dropped && (!value[strspn(value, fill)] ||
                              (row->is_json && (!strcmp(value, "null") || !strcmp(value, "NaN"))));
}

// In a text, a key's quotes are escaped, or are Python's.
static bool has_key(const char *text, const char *key) {
    for (const char *at = text; (at = strstr(at + 1, key));)
        if (strchr("\"'", at[-1]) && at[strlen(key)] && strchr("\\\"'", at[strlen(key)]))
            return true;
    return false;
}

bool cell_has_messages(const Cells *row, const Cell *cell) {
    const char *at = cell_value(row, cell);
    if (cell->list_position)
        return true;
    at += strspn(at, "\" \t\n");
    return *at == '[' && ((has_key(at, "role") && has_key(at, "content")) ||
                          (has_key(at, "from") && has_key(at, "value")));
}

Status cell_refuse_type(const Cells *row, const Cell *cell, const char *needed, Error *error) {
    const char *value = cell_value(row, cell);
    const char *found = *value == '{'   ? "an object"
                        : *value == '[' ? "a list"
                        : *value == '"' ? "a text"
                        : *value        ? value
                                        : "empty";
    return REFUSE_ROW(row, error, "the field \"%.80s\" is %.40s, but must be %s; %s",
                      cell_name(row, cell), found, needed,
                      *value == '{' && row->format == DATA_JSON
                          ? "if pandas wrote the file, pass it orient=\"records\""
                          : "mend or remove the row");
}

Status cell_text(Cells *row, const Cell *cell, RecordText *text, Error *error) {
    char *bytes = row->text.items + cell->value;
    *text = (RecordText){bytes, cell->size};
    if (!row->is_json)
        return STATUS_OK;
    if (*bytes != '"')
        return cell_refuse_type(row, cell, "a text in quotes", error);
    text->size = json_rows_unescape(bytes);
    if (text->size < 0)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" has an invalid escape, half of a surrogate pair or "
                          "a control character; write a backslash as \\\\ and a tab as \\t",
                          cell_name(row, cell));
    return STATUS_OK;
}
