// One row of a JSON or CSV file as named values, before any of them has a meaning.
#pragma once

#include "base/pool.h"
#include "data/read/cursor.h"
#include "data/read/records.h"

enum { CELL_LIMIT = 1 << 16 }; // in a row

typedef struct {
    int32_t name, value; // offsets in the row's text, where each is followed by NUL
    int32_t size;        // of the value
    // In JSON, a list of objects may hold all the file's rows. This is the cursor's position at its
    // first object; for other values it is 0.
    int64_t list_position;
    bool dropped; // it is such a list, and too large to keep
} Cell;

// Set the first three members, and zero the rest.
typedef struct {
    const char *path;
    DataFormat format;
    bool is_json; // the values are spelled as in JSON; otherwise they are plain text
    int64_t line; // where the row begins
    Pool pool;    // check it for failure once the row is read
    Bytes text;
    ARRAY(Cell) cells;
    bool too_large; // the row exceeds its limit, and the excess was dropped
    bool skippable; // its end is known, and no option would mend it, so reading can go on after it
} Cells;

static inline void cells_put(Cells *row, int byte) {
    if (row->text.count >= RECORD_SIZE_LIMIT)
        row->too_large = true;
    else if (ARRAY_RESERVE(&row->pool, &row->text, 1))
        row->text.items[row->text.count++] = (char)byte;
}

// A shortcut for long texts: moves some of the cursor's bytes to the row, but no quote, line break
// or `stop`, and none beyond the row's limit.
void cells_put_plain(Cells *row, Cursor *cursor, int stop);

// Ends the value that began at cell.value.
Status cells_add(Cells *row, Cell cell, Error *error);

// Refuses a row that is too large, or for which memory ran out.
Status cells_check(const Cells *row, Error *error);

static inline const char *cell_name(const Cells *row, const Cell *cell) {
    return row->text.items + cell->name;
}

static inline const char *cell_value(const Cells *row, const Cell *cell) {
    return row->text.items + cell->value;
}

// Whether the value is empty or spaces, or null, NaN or an empty list or object.
bool cell_is_blank(const Cells *row, const Cell *cell);

// Whether the value is a list of messages, or a text that spells one.
bool cell_has_messages(const Cells *row, const Cell *cell);

// Gives a text value, unescaped in place, so call it once. Refuses another type.
Status cell_text(Cells *row, const Cell *cell, RecordText *text, Error *error);

// `needed` completes "must be ...".
Status cell_refuse_type(const Cells *row, const Cell *cell, const char *needed, Error *error);

// Fails with "<file>, line <n>: <the rest>".
#define REFUSE_ROW(row, error, ...)                                                                \
    (error_write(error, __VA_ARGS__), cells_locate(row, error), (Status)STATUS_BAD_INPUT)
void cells_locate(const Cells *row, Error *error);
