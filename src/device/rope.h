// The frequencies of rotary position embeddings, which every device follows. They are computed in
// fp32, step by step as in transformers, because a long position magnifies their last bit.
#pragma once

#include "device/device.h"

#include <math.h>

// Says how far x has come from `low` to `high`.
static inline float rope_ramp(const Rope *rope, float x) {
    return fminf(fmaxf((x - rope->low) / (rope->high - rope->low), 0), 1);
}

// A pair of a head's elements turns by (float)position times this.
static inline float rope_frequency(const OpAttributes *attributes, int32_t pair, bool is_long) {
    const Rope *rope = &attributes->rope;
    int32_t pairs = op_rope_pairs(attributes);
    if (pair >= pairs - rope->still_pairs)
        return 0;
    float exponent = (float)(2 * pair) / (float)(2 * pairs);
    float power = (float)pow((double)rope->theta, (double)exponent), frequency = 1.0F / power;
    if (rope->kind == ROPE_LONG)
        return 1.0F / (rope->divisors[is_long * pairs + pair] * power);
    if (rope->kind == ROPE_LINEAR)
        return frequency / rope->factor;
    if (rope->kind == ROPE_YARN) {
        float kept = 1 - rope_ramp(rope, (float)pair);
        return 1.0F / (rope->factor * power) * (1 - kept) + frequency * kept;
    }
    if (rope->factor == 0)
        return frequency;
    float kept = rope_ramp(rope, rope->original_length / (6.283185307179586F / frequency));
    return (1 - kept) * frequency / rope->factor + kept * frequency;
}

// A token takes ROPE_LONG's long frequencies if its own example is longer than the original length.
// Other examples have no say, so packing and micro-batches change no result.
HOST_DEVICE static inline bool rope_is_long(const OpLaunch *launch, int64_t token) {
    const OpAttributes *attributes = &launch->attributes;
    if (attributes->rope.kind != ROPE_LONG)
        return false;
    if (attributes->sequences > 0)
        return launch->slots[token].reference > attributes->rope.original_length;
    int64_t original = (int64_t)attributes->rope.original_length;
    int64_t beyond = token - launch->slots[token].position + original;
    return beyond < token_count(launch) && launch->slots[beyond].position == original;
}

HOST_DEVICE static inline float rope_amplitude(const Rope *rope) {
    return rope->amplitude != 0 ? rope->amplitude : 1;
}

HOST_DEVICE static inline float rope_query_factor(const Rope *rope, int32_t position) {
    if (rope->query_growth == 0)
        return 1;
    return 1 + rope->query_growth * logf(1 + floorf((float)position / rope->original_length));
}

// How many heads a kernel visits. The values need copying only if the op does not run in place.
static inline int32_t rope_head_count(const OpLaunch *launch) {
    bool in_place = launch->outputs[0] == launch->inputs[0];
    return launch->attributes.heads + (in_place ? 1 : 2) * launch->attributes.kv_heads;
}
