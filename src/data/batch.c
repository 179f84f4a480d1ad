// Lays examples end to end, and spreads their rows out once the longest is known.
#include "data/batch.h"

#include "base/size.h"

#include <string.h>

Status batch_reserve(BatchBuilder *builder, Pool *pool, int64_t rows, int64_t length,
                     Error *error) {
    *builder = (BatchBuilder){.slots = POOL_NEW(pool, Slot, rows * length),
                              .lengths = POOL_NEW(pool, int32_t, rows)};
    return POOL_STATUS(pool, error);
}

Slot *batch_add_example(BatchBuilder *builder, const int32_t *tokens, const int32_t *targets,
                        int32_t length, int32_t example) {
    for (int32_t position = 0; position < length; position++)
        builder->slots[builder->used++] = (Slot){
            .token = tokens[position],
            .target = targets ? targets[position] : NO_TARGET,
            .position = position,
            .example = example,
            .weight = 1,
        };
    return builder->slots + builder->used - length;
}

void batch_end_row(BatchBuilder *builder) {
    builder->lengths[builder->rows++] = (int32_t)(builder->used - builder->row_begin);
    builder->row_begin = builder->used;
}

// The last row moves first, so that none overwrites one that has yet to move.
Batch batch_finish(BatchBuilder *builder) {
    if (builder->rows == 0)
        batch_end_row(builder);
    Batch batch = {builder->rows, 1, builder->slots};
    for (int32_t row = 0; row < batch.rows; row++)
        batch.length = (int32_t)size_max(batch.length, builder->lengths[row]);
    int64_t begin = builder->row_begin;
    for (int64_t row = batch.rows - 1; row >= 0; row--) {
        int32_t length = builder->lengths[row];
        Slot *slots = builder->slots + row * batch.length;
        begin -= length;
        memmove(slots, builder->slots + begin, (size_t)length * sizeof *slots);
        for (int32_t at = length; at < batch.length; at++)
            slots[at] = (Slot){.target = NO_TARGET};
    }
    *builder = (BatchBuilder){.slots = builder->slots, .lengths = builder->lengths};
    return batch;
}
