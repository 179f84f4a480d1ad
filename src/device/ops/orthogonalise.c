// A matmul can add to its result, but cannot scale what it adds to. So the workspace holds X / s in
// place of X, and s grows by the factor a in each step:
//
//   gram = b·s²·(X/s)·(X/s)ᵀ    polynomial = gram + c/b²·gram²    next = X/s + polynomial·(X/s) / a
//
// The first s is chosen so that the last matrix is the direction at its final size.
#include "device/ops/orthogonalise.h"

_Static_assert(sizeof(ExactSum) + sizeof(float) <= ITERATION_HEAD_BYTES, "both fit");
_Static_assert(MUON_STEPS % 2 == 1, "the steps alternate between two matrices");

// With this size, an update has about the root mean square of AdamW's.
static double final_size(const OrthogonaliseLaunch *launch) {
    return 0.2 * sqrt((double)size_max(launch->rows, launch->columns));
}

// 1 / s, before a step.
static double magnification(const OrthogonaliseLaunch *launch, int32_t step) {
    double product = final_size(launch);
    for (; step < MUON_STEPS; step++)
        product *= MUON_A;
    return product;
}

static Matrix take_matrix(char **rest, int64_t rows, int64_t columns, DataType type) {
    Matrix matrix = matrix_of(*rest, type, iteration_stride(columns));
    *rest += iteration_matrix_bytes(rows, columns, type);
    return matrix;
}

Iteration iteration_lay_out(const OrthogonaliseLaunch *launch) {
    int64_t side = size_min(launch->rows, launch->columns);
    char *rest = (char *)launch->workspace + ITERATION_HEAD_BYTES;
    Iteration iteration = {.squares = launch->workspace,
                           .factor = (float *)((ExactSum *)launch->workspace + 1),
                           .widened = (float *)rest,
                           .gain = (float)magnification(launch, 0)};
    iteration.start = take_matrix(&rest, launch->rows, launch->columns, launch->type);
    iteration.result = take_matrix(&rest, launch->rows, launch->columns, launch->type);
    iteration.gram = take_matrix(&rest, side, side, launch->type);
    iteration.polynomial = take_matrix(&rest, side, side, launch->type);
    return iteration;
}

// A tall matrix is not transposed: its Gram matrix is Xᵀ·X, and the polynomial comes from the
// right.
IterationMatmul iteration_matmul(const OrthogonaliseLaunch *launch, int32_t index) {
    Iteration at = iteration_lay_out(launch);
    int32_t step = index / 3;
    int64_t rows = launch->rows, columns = launch->columns, side = size_min(rows, columns);
    bool tall = rows > columns;
    Matrix x = step % 2 ? at.result : at.start, next = step % 2 ? at.start : at.result;
    double magnified = magnification(launch, step);
    if (index % 3 == 0)
        return (IterationMatmul){.matmul = {side, side, size_max(rows, columns),
                                            tall ? transpose_of(x) : x, tall ? x : transpose_of(x),
                                            at.gram, (float)(MUON_B / (magnified * magnified)),
                                            false, NULL}};
    if (index % 3 == 1)
        return (IterationMatmul){at.gram,
                                 {side, side, side, at.gram, at.gram, at.polynomial,
                                  (float)(MUON_C / (MUON_B * MUON_B)), true, NULL}};
    return (IterationMatmul){x,
                             {rows, columns, side, tall ? x : at.polynomial,
                              tall ? at.polynomial : x, next, (float)(1 / MUON_A), true, NULL}};
}
