// Muon's Newton-Schulz iteration as matmuls, and the workspace that it runs in. A device
//
//   1. widens the direction to fp32 at `widened`, and sums its squares at `squares`;
//   2. copies the direction, times starting_factor, to `start`;
//   3. runs each IterationMatmul in turn;
//   4. copies `result` over the direction.
//
// So no matmul sees the direction's own address, and where that lies cannot change a bit.
#pragma once

#include "device/ops/matmul.h"
#include "graph/muon.h"

#include <math.h>

typedef struct {
    ExactSum *squares;
    float *factor;  // for the device's own use
    float *widened; // lies over the two matrices below
    Matrix start, result;
    Matrix gram, polynomial;
    float gain; // the norm that `start` must have
} Iteration;

// Rows of the workspace's matrices are whole vectors, which also suits tensor cores.
static inline int64_t iteration_stride(int64_t columns) {
    return round_up(columns, 16);
}

static inline int64_t iteration_matrix_bytes(int64_t rows, int64_t columns, DataType type) {
    return round_up(rows * iteration_stride(columns) * type_size(type), BUFFER_ALIGNMENT);
}

enum { ITERATION_HEAD_BYTES = 4 * BUFFER_ALIGNMENT }; // for `squares` and `factor`

// The workspace, apart from what the device's `multiply` needs.
static inline int64_t iteration_bytes(int64_t rows, int64_t columns, DataType type) {
    int64_t side = size_min(rows, columns);
    return ITERATION_HEAD_BYTES + 2 * iteration_matrix_bytes(rows, columns, type) +
           2 * iteration_matrix_bytes(side, side, type);
}

Iteration iteration_lay_out(const OrthogonaliseLaunch *launch);

HOST_DEVICE static inline float starting_factor(const ExactSum *squares, float gain,
                                                const StepSettings *settings) {
    return (float)(gain / fmax(sqrt(exact_sum_value(squares)), (double)settings->muon_epsilon));
}

// If `addend` is present, it is first copied to the matmul's c.
typedef struct {
    Matrix addend;
    Matmul matmul;
} IterationMatmul;

// `index` is below MUON_MATMULS.
IterationMatmul iteration_matmul(const OrthogonaliseLaunch *launch, int32_t index);
