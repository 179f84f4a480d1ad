// Copies of a matrix's parts as floats, in the order in which a kernel will read them.
#pragma once

#include "device/cpu/kernels/kernels.h"

INLINE Row bias_row(const Matmul *matmul) {
    return row_of(matmul->bias, matmul->b.type, matmul->columns, 0);
}

// Columns lie in strips of `width`. Within a strip, one row follows another.
typedef struct {
    float *data;
    int64_t width; // a multiple of LANES
    int64_t row_step, strip_step;
} Strips;

// Fills whole squares of LANES × LANES, with zeros where the matrix ends.
void ISA(pack)(Strips to, Matrix from, int64_t rows, int64_t columns);
