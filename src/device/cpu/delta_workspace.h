// The size of the delta rule's workspace. Its kernels carve out the pieces that are named here.
#pragma once

#include "device/cpu/workspace.h"

enum { DELTA_CHUNK = 64 }; // tokens

// Both sides of a matrix are padded to whole vectors.
static inline int64_t delta_matrix_floats(int64_t rows, int64_t columns) {
    return padded(rows) * panel_stride(columns);
}

// The backward op keeps each chunk's first state, transposed, and its updates.
static inline int64_t delta_record_floats(const OpAttributes *attributes) {
    return delta_matrix_floats(attributes->value_size, attributes->head_size) +
           delta_matrix_floats(DELTA_CHUNK, attributes->value_size);
}

// The team shares each token's terms of dlog_rates and dbiases.
static inline int64_t delta_shared_floats(OpKind kind, const OpAttributes *attributes, int64_t rows,
                                          int64_t length) {
    return kind == OP_DELTA_RULE ? 0 : 2 * rows * length * attributes->heads;
}

// A worker holds a DeltaTask's matrices, with the states of the heads that share a key. In the
// backward op it also holds the gradients of a chunk, and those heads' records for one example.
static inline int64_t delta_scratch_floats(OpKind kind, const OpAttributes *attributes,
                                           int64_t length) {
    int64_t size = attributes->head_size, width = attributes->value_size;
    int64_t sharers = attributes->heads / attributes->kv_heads;
    int64_t keys = delta_matrix_floats(DELTA_CHUNK, size);
    int64_t values = delta_matrix_floats(DELTA_CHUNK, width);
    int64_t square = delta_matrix_floats(DELTA_CHUNK, DELTA_CHUNK);
    int64_t task = 2 * keys + delta_matrix_floats(size, DELTA_CHUNK) + 5 * square + 2 * values +
                   sharers * delta_matrix_floats(size, width);
    if (kind == OP_DELTA_RULE)
        return task;
    int64_t gradients = 3 * keys + 2 * square + delta_matrix_floats(width, DELTA_CHUNK) +
                        delta_matrix_floats(width, size);
    return task + gradients +
           divide_up(length, DELTA_CHUNK) * sharers * delta_record_floats(attributes);
}
