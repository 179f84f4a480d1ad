// Copies of a matrix's parts as floats, in the order in which a kernel will read them.
#pragma once

#include "device/cpu/gemm.h"
#include "device/cpu/kernels/row.h"

INLINE Matrix matrix_from(Matrix matrix, int64_t row, int64_t column) {
    int64_t offset =
        matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column;
    matrix.data = (char *)matrix.data + offset * type_size(matrix.type);
    return matrix;
}

INLINE Row stored_row(Matrix matrix, int64_t index, int64_t width) {
    return row_part(row_of(matrix.data, matrix.type, matrix.stride, index), 0, width);
}

// Columns lie in strips of `width`. Within a strip, one row follows another.
typedef struct {
    float *data;
    int64_t width; // a multiple of LANES
    int64_t row_step, strip_step;
} Strips;

// Fills whole squares of LANES × LANES, with zeros where the matrix ends.
void ISA(pack)(Strips to, Matrix from, int64_t rows, int64_t columns);
