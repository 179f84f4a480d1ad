// The frequencies of rotary position embeddings, which every device follows. They are computed in
// fp32, step by step as in transformers, because a long position magnifies their last bit.
#pragma once

#include "device/device.h"

#include <math.h>

// Elements `pair` and `pair + head_size / 2` of a head turn by (float)position times this.
static inline float rope_frequency(const Rope *rope, int32_t head_size, int32_t pair) {
    float exponent = (float)(2 * pair) / (float)head_size;
    float frequency = 1.0F / (float)pow((double)rope->theta, (double)exponent);
    if (rope->factor == 0)
        return frequency;
    float wavelength = 6.283185307179586F / frequency;
    float blend = (rope->original_length / wavelength - rope->low_frequency_factor) /
                  (rope->high_frequency_factor - rope->low_frequency_factor);
    blend = fminf(fmaxf(blend, 0), 1);
    return (1 - blend) * frequency / rope->factor + blend * frequency;
}

// How many heads a kernel visits. The values need copying only if the op does not run in place.
static inline int32_t rope_head_count(const OpLaunch *launch) {
    bool in_place = launch->outputs[0] == launch->inputs[0];
    return launch->attributes.heads + (in_place ? 1 : 2) * launch->attributes.kv_heads;
}
