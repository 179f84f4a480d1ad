// Matrix products of any storage type, divided among a team. Sums are always fp32; whatever the
// matrix library cannot read goes through fp32 panels of bounded size.
#include "device/cpu/kernels/kernels.h"
#include "device/cpu/kernels/pack.h"

#include "base/pulse.h"

static Product product_part(Product product, Range rows, Range columns) {
    product.rows = range_size(rows);
    product.columns = range_size(columns);
    product.a = matrix_from(product.a, rows.begin, 0);
    product.b = matrix_from(product.b, 0, columns.begin);
    product.c = matrix_from(product.c, rows.begin, columns.begin);
    return product;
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
static bool needs_panel_of_b(const Product *product) {
    return product->b.type != TYPE_FP32 ||
           (product->rows >= 32 && product->rows <= 320 && !product->b.transposed &&
            stride_collides(product->b.stride));
}

// c is fp32.
static void multiply_by_library(Product product, Row bias, float *scratch, Worker *worker) {
    if (bias.data) {
        for (int64_t i = 0; i < product.rows; i++)
            row_copy(stored_row(product.c, i, product.columns), bias);
        product.accumulate = true;
    }
    if (!needs_panel_of_b(&product) || (product.a.type == TYPE_BF16 && worker->multiplies_bf16)) {
        worker->failed |= !gemm(&product);
        return;
    }
    for (int64_t done = 0; done < product.depth; done += PANEL_DEPTH) {
        float *rest = scratch;
        Product panel = product;
        panel.depth = size_min(PANEL_DEPTH, product.depth - done);
        panel.a = matrix_from(product.a, 0, done);
        if (panel.a.type != TYPE_FP32)
            panel.a = copy_to_panel(panel.a, panel.rows, panel.depth, &rest);
        panel.b = copy_to_panel(matrix_from(product.b, done, 0), panel.depth, panel.columns, &rest);
        panel.accumulate |= done > 0;
        worker->failed |= !gemm(&panel);
        pulse_beat();
    }
}

// Only an fp32 product may accumulate.
static void multiply_panel(Product product, Row bias, Worker *worker) {
    float *rest = worker->scratch;
    Matrix c = product.c;
    if (c.type != TYPE_FP32) {
        int64_t stride = panel_stride(product.columns);
        product.c = (Matrix){carve(&rest, product.rows * stride), TYPE_FP32, stride, false};
    }
    if (worker->uses_library)
        multiply_by_library(product, bias, rest, worker);
    else
        ISA(multiply_blocked)(product, bias, rest);
    if (c.type != TYPE_FP32)
        matrix_copy(c, product.c, product.rows, product.columns);
}

static void choose_share(const Product *product, const Worker *worker, Range *rows,
                         Range *columns) {
    int32_t best = grid_height(product->rows, product->columns, worker->count);
    *rows = share_of(&(Worker){.index = worker->index % best, .count = best}, product->rows, 8);
    *columns = share_of(&(Worker){.index = worker->index / best, .count = worker->count / best},
                        product->columns, MOST_LANES);
}

// The matrix library gives no sign of life, so it gets strips of a fraction of a second's work.
static int64_t strip_columns(const Product *product) {
    const int64_t most_terms = (int64_t)1 << 33, unit = 256;
    return unit * size_max(1, most_terms / unit / size_max(1, product->rows * product->depth));
}

void ISA(multiply)(Product product, Row bias, Worker *worker) {
    Range rows, columns;
    choose_share(&product, worker, &rows, &columns);
    Product own = product_part(product, rows, columns);
    bool whole = worker->uses_library ? !needs_panel_of_b(&own) : own.c.type == TYPE_FP32;
    int64_t height = whole ? product.rows : PANEL_ROWS;
    int64_t width = !whole                 ? PANEL_COLUMNS
                    : worker->uses_library ? strip_columns(&own)
                                           : product.columns;
    for (int64_t top = rows.begin; top < rows.end; top += height) {
        for (int64_t left = columns.begin; left < columns.end; left += width) {
            Range down = {top, size_min(top + height, rows.end)};
            Range across = {left, size_min(left + width, columns.end)};
            multiply_panel(product_part(product, down, across),
                           row_part(bias, left, range_size(across)), worker);
            pulse_beat();
        }
    }
}
