// The sum of squares for the gradient's norm, and the CPU's loops over the optimizer's update and
// Muon's iteration.
#include "device/cpu/kernels/kernels.h"

#include "device/ops/orthogonalise.h"
#include "device/ops/update.h"

enum { SQUARES_BLOCK = 128 };

void ISA(add_squares)(const void *gradient, DataType type, int64_t count, float scale,
                      ExactSum *sum, const Worker *worker) {
    ExactSum own_sum = {{0}};
    Row row = row_of(gradient, type, count, 0);
    Range own = own_part(worker, count, SQUARES_BLOCK);
    for (int64_t block = own.begin; block < own.end; block += SQUARES_BLOCK) {
        Vector squares = splat(0);
        for (int64_t i = 0; i < SQUARES_BLOCK; i += LANES) {
            Vector value = load(row, block + i) * scale;
            squares = multiply_add(value, value, squares);
        }
        exact_sum_add(&own_sum, lane_sum(squares));
    }
    join_from_worker(sum, &own_sum);
}

void ISA(update)(const UpdateLaunch *launch, const Worker *worker) {
    Range own = own_part(worker, launch->count, MOST_LANES);
    if (launch->state_type == TYPE_FP32)
        update_elements(launch, launch->type, TYPE_FP32, own);
    else
        update_elements(launch, launch->type, TYPE_BF16, own);
}

void ISA(convert)(const ConvertLaunch *launch, const Worker *worker) {
    convert_elements(launch, launch->rounds, own_part(worker, launch->count, MOST_LANES));
}

static void copy_together(Matrix to, Matrix from, int64_t rows, int64_t columns,
                          const Worker *worker) {
    Range own = own_part(worker, rows, 1);
    for (int64_t i = own.begin; i < own.end; i++)
        row_copy(stored_row(to, i, columns), stored_row(from, i, columns));
    await_team();
}

void ISA(orthogonalise)(const OrthogonaliseLaunch *launch, Worker *worker) {
    int64_t rows = launch->rows, columns = launch->columns;
    Iteration iteration = iteration_lay_out(launch);
    Matrix direction = matrix_of(launch->direction, launch->type, columns);
    if (worker->index == 0)
        *iteration.squares = (ExactSum){{0}};
    copy_together(matrix_of(iteration.widened, TYPE_FP32, columns), direction, rows, columns,
                  worker);
    ISA(add_squares)(iteration.widened, TYPE_FP32, rows * columns, 1, iteration.squares, worker);
    await_team();

    float factor = starting_factor(iteration.squares, iteration.gain, launch->settings);
    Range own = own_part(worker, rows, 1);
    for (int64_t row = own.begin; row < own.end; row++) {
        Row to = stored_row(iteration.start, row, columns);
        Row from = stored_row(direction, row, columns);
        for (int64_t i = 0; i < columns; i += LANES)
            store(to, i, load(from, i) * factor);
    }
    await_team();

    for (int32_t index = 0; index < MUON_MATMULS; index++) {
        IterationMatmul next = iteration_matmul(launch, index);
        if (next.addend.data)
            copy_together(next.matmul.c, next.addend, next.matmul.rows, next.matmul.columns,
                          worker);
        ISA(multiply)(next.matmul, worker);
        await_team();
    }
    copy_together(direction, iteration.result, rows, columns, worker);
}
