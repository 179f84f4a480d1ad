// Rows of any storage type, read and written as fp32 vectors. Past its end a row reads as zeros and
// ignores writes, so one loop serves whole vectors, the last few elements, and absent operands.
#pragma once

#include "base/size.h"
#include "device/cpu/kernels/vector.h"

typedef struct {
    char *data;
    DataType type;
    int64_t width; // 0 if absent
} Row;

// A row of [rows, width] elements at `data`, which may be NULL.
INLINE Row row_of(const void *data, DataType type, int64_t width, int64_t index) {
    if (!data)
        return (Row){NULL, type, 0};
    return (Row){(char *)data + index * width * type_size(type), type, width};
}

INLINE Row float_row(const void *data, int64_t width) {
    return row_of(data, TYPE_FP32, width, 0);
}

INLINE Row row_part(Row row, int64_t begin, int64_t width) {
    return row.data ? (Row){row.data + begin * type_size(row.type), row.type, width} : row;
}

// For fewer than LANES elements.
Vector ISA(load_few)(const void *data, DataType type, int64_t count);
void ISA(store_few)(void *data, DataType type, int64_t count, Vector vector);

INLINE Vector load(Row row, int64_t column) {
    if (__builtin_expect(!row.data || column + LANES > row.width, 0)) {
        if (!row.data || column >= row.width)
            return splat(0);
        return ISA(load_few)(row.data + column * type_size(row.type), row.type, row.width - column);
    }
    if (row.type == TYPE_FP32)
        return vector_at((const float *)row.data + column);
    Halves halves;
    memcpy(&halves, row.data + 2 * column, sizeof halves);
    return widen(halves, row.type);
}

INLINE void store(Row row, int64_t column, Vector vector) {
    if (__builtin_expect(!row.data || column + LANES > row.width, 0)) {
        if (row.data && column < row.width)
            ISA(store_few)
        (row.data + column * type_size(row.type), row.type, row.width - column, vector);
    } else if (row.type == TYPE_FP32) {
        vector_put((float *)row.data + column, vector);
    } else {
        Halves halves = narrow(vector, row.type);
        memcpy(row.data + 2 * column, &halves, sizeof halves);
    }
}

// The two may be one row.
INLINE void row_copy(Row to, Row from) {
    for (int64_t i = 0; i < to.width; i += LANES)
        store(to, i, load(from, i));
}

INLINE void row_add(Row to, Row from) {
    for (int64_t i = 0; i < to.width; i += LANES)
        store(to, i, load(to, i) + load(from, i));
}

INLINE void row_clear(Row row) {
    if (row.data)
        memset(row.data, 0, (size_t)(row.width * type_size(row.type)));
}

INLINE void row_prefetch(Row row) {
    for (int64_t byte = 0; byte < row.width * type_size(row.type); byte += 64)
        __builtin_prefetch(row.data + byte, 0, 2);
}
