// The bodies of the optimizer's update: unscaling, clipping, AdamW or SGD, and the 16-bit copy, in
// one sweep over memory, or in two for Muon; and of a gradient's way to and from bf16. Like all
// bodies, they need the definitions that span.h lists.
#pragma once

// Gives what it has stored.
INLINE Vector store_state(Row row, int64_t i, Vector x, Noise noise) {
    if (row.type == TYPE_BF16)
        x = round_at_random(x, noise, i);
    store(row, i, x);
    return x;
}

// A skipped step has a direction of zeros.
INLINE void advance_momentum(const UpdateLaunch *launch, DataType type, DataType state_type,
                             Range elements) {
    Clipping clipping = *launch->clipping;
    Row gradient = row_of(launch->gradient, state_type, launch->count, 0);
    Row momentum = row_of(launch->first_moment, state_type, launch->count, 0);
    Row direction = row_of(launch->direction, muon_type(type), launch->count, 0);
    Vector rest = splat((float)(1 - MUON_MOMENTUM));
    for (int64_t i = elements.begin; i < elements.end; i += LANES) {
        Vector g = load(gradient, i) * clipping.factor, m = load(momentum, i);
        m = multiply_add(g - m, rest, m);
        if (!clipping.skip)
            store_state(momentum, i, m, launch->noise[ROUNDED_FIRST_MOMENT]);
        store(direction, i, clipping.skip ? splat(0) : multiply_add(g - m, rest, m));
    }
}

// The two types are the launch's, and `elements` begins at a multiple of LANES.
INLINE void update_elements(const UpdateLaunch *launch, DataType type, DataType state_type,
                            Range elements) {
    if (!launch->master) {
        advance_momentum(launch, type, state_type, elements);
        return;
    }
    StepSettings settings = *launch->settings;
    Clipping clipping = *launch->clipping;
    float decay_factor = launch->decays ? settings.decay_factor : 1;
    Row gradient = row_of(launch->gradient, state_type, launch->count, 0);
    Row master = row_of(launch->master, type == TYPE_FP32 ? type : state_type, launch->count, 0);
    Row first_moment = row_of(launch->first_moment, state_type, launch->count, 0);
    Row second_moment = row_of(launch->second_moment, state_type, launch->count, 0);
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
                store_state(first_moment, i, first, launch->noise[ROUNDED_FIRST_MOMENT]);
                store_state(second_moment, i, second, launch->noise[ROUNDED_SECOND_MOMENT]);
                step = settings.step_size * first /
                       (square_root(second) / settings.correction2_root + settings.epsilon);
            }
            weight =
                store_state(master, i, weight * decay_factor - step, launch->noise[ROUNDED_MASTER]);
        }
        store(copy, i, weight);
    }
}

// `rounds` is the launch's.
INLINE void convert_elements(const ConvertLaunch *launch, bool rounds, Range elements) {
    Row to = row_of(launch->to, rounds ? TYPE_BF16 : TYPE_FP32, launch->count, 0);
    Row from = row_of(launch->from, rounds ? TYPE_FP32 : TYPE_BF16, launch->count, 0);
    for (int64_t i = elements.begin; i < elements.end; i += LANES)
        store_state(to, i, load(from, i), launch->noise);
}
