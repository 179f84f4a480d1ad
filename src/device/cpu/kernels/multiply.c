// Matmuls of any storage type, divided among a team. Sums are always fp32; whatever the
// matrix library cannot read goes through fp32 panels of bounded size.
#include "base/pulse.h"
#include "device/cpu/gemm.h"
#include "device/cpu/kernels/pack.h"

static Matmul matmul_part(Matmul matmul, Range rows, Range columns) {
    matmul.bias = row_part(bias_row(&matmul), columns.begin, range_size(columns)).data;
    matmul.rows = range_size(rows);
    matmul.columns = range_size(columns);
    matmul.a = matrix_from(matmul.a, rows.begin, 0);
    matmul.b = matrix_from(matmul.b, 0, columns.begin);
    matmul.c = matrix_from(matmul.c, rows.begin, columns.begin);
    return matmul;
}

static void matrix_copy(Matrix to, Matrix from, int64_t rows, int64_t columns) {
    int64_t count = from.transposed ? columns : rows, width = from.transposed ? rows : columns;
    for (int64_t i = 0; i < count; i++)
        row_copy(stored_row(to, i, width), stored_row(from, i, width));
}

static Matrix copy_to_panel(Matrix matrix, int64_t rows, int64_t columns, float **scratch) {
    int64_t stride = panel_stride(matrix.transposed ? rows : columns);
    Matrix panel = {carve(scratch, (matrix.transposed ? columns : rows) * stride), TYPE_FP32,
                    stride, matrix.transposed};
    matrix_copy(panel, matrix, rows, columns);
    return panel;
}

// For fewer than about 300 rows oneDNN reads b where it lies, and runs at half its speed if b's
// rows collide in the cache. For very few, a copy would cost more than that.
static bool needs_panel_of_b(const Matmul *matmul) {
    return matmul->b.type != TYPE_FP32 ||
           (matmul->rows >= 32 && matmul->rows <= 320 && !matmul->b.transposed &&
            stride_collides(matmul->b.stride));
}

// The matmul's c must be fp32.
static void multiply_by_library(Matmul matmul, float *scratch, Worker *worker) {
    if (matmul.bias) {
        for (int64_t i = 0; i < matmul.rows; i++)
            row_copy(stored_row(matmul.c, i, matmul.columns), bias_row(&matmul));
        matmul.accumulate = true;
    }
    if (!needs_panel_of_b(&matmul) || (matmul.a.type == TYPE_BF16 && worker->multiplies_bf16)) {
        worker->failed |= !gemm(&matmul);
        return;
    }
    for (int64_t done = 0; done < matmul.depth; done += PANEL_DEPTH) {
        float *rest = scratch;
        Matmul panel = matmul;
        panel.depth = size_min(PANEL_DEPTH, matmul.depth - done);
        panel.a = matrix_from(matmul.a, 0, done);
        if (panel.a.type != TYPE_FP32)
            panel.a = copy_to_panel(panel.a, panel.rows, panel.depth, &rest);
        panel.b = copy_to_panel(matrix_from(matmul.b, done, 0), panel.depth, panel.columns, &rest);
        panel.accumulate |= done > 0;
        worker->failed |= !gemm(&panel);
        pulse_beat();
    }
}

// A 16-bit c is summed in an fp32 panel and then rounded once.
static void multiply_panel(Matmul matmul, Worker *worker) {
    float *rest = worker->scratch;
    Matrix c = matmul.c;
    if (c.type != TYPE_FP32) {
        int64_t stride = panel_stride(matmul.columns);
        matmul.c = (Matrix){carve(&rest, matmul.rows * stride), TYPE_FP32, stride, false};
        if (matmul.accumulate)
            matrix_copy(matmul.c, c, matmul.rows, matmul.columns);
    }
    if (worker->uses_library)
        multiply_by_library(matmul, rest, worker);
    else
        ISA(multiply_blocked)(matmul, rest);
    if (c.type != TYPE_FP32)
        matrix_copy(c, matmul.c, matmul.rows, matmul.columns);
}

static void choose_part(const Matmul *matmul, const Worker *worker, Range *rows, Range *columns) {
    int32_t best = grid_height(matmul->rows, matmul->columns, worker->count);
    *rows = own_part(&(Worker){.index = worker->index % best, .count = best}, matmul->rows, 8);
    *columns = own_part(&(Worker){.index = worker->index / best, .count = worker->count / best},
                        matmul->columns, MOST_LANES);
}

// The matrix library gives no sign of life, so it gets strips of a fraction of a second's work.
static int64_t strip_columns(const Matmul *matmul) {
    const int64_t most_terms = (int64_t)1 << 33, unit = 256;
    return unit * size_max(1, most_terms / unit / size_max(1, matmul->rows * matmul->depth));
}

void ISA(multiply)(Matmul matmul, Worker *worker) {
    if (!matmul.c.data)
        return;
    Range rows, columns;
    choose_part(&matmul, worker, &rows, &columns);
    Matmul own = matmul_part(matmul, rows, columns);
    bool whole = worker->uses_library ? !needs_panel_of_b(&own) : own.c.type == TYPE_FP32;
    int64_t height = whole ? matmul.rows : PANEL_ROWS;
    // Strips of all of a huge table's rows would be so narrow that the library ran at half speed.
    if (whole && worker->uses_library && matmul.rows >= HUGE_VOCABULARY)
        own.rows = height = BAND_ROWS;
    int64_t width = !whole                 ? PANEL_COLUMNS
                    : worker->uses_library ? strip_columns(&own)
                                           : matmul.columns;
    for (int64_t top = rows.begin; top < rows.end; top += height) {
        for (int64_t left = columns.begin; left < columns.end; left += width) {
            Range down = {top, size_min(top + height, rows.end)};
            Range across = {left, size_min(left + width, columns.end)};
            multiply_panel(matmul_part(matmul, down, across), worker);
            pulse_beat();
        }
    }
}
