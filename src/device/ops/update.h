// The body of the optimizer's update: unscaling, clipping, AdamW or SGD, and the 16-bit copy, in
// one sweep over memory. Like all bodies, it needs the definitions that span.h lists.
#pragma once

// `type` is the launch's, and `elements` begins at a multiple of LANES.
INLINE void update_elements(const UpdateLaunch *launch, DataType type, Range elements) {
    StepSettings settings = *launch->settings;
    Clipping clipping = *launch->clipping;
    float decay_factor = launch->decays ? settings.decay_factor : 1;
    Row gradient = float_row(launch->gradient, launch->count);
    Row master = float_row(launch->master, launch->count);
    Row first_moment = float_row(launch->first_moment, launch->count);
    Row second_moment = float_row(launch->second_moment, launch->count);
    Row copy = row_of(launch->weights, type, launch->count, 0);
    for (int64_t i = elements.begin; i < elements.end; i += LANES) {
        // All loads come before any store, so that a GPU waits for memory only once.
        Vector weight = load(master, i), g = load(gradient, i) * clipping.factor;
        Vector first = load(first_moment, i), second = load(second_moment, i);
        if (!clipping.skip) {
            Vector step = settings.learning_rate * g;
            if (first_moment.data) {
                first = multiply_add(g - first, splat(settings.one_minus_beta1), first);
                second = multiply_add(settings.one_minus_beta2 * g, g, second * settings.beta2);
                store(first_moment, i, first);
                store(second_moment, i, second);
                step = settings.step_size * first /
                       (square_root(second) / settings.correction2_root + settings.epsilon);
            }
            weight = weight * decay_factor - step;
            store(master, i, weight);
        }
        store(copy, i, weight);
    }
}
