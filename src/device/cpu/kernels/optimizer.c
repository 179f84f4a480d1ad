// The gradient's norm, and the update: unscaling, clipping, AdamW and the 16-bit copy in one pass.
#include "device/cpu/kernels/kernels.h"

enum { SQUARES_BLOCK = 128 };

void ISA(add_squares)(const float *gradient, int64_t count, float scale, ExactSum *sum,
                      const Worker *worker) {
    ExactSum own_sum = {{0}};
    Row row = float_row(gradient, count);
    Range own = share_of(worker, count, SQUARES_BLOCK);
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
    StepSettings settings = *launch->settings;
    Clipping clipping = *launch->clipping;
    float decay_factor = launch->decays ? settings.decay_factor : 1;
    Row gradient = float_row(launch->gradient, launch->count);
    Row master = float_row(launch->master, launch->count);
    Row first_moment = float_row(launch->first_moment, launch->count);
    Row second_moment = float_row(launch->second_moment, launch->count);
    Row weights = row_of(launch->weights, launch->type, launch->count, 0);
    Range own = share_of(worker, launch->count, MOST_LANES);
    if (clipping.skip) {
        row_copy(row_part(weights, own.begin, range_size(own)),
                 row_part(master, own.begin, range_size(own)));
        return;
    }
    for (int64_t i = own.begin; i < own.end; i += LANES) {
        Vector g = load(gradient, i) * clipping.factor;
        Vector step = settings.learning_rate * g;
        if (first_moment.data) {
            Vector first = load(first_moment, i);
            first = multiply_add(g - first, splat(settings.one_minus_beta1), first);
            Vector second = multiply_add(settings.one_minus_beta2 * g, g,
                                         load(second_moment, i) * settings.beta2);
            store(first_moment, i, first);
            store(second_moment, i, second);
            step = settings.step_size * first /
                   (square_root(second) / settings.correction2_root + settings.epsilon);
        }
        Vector weight = load(master, i) * decay_factor - step;
        store(master, i, weight);
        store(weights, i, weight);
    }
}
