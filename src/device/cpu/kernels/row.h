// Rows of any storage type, read and written as fp32 vectors. Past its end a row reads as zeros and
// ignores writes, so one loop serves whole vectors, the last few elements, and absent operands.
#pragma once

#include "device/cpu/kernels/vector.h"

// These two serve the end of a row, where fewer than LANES elements are left.
Vector ISA(load_few)(const void *data, DataType type, int64_t count);
void ISA(store_few)(void *data, DataType type, int64_t count, Vector vector);

// An absent row has width 0, so the common path of load and store needs only one comparison.
INLINE Vector load(Row row, int64_t column) {
    if (__builtin_expect(column + LANES > row.width, 0)) {
        if (!row.data || column >= row.width)
            return splat(0);
        return ISA(load_few)(row.data + column * type_size(row.type), row.type, row.width - column);
    }
    if (!row.data)
        __builtin_unreachable();
    if (row.type == TYPE_FP32)
        return vector_at((const float *)row.data + column);
    Halves halves;
    memcpy(&halves, row.data + 2 * column, sizeof halves);
    return widen(halves, row.type);
}

INLINE void store(Row row, int64_t column, Vector vector) {
    if (__builtin_expect(column + LANES > row.width, 0)) {
        if (!row.data || column >= row.width)
            return;
        ISA(store_few)
        (row.data + column * type_size(row.type), row.type, row.width - column, vector);
        return;
    }
    if (!row.data)
        __builtin_unreachable();
    if (row.type == TYPE_FP32) {
        vector_put((float *)row.data + column, vector);
        return;
    }
    Halves halves = narrow(vector, row.type);
    memcpy(row.data + 2 * column, &halves, sizeof halves);
}

INLINE float first_element(Row row) {
    return load(row, 0)[0];
}

#include "device/ops/cast.h"

INLINE void row_copy(Row to, Row from) {
    copy_columns(to, from, (Range){0, to.width});
}

INLINE void row_add(Row to, Row from) {
    add_columns(to, from, (Range){0, to.width});
}

INLINE float row_dot(Row a, Row b) {
    Vector sum = splat(0);
    for (int64_t i = 0; i < a.width; i += LANES)
        sum = multiply_add(load(a, i), load(b, i), sum);
    return lane_sum(sum);
}

INLINE void row_clear(Row row) {
    if (row.data)
        memset(row.data, 0, (size_t)(row.width * type_size(row.type)));
}

INLINE void row_prefetch(Row row) {
    for (int64_t byte = 0; byte < row.width * type_size(row.type); byte += 64)
        __builtin_prefetch(row.data + byte, 0, 2);
}
