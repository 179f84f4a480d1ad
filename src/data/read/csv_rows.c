// Parses RFC 4180, and finds the table in a file as a spreadsheet exports it. A CSV library cannot
// do the job: it must be told the separator and the header's line, and it misreads files that stray
// from the RFC, such as TSV whose values begin with a quotation.
#include "data/read/csv_rows.h"

#include "base/size.h"
#include "data/read/record_layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { HEADER_SEARCH_ROWS = 32 };

static bool ends_cell(const CsvRows *rows, int byte) {
    return byte == rows->separator || byte == '\n' || byte == CURSOR_END;
}

static void read_plain(CsvRows *rows) {
    while (!ends_cell(rows, cursor_peek(rows->cursor)) && !rows->row->too_large) {
        cells_put(rows->row, cursor_next(rows->cursor));
        cells_put_plain(rows->row, rows->cursor, rows->separator);
    }
}

// Many programs write TSV with no quoting, so `"Yes," she said` means just that.
static Status restore_quotes(CsvRows *rows, int32_t begin, Error *error) {
    Cells *row = rows->row;
    int32_t size = row->text.count - begin;
    cells_put(row, '"');
    cells_put(row, '"');
    TRY(cells_check(row, error));
    memmove(row->text.items + begin + 1, row->text.items + begin, (size_t)size);
    row->text.items[begin] = '"';
    read_plain(rows);
    return STATUS_OK;
}

static Status refuse_quote(const CsvRows *rows, const char *cause, Error *error) {
    const Cells *row = rows->row;
    int32_t column = row->cells.count;
    TRY(cells_check(row, error));
    return REFUSE_ROW(row, error,
                      "column %d (\"%.80s\") %s put the whole value in quotes, and double each "
                      "quote inside it",
                      column + 1,
                      column < rows->names.count ? row->text.items + rows->names.items[column] : "",
                      cause);
}

// In TSV without quoting, a value that opens a quotation swallows the rows up to one that ends in
// a quote. A writer that quotes would have doubled any quote between.
static bool may_be_rows(const CsvRows *rows, int32_t begin) {
    const Cells *row = rows->row;
    if (row->format != DATA_TSV || rows->separator != '\t' || rows->rules->old_rules ||
        rows->names.count == 0 || row->too_large || row->text.count == begin)
        return false;
    const char *value = row->text.items + begin, *end = row->text.items + row->text.count;
    if (!memchr(value, '\n', (size_t)(end - value)) || memchr(value, '"', (size_t)(end - value)))
        return false;
    bool ends_row = row->cells.count + 1 >= size_max(rows->names.count, rows->width);
    if (!ends_row && !memchr(value, '\t', (size_t)(end - value))) // the first would be cut short
        return false;
    for (const char *line = value; line < end;) {
        const char *next = memchr(line, '\n', (size_t)(end - line));
        bool has_tab = memchr(line, '\t', (size_t)((next ? next : end) - line)) ||
                       (line == value && row->cells.count > 0) ||
                       (!next && cursor_peek(rows->cursor) == '\t');
        if (line != next && (*line == '\t' || has_tab != (rows->names.count > 1)))
            return false;
        line = next ? next + 1 : end;
    }
    return true;
}

// Reads a value whose opening quote has been taken.
static Status read_quoted(CsvRows *rows, Error *error) {
    Cursor *cursor = rows->cursor;
    int32_t begin = rows->row->text.count;
    bool needed_quotes = false;
    for (int byte; (byte = cursor_next(cursor)) != '"' || cursor_take(cursor, '"');) {
        if (byte == CURSOR_END || rows->row->too_large)
            return refuse_quote(rows, "is cut off, or opens a quote that is never closed;", error);
        needed_quotes |= byte == '"' || ends_cell(rows, byte);
        cells_put(rows->row, byte);
        cells_put_plain(rows->row, cursor, rows->separator);
    }
    if (rows->separator == '\t' && !needed_quotes && !ends_cell(rows, cursor_peek(cursor)))
        return restore_quotes(rows, begin, error);
    while (cursor_peek(cursor) == ' ')
        cursor_next(cursor);
    if (!ends_cell(rows, cursor_peek(cursor)))
        return refuse_quote(rows, "goes on after its closing quote;", error);
    if (!may_be_rows(rows, begin))
        return STATUS_OK;
    char cause[200];
    snprintf(cause, sizeof cause,
             "has quotes around what may be several rows, up to line %" PRId64
             "; if it is one value, give --data-format csv; if not,",
             cursor->line);
    return refuse_quote(rows, cause, error);
}

// Until there is a header, each cell is its own name. Leaves the cursor at the line break.
static Status read_cells(CsvRows *rows, Error *error) {
    Cursor *cursor = rows->cursor;
    Cells *row = rows->row;
    row->text.count = rows->header_size;
    row->cells.count = 0;
    row->too_large = false;
    row->line = cursor->line;
    bool is_header = rows->names.count == 0;
    bool all_padded = true;
    do {
        int32_t column = row->cells.count;
        Cell cell = {.value = row->text.count};
        cell.name = column < rows->names.count ? rows->names.items[column] : cell.value;
        if (column > 0 && (is_header || rows->padded))
            all_padded &= cursor_take(cursor, ' ');
        if (cursor_take(cursor, '"'))
            TRY(read_quoted(rows, error));
        else
            read_plain(rows);
        TRY(cells_add(row, cell, error));
    } while (cursor_take(cursor, rows->separator));
    if (is_header)
        rows->padded = all_padded && row->cells.count > 1;
    return STATUS_OK;
}

static bool is_blank(const Cells *row, const Cell *cell) {
    return (int32_t)strspn(cell_value(row, cell), " \t") == cell->size;
}

static int32_t count_filled(const Cells *row) {
    int32_t count = 0;
    for (int32_t i = 0; i < row->cells.count; i++)
        count += !is_blank(row, &row->cells.items[i]);
    return count;
}

static int32_t count_to_last_filled(const Cells *row) {
    int32_t count = row->cells.count;
    while (count > 0 && is_blank(row, &row->cells.items[count - 1]))
        count--;
    return count;
}

static bool next_line(Cursor *cursor) {
    cursor_take(cursor, '\n');
    cursor_take_mark(cursor);
    return cursor_peek(cursor) != CURSOR_END;
}

// Takes Excel's first line `sep=;` and returns its separator, or returns 0.
static int take_declared_separator(Cursor *cursor) {
    if (cursor_peek(cursor) == CURSOR_END)
        return 0;
    const char *text = cursor->block.items;
    int32_t quoted = text[0] == '"';
    if (cursor->block.count < 6 + quoted || strncasecmp(text + quoted, "sep=", 4) != 0)
        return 0;
    int separator = (uint8_t)text[quoted + 4];
    if (separator >= 0x80 || separator == '\n' || separator == '"')
        return 0;
    cursor_skip_line(cursor);
    return separator;
}

static Status rewind_rows(CsvRows *rows, int separator, Error *error) {
    TRY(cursor_open(rows->cursor, rows->row->path, error));
    int declared = take_declared_separator(rows->cursor);
    rows->separator = declared ? declared : separator;
    return STATUS_OK;
}

typedef struct {
    int separator;
    int64_t line; // 0 if there is none
    int32_t columns;
    bool has_fields;
} Header;

static bool is_better(Header a, Header b) {
    if (a.has_fields != b.has_fields)
        return a.has_fields;
    return a.line != b.line ? b.line == 0 || (a.line != 0 && a.line < b.line)
                            : a.columns > b.columns;
}

// Known names in the midst of a table are values. Above a header is at most a title, which is
// short, narrower than the table, or set apart. `above` has the filled cells of `count` rows.
static bool follows_table(const CsvRows *rows, int32_t matched, const int32_t *above,
                          int32_t count) {
    int32_t filled = count_filled(rows->row);
    int32_t before = count > 0 ? above[count - 1] : 0;
    if (matched == 1 && before > 1 && before >= filled)
        return true;
    if (rows->rules->old_rules)
        return false;
    int32_t as_wide = 0;
    for (int32_t i = 0; i < count; i++)
        as_wide += above[i] >= filled;
    return matched == 1 && filled > 1 ? as_wide > 0 : as_wide > 1 && before > 0;
}

static Status find_header(CsvRows *rows, Header *header, Error *error) {
    const Cells *row = rows->row;
    TRY(rewind_rows(rows, header->separator, error));
    int32_t above[HEADER_SEARCH_ROWS];
    for (int32_t i = 0; i < HEADER_SEARCH_ROWS && next_line(rows->cursor); i++) {
        Status status = read_cells(rows, error);
        if (status != STATUS_OK) // which may only mean that this is not the separator
            return cursor_status(rows->cursor, status == STATUS_BAD_INPUT ? STATUS_OK : status,
                                 error);
        int32_t filled = count_filled(row);
        int32_t matched = layout_count_matches(row, rows->rules);
        bool has_fields = matched > 0 && !follows_table(rows, matched, above, i);
        if (has_fields || (filled > 0 && header->line == 0))
            *header = (Header){header->separator, row->line, row->cells.count, has_fields};
        if (has_fields)
            break;
        above[i] = filled;
    }
    return cursor_status(rows->cursor, STATUS_OK, error);
}

Status csv_rows_start(CsvRows *rows, Error *error) {
    rows->separator = rows->row->format == DATA_TSV ? '\t' : ',';
    const int separators[] = {rows->separator, rows->separator == ',' ? '\t' : ',', ';', '|'};
    Header best = {.separator = rows->separator};
    for (int32_t i = 0; i < COUNT_OF(separators); i++) {
        Header header = {.separator = separators[i]};
        TRY(find_header(rows, &header, error));
        if (is_better(header, best))
            best = header;
    }

    Cells *row = rows->row;
    TRY(rewind_rows(rows, best.separator, error));
    do {
        if (!next_line(rows->cursor))
            return FAIL(error, STATUS_BAD_INPUT, "%s is empty; fill it or leave it out", row->path);
        TRY(read_cells(rows, error));
    } while (row->line < best.line || count_filled(row) == 0);
    rows->width = row->cells.count;
    row->cells.count = count_to_last_filled(row);
    rows->header_size = row->text.count;
    for (int32_t i = 0; i < row->cells.count; i++)
        if (!ARRAY_PUSH(&row->pool, &rows->names, row->cells.items[i].name))
            return FAIL_NO_MEMORY(error);
    return STATUS_OK;
}

// Joining files repeats the header. In a single column, such a row could as well be a value.
static bool repeats_header(const CsvRows *rows) {
    const Cells *row = rows->row;
    if (rows->names.count < 2 || row->cells.count < rows->names.count)
        return false;
    for (const Cell *cell = row->cells.items; cell < row->cells.items + rows->names.count; cell++)
        if (strcmp(cell_name(row, cell), cell_value(row, cell)) != 0)
            return false;
    return true;
}

static Status refuse_wide(const CsvRows *rows, int32_t filled, Error *error) {
    return REFUSE_ROW(rows->row, error,
                      "the row has %d values, but the header names %d; put quotes around a value "
                      "that holds the separator '%c' or a line break, or give each column a name",
                      filled, rows->names.count, rows->separator);
}

// A spreadsheet writes all rows equally wide, and notes beside some of them have no heading. In
// any other file, such a value may as well be the rest of one that lacks its quotes.
static Status check_notes(CsvRows *rows, Error *error) {
    if (!rows->noted_line || rows->rules->old_rules || (rows->width > 0 && rows->has_unnoted))
        return STATUS_OK;
    rows->row->line = rows->noted_line;
    return refuse_wide(rows, rows->names.count + 1, error);
}

static Status check_width(CsvRows *rows, int32_t filled, Error *error) {
    Cells *row = rows->row;
    int32_t columns = rows->names.count;
    if (row->cells.count != rows->width)
        rows->width = 0;
    if (filled > columns) {
        bool goes_on =
            !rows->rules->old_rules && *cell_value(row, &row->cells.items[columns]) == ' ';
        if (rows->width == 0 || goes_on)
            return refuse_wide(rows, filled, error);
        rows->noted_line = rows->noted_line ? rows->noted_line : row->line;
    }
    rows->has_unnoted |= filled <= columns;
    if (row->cells.count < columns && cursor_peek(rows->cursor) == CURSOR_END)
        return REFUSE_ROW(row, error,
                          "the row is cut off before the field \"%.80s\"; complete or remove it",
                          row->text.items + rows->names.items[row->cells.count]);
    row->cells.count = (int32_t)size_min(row->cells.count, columns);
    return STATUS_OK;
}

Status csv_rows_read(CsvRows *rows, bool *found, Error *error) {
    Cells *row = rows->row;
    int32_t filled = 0;
    row->skippable = false;
    do {
        *found = next_line(rows->cursor);
        if (!*found)
            return check_notes(rows, error);
        TRY(read_cells(rows, error));
        filled = count_to_last_filled(row);
    } while (filled == 0 || repeats_header(rows));
    row->skippable = true;
    return check_width(rows, filled, error);
}
