// Matmuls of small fp32 matrices that are already in cache. Unlike a library's, they pack neither
// operand first, which at this size would cost a good part of the time.
#pragma once

#include "device/cpu/kernels/kernels.h"

// Rows in memory that are wanted soon. Matmuls fetch a few at a time, behind their arithmetic.
typedef struct {
    Row rows[6 * TILE_QUERIES];
    int32_t count;
} Wanted;

// c [rows, columns] = a [rows, depth] · b [depth, columns], plus c if `accumulate`.
typedef struct {
    int64_t rows, columns, depth; // columns is a multiple of LANES
    const float *a;
    int64_t a_row_step, a_depth_step; // pairs need a depth step of 1, and room for whole vectors
    const float *b;
    int64_t b_stride;
    float *c;
    int64_t c_stride;
    bool accumulate;
    Wanted *wanted;
    float *pairs; // room to round a and b to bf16 and multiply those; or NULL for fp32
} TileMatmul;

void ISA(multiply_tile)(const TileMatmul *matmul);
