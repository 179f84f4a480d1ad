// The body of the optimizer's update: unscaling, clipping, AdamW or SGD, and the 16-bit copy, in
// one sweep over memory, or in two for Muon. Like all bodies, it needs the definitions that span.h
// lists.
#pragma once

// A skipped step has a direction of zeros.
INLINE void advance_momentum(const UpdateLaunch *launch, DataType type, Range elements) {
    Clipping clipping = *launch->clipping;
    Row gradient = float_row(launch->gradient, launch->count);
    Row momentum = float_row(launch->first_moment, launch->count);
    Row direction = row_of(launch->direction, muon_type(type), launch->count, 0);
    Vector rest = splat((float)(1 - MUON_MOMENTUM));
    for (int64_t i = elements.begin; i < elements.end; i += LANES) {
        Vector g = load(gradient, i) * clipping.factor, m = load(momentum, i);
        m = multiply_add(g - m, rest, m);
        if (!clipping.skip)
            store(momentum, i, m);
        store(direction, i, clipping.skip ? splat(0) : multiply_add(g - m, rest, m));
    }
}

// `type` is the launch's, and `elements` begins at a multiple of LANES.
INLINE void update_elements(const UpdateLaunch *launch, DataType type, Range elements) {
    if (!launch->master) {
        advance_momentum(launch, type, elements);
        return;
    }
    StepSettings settings = *launch->settings;
    Clipping clipping = *launch->clipping;
    float decay_factor = launch->decays ? settings.decay_factor : 1;
    Row gradient = float_row(launch->gradient, launch->count);
    Row master = float_row(launch->master, launch->count);
    Row first_moment = float_row(launch->first_moment, launch->count);
    Row second_moment = float_row(launch->second_moment, launch->count);
    Row direction = row_of(launch->direction, muon_type(type), launch->count, 0);
    Row copy = row_of(launch->weights, type, launch->count, 0);
    for (int64_t i = elements.begin; i < elements.end; i += LANES) {
        // All loads come before any store, so that a GPU waits for memory only once.
        Vector weight = load(master, i);
        Vector g = direction.data ? load(direction, i) : load(gradient, i) * clipping.factor;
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
