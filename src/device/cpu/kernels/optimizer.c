// The sum of squares for the gradient's norm, and the CPU's loop over the optimizer's update.
#include "device/cpu/kernels/kernels.h"

#include "device/ops/update.h"

enum { SQUARES_BLOCK = 128 };

void ISA(add_squares)(const float *gradient, int64_t count, float scale, ExactSum *sum,
                      const Worker *worker) {
    ExactSum own_sum = {{0}};
    Row row = float_row(gradient, count);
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
    update_elements(launch, launch->type, own_part(worker, launch->count, MOST_LANES));
}
