// Draws initial values. Block n of Philox gives elements 4n to 4n + 3, and normal ones come from
// the Box-Muller transform.
#include "model/initial.h"

#include "base/pulse.h"
#include "base/random.h"

#include <math.h>
#include <xxhash.h>

enum { BLOCK = 4, PARALLEL_ELEMENTS = 1 << 16 };

// The result is strictly between 0 and 1, and exact in fp32.
static float unit_interval(uint32_t bits) {
    return ((float)(bits >> 9) + 0.5F) * 0x1p-23F;
}

static void normal_pair(const uint32_t bits[2], float init_std, float pair[2]) {
    float radius = init_std * sqrtf(-2 * logf(unit_interval(bits[0])));
    float angle = 2 * (float)M_PI * unit_interval(bits[1]);
    pair[0] = radius * cosf(angle);
    pair[1] = radius * sinf(angle);
}

static void draw_block(Initial initial, RandomBlock bits, float values[BLOCK]) {
    if (initial.kind == INITIAL_UNIFORM) {
        for (int i = 0; i < BLOCK; i++)
            values[i] = initial.value * (2 * unit_interval(bits.words[i]) - 1);
        return;
    }
    if (initial.kind == INITIAL_LOGARITHM) {
        for (int i = 0; i < BLOCK; i++)
            values[i] = logf(0.01F + (initial.value - 0.01F) * unit_interval(bits.words[i]));
        return;
    }
    normal_pair(bits.words, initial.value, values);
    normal_pair(bits.words + 2, initial.value, values + 2);
}

void initial_values(const Parameter *parameter, uint64_t seed, Range elements, float *out) {
    pulse_beat();
    if (parameter->initial.kind == INITIAL_CONSTANT) {
        for (int64_t i = 0; i < range_size(elements); i++)
            out[i] = parameter->initial.value;
        return;
    }
    uint64_t key =
        random_key(seed, RANDOM_WEIGHT, XXH3_64bits(parameter->name, strlen(parameter->name)));
    int64_t end_block = divide_up(elements.end, BLOCK);
#pragma omp parallel for if (range_size(elements) >= PARALLEL_ELEMENTS)
    for (int64_t block = elements.begin / BLOCK; block < end_block; block++) {
        RandomBlock bits = random_block(key, (uint32_t)block, (uint32_t)(block >> 32), 0, 0);
        float values[BLOCK];
        draw_block(parameter->initial, bits, values);
        Range wanted = range_intersect(elements, (Range){block * BLOCK, (block + 1) * BLOCK});
        for (int64_t element = wanted.begin; element < wanted.end; element++)
            out[element - elements.begin] = values[element % BLOCK];
    }
}
