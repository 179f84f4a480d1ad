// The bodies that move elements: they copy one row to another or add it, and convert between their
// types on the way. Like all bodies, they need the definitions that span.h lists.
#pragma once

// The two may be the same row.
INLINE void copy_columns(Row to, Row from, Range columns) {
    for (int64_t i = columns.begin; i < columns.end && i < to.width; i += LANES)
        store(to, i, load(from, i));
}

INLINE void add_columns(Row to, Row from, Range columns) {
    for (int64_t i = columns.begin; i < columns.end && i < to.width; i += LANES)
        store(to, i, load(to, i) + load(from, i));
}

// Undoes `zip`, as shuffling often enough does.
INLINE void unzip(Vector *a, Vector *b) {
    for (int turn = 1; turn < LANES; turn *= 2)
        zip(a, b);
}
