// Lays a step's examples out in rows. It depends on nothing but its arguments, so every rank gets
// the same layout.
#pragma once

#include "base/pool.h"

enum { NO_EXAMPLE = -1 };

// An example is known by its place in the step.
typedef struct {
    int32_t length;
    int32_t next; // in its row, or NO_EXAMPLE
} PackedExample;

typedef struct {
    int32_t length;
    int32_t first; // or NO_EXAMPLE
} PackedRow;

typedef struct PackingItem PackingItem;

typedef struct {
    int32_t ranks;
    PackedExample *examples; // the caller sets their lengths
    PackedRow *rows;         // each rank takes a run of them
    int64_t row_count;
    PackingItem *queue, *heap; // scratch
} Packing;

// Makes room for steps of up to `examples`.
Status packing_init(Packing *packing, Pool *pool, int64_t examples, int32_t ranks, Error *error);

// Gives each example a row of its own, in their order.
void packing_keep_apart(Packing *packing, int32_t count);

// Makes few rows of about equal length, at most `row_length`, which no example may exceed. Ranks
// get equally many, at most ceil(count / ranks). A rank's last rows may be empty.
void packing_pack(Packing *packing, int32_t count, int32_t row_length);
