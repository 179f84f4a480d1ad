// Turns examples into a micro-batch's slots, for the command, the library and generation alike.
#pragma once

#include "base/pool.h"
#include "graph/step.h"

// Empty when zeroed, and after batch_finish.
typedef struct {
    Slot *slots;
    int32_t *lengths; // of the rows that have ended
    int32_t rows;
    int64_t used, row_begin; // in slots, which lie end to end until batch_finish pads the rows
} BatchBuilder;

// Makes room for micro-batches of up to this size. Nothing is allocated afterwards.
Status batch_reserve(BatchBuilder *builder, Pool *pool, int64_t rows, int64_t length, Error *error);

// Appends an example to the current row. `targets` may be NULL for none, and `example` is its place
// in the step's global batch. It gives the example's slots, whose weights are 1.
Slot *batch_add_example(BatchBuilder *builder, const int32_t *tokens, const int32_t *targets,
                        int32_t length, int32_t example);
void batch_end_row(BatchBuilder *builder);

// Pads the rows to the longest; without any, the result is one slot of padding. It lasts until the
// next example is added.
Batch batch_finish(BatchBuilder *builder);
