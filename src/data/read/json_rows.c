// Splits a stream of JSON into rows, and each row into names and values, by following its quotes
// and brackets. Jansson cannot do the job: it would hold a whole array in memory, and refuse a row
// for a NaN in a field that nobody reads. Texts are unescaped here too, since they are most of a
// data set's bytes, one thread reads them all, and Jansson doubles the time that takes.
#include "data/read/json_rows.h"

#include "format/json.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { SURVEYED_LINES = 64, SMALL_LIST = 1 << 20 };

static bool ends_row(const JsonRows *rows, int byte) {
    return byte == CURSOR_END || (byte == '\n' && rows->by_lines);
}

static void skip_spaces(const JsonRows *rows) {
    for (int next; ((next = cursor_peek(rows->cursor)) == ' ' || next == '\n' || next == '\t') &&
                   !ends_row(rows, next);)
        cursor_next(rows->cursor);
}

static bool take_mark(const JsonRows *rows, int mark) {
    skip_spaces(rows);
    return cursor_take(rows->cursor, mark);
}

void json_rows_find_lines(JsonRows *rows) {
    Cursor *cursor = rows->cursor;
    int32_t lines = 0, whole = 0;
    skip_spaces(rows);
    bool is_array = cursor_peek(cursor) == '[';
    while (!is_array && lines < SURVEYED_LINES && cursor_peek(cursor) != CURSOR_END) {
        int first = cursor_peek(cursor), last = 0;
        for (int byte; (byte = cursor_next(cursor)) != '\n' && byte != CURSOR_END;)
            last = isspace(byte) ? last : byte;
        lines += last != 0;
        whole += first == '{' && last == '}';
    }
    rows->by_lines = whole > 0 && 2 * whole >= lines;
}

// `cell` is the field that was being read, or was read last; NULL if there is none.
static Status refuse(JsonRows *rows, const Cell *cell, const char *expected, Error *error) {
    const Cells *row = rows->row;
    TRY(cells_check(row, error));
    char field[128] = "";
    if (cell)
        snprintf(field, sizeof field, " at the field \"%.80s\"", cell_name(row, cell));
    if (ends_row(rows, cursor_peek(rows->cursor)))
        return REFUSE_ROW(row, error, "the row is cut off%s; complete or remove it", field);
    return REFUSE_ROW(row, error,
                      "the row is cut off or is not valid JSON%s: expected %s on line %" PRId64,
                      field, expected, rows->cursor->line);
}

// Takes the rest of a string, and copies it without its closing quote.
static bool copy_string(Cursor *cursor, Cells *row) {
    for (bool escaped = false; !row->too_large;) {
        if (!escaped)
            cells_put_plain(row, cursor, '\\');
        int byte = cursor_peek(cursor);
        if (byte == CURSOR_END || byte == '\n')
            break;
        cursor_next(cursor);
        if (byte == '"' && !escaped)
            return true;
        escaped = byte == '\\' && !escaped;
        cells_put(row, byte);
    }
    return false;
}

static Status read_string(JsonRows *rows, const Cell *cell, Error *error) {
    if (!copy_string(rows->cursor, rows->row))
        return refuse(rows, cell, "a closing quote (a line break in a text is written \\n)", error);
    cells_put(rows->row, '"');
    return STATUS_OK;
}

// Reads a list or an object whose opening bracket has been taken.
static Status read_nested(JsonRows *rows, Cell *cell, Error *error) {
    Cells *row = rows->row;
    bool in_string = false, escaped = false;
    for (int64_t depth = 1; depth > 0;) {
        int byte = cursor_peek(rows->cursor);
        bool is_large = row->too_large || (rows->may_wrap && row->text.count > SMALL_LIST);
        if (is_large && cell->list_position && !cell->dropped) {
            row->text.count = cell->value + 1;
            row->too_large = false;
            cell->dropped = true;
        }
        if (in_string && byte == '\n')
            return refuse(rows, cell, "a closing quote (a line break in a text is written \\n)",
                          error);
        if (ends_row(rows, byte) || row->too_large)
            return refuse(rows, cell, "a closing bracket", error);
        cursor_next(rows->cursor);
        if (!cell->dropped)
            cells_put(row, byte);
        in_string ^= byte == '"' && !escaped;
        escaped = in_string && byte == '\\' && !escaped;
        if (!in_string)
            depth += (byte == '[' || byte == '{') - (byte == ']' || byte == '}');
    }
    return STATUS_OK;
}

static bool is_in_word(int byte) {
    return isalnum(byte) || byte == '-' || byte == '+' || byte == '.';
}

static Status read_value(JsonRows *rows, Cell *cell, Error *error) {
    Cursor *cursor = rows->cursor;
    skip_spaces(rows);
    int first = cursor_peek(cursor);
    if (first != '"' && first != '[' && first != '{' && !is_in_word(first))
        return refuse(rows, cell, "a value", error);
    cells_put(rows->row, cursor_next(cursor));
    if (first == '"')
        return read_string(rows, cell, error);
    if (is_in_word(first)) {
        while (is_in_word(cursor_peek(cursor)))
            cells_put(rows->row, cursor_next(cursor));
        return STATUS_OK;
    }
    skip_spaces(rows);
    if (first == '[' && cursor_peek(cursor) == '{')
        cell->list_position = cursor->position;
    return read_nested(rows, cell, error);
}

// Rewrites in place a name that has its quotes. One with a broken escape stays as it is spelled.
static Status unescape_name(char *quoted, int32_t size, Error *error) {
    json_t *name = NULL;
    Status status = json_parse(quoted, size, "a name", 0, &name, error);
    if (status == STATUS_OK)
        memcpy(quoted + 1, json_string_value(name), json_string_length(name) + 1);
    json_decref(name);
    return status == STATUS_BAD_INPUT ? STATUS_OK : status;
}

static Status read_name(JsonRows *rows, Cell *cell, Error *error) {
    Cells *row = rows->row;
    int32_t begin = row->text.count;
    cells_put(row, '"');
    if (!take_mark(rows, '"') || !copy_string(rows->cursor, row))
        return refuse(rows, NULL, "a name in double quotes", error);
    cells_put(row, '"');
    TRY(cells_check(row, error));
    char *quoted = row->text.items + begin;
    int32_t size = row->text.count - begin;
    if (memchr(quoted, '\\', (size_t)size))
        TRY(unescape_name(quoted, size, error));
    quoted[size - 1] = '\0';
    *cell = (Cell){.name = begin + 1, .value = row->text.count};
    return STATUS_OK;
}

// Reads a row whose opening brace has been taken.
static Status read_members(JsonRows *rows, Error *error) {
    Cursor *cursor = rows->cursor;
    while (!take_mark(rows, '}')) {
        Cell cell = {0};
        TRY(read_name(rows, &cell, error));
        if (!take_mark(rows, ':'))
            return refuse(rows, &cell, "':'", error);
        TRY(read_value(rows, &cell, error));
        TRY(cells_add(rows->row, cell, error));
        if (!take_mark(rows, ',') && cursor_peek(cursor) != '}')
            return refuse(rows, &cell, "',' or '}'", error);
    }
    return STATUS_OK;
}

// Skips all that may stand between two rows. Returns false if no row can follow.
static bool find_row(JsonRows *rows) {
    Cursor *cursor = rows->cursor;
    while (rows->in_array || !rows->in_wrapper) {
        skip_spaces(rows);
        if (!rows->by_lines && cursor_take(cursor, rows->in_array ? ']' : '['))
            rows->in_array = !rows->in_array;
        else if (!cursor_take(cursor, ',') && !cursor_take(cursor, '\n') &&
                 !cursor_take_mark(cursor))
            return cursor_peek(cursor) != CURSOR_END;
    }
    return false;
}

static Status read_row(JsonRows *rows, bool *found, Error *error) {
    Cells *row = rows->row;
    *found = find_row(rows);
    row->text.count = row->cells.count = 0;
    row->too_large = false;
    row->line = rows->cursor->line;
    if (!*found && rows->in_array)
        return REFUSE_ROW(row, error, "the file is cut off before its closing ']'; copy it again");
    if (!*found)
        return STATUS_OK;
    int first = cursor_next(rows->cursor);
    if (first == '`' || first == '#' || first == '/')
        return REFUSE_ROW(row, error, "%s is not JSON; remove the line",
                          first == '`' ? "a Markdown code fence" : "a comment");
    if (first != '{')
        return REFUSE_ROW(row, error,
                          "expected a row, which is a JSON object such as {\"text\": \"...\"}; "
                          "mend or remove the line");
    return read_members(rows, error);
}

Status json_rows_read(JsonRows *rows, bool *found, Error *error) {
    Status status = read_row(rows, found, error);
    rows->row->skippable = status == STATUS_OK || rows->by_lines;
    if (status != STATUS_OK && rows->by_lines)
        cursor_skip_line(rows->cursor);
    return status;
}

bool json_rows_is_whole_file(JsonRows *rows) {
    while (take_mark(rows, '\n'))
        continue;
    return !rows->in_array && cursor_peek(rows->cursor) == CURSOR_END;
}

Status json_rows_enter(JsonRows *rows, const Cell *list, Error *error) {
    Cursor *cursor = rows->cursor;
    TRY(cursor_open(cursor, rows->row->path, error));
    while (cursor->position < list->list_position && cursor_peek(cursor) != CURSOR_END)
        cursor_next(cursor);
    rows->in_array = rows->in_wrapper = true;
    return STATUS_OK;
}

// Takes the escape \uXXXX and returns its UTF-16 unit, or returns -1.
static int32_t take_unit(const char **at) {
    if (strncmp(*at, "\\u", 2) != 0)
        return -1;
    char digits[5] = "";
    strncat(digits, *at + 2, 4);
    *at += 2 + strlen(digits);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (int32_t)strtol(digits, NULL, 16) : -1;
}

// Takes an escape and returns its code point, or returns -1.
static int32_t take_escape(const char **at) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, (*at)[1], sizeof letters - 1);
    if (letter) {
        *at += 2;
        return meanings[letter - letters];
    }
    int32_t high = take_unit(at);
    if (high < 0xd800 || high > 0xdfff)
        return high;
    int32_t low = high < 0xdc00 ? take_unit(at) : -1;
    return low < 0xdc00 || low > 0xdfff ? -1 : 0x10000 + (high - 0xd800) * 0x400 + low - 0xdc00;
}

int32_t json_rows_unescape(char *quoted) {
    char *out = quoted;
    for (const char *at = quoted + 1; *at != '"';) {
        if ((uint8_t)*at < ' ')
            return -1;
        if (*at != '\\') {
            *out++ = *at++;
            continue;
        }
        int32_t point = take_escape(&at);
        if (point < 0)
            return -1;
        out += utf8proc_encode_char(point, (uint8_t *)out);
    }
    return (int32_t)(out - quoted);
}
