// Chooses between rounding to nearest and stochastic rounding, and draws the latter's noise.
#include "base/rounding.h"

#include "base/random.h"

#include <math.h>
#include <xxhash.h>

enum { BINS = 8, NOISE_BLOCK = 1024, DRAWS = 8 };

// Evenly spread values pass this chi-squared, of BINS - 1 degrees of freedom, once in a million.
static const double BUNCHED = 40;

// Returns how far a magnitude has gone from one 16-bit number to the next, in units of 2^-16.
static uint16_t fraction_of_step(float value, DataType type) {
    if (type == TYPE_BF16)
        return (uint16_t)float_bits(value);
    if (fabsf(value) < 0x1p-14F) // subnormal, with steps of 2^-24
        return (uint16_t)(uint32_t)(fabsf(value) * 0x1p40F);
    return (uint16_t)(float_bits(value) << 3);
}

static bool is_bunched(const float *values, DataType type, int64_t count) {
    int64_t bins[BINS] = {0}; // by the distance to the nearest 16-bit number
    for (int64_t i = 0; i < count; i++) {
        int32_t fraction = fraction_of_step(values[i], type);
        bins[(fraction < 0x8000 ? fraction : 0xffff - fraction) / (0x8000 / BINS)]++;
    }
    double expected = (double)count / BINS, squares = 0;
    for (int32_t bin = 0; bin < BINS; bin++)
        squares += ((double)bins[bin] - expected) * ((double)bins[bin] - expected);
    return squares > BUNCHED * expected;
}

// Returns the neighbour that lies away from zero if `outward`, and else the one towards zero.
static uint16_t neighbour(uint16_t nearest, float value, DataType type, bool outward) {
    float rounded = type == TYPE_BF16 ? bf16_to_float(nearest) : fp16_to_float(nearest);
    uint16_t chosen = (uint16_t)(nearest - (fabsf(rounded) > fabsf(value)) + outward);
    uint16_t infinity = type == TYPE_BF16 ? 0x7f80 : 0x7c00;
    return (chosen & 0x7fff) >= infinity ? nearest : chosen;
}

// `stored` comes in rounded to nearest, which is more or less the model that training began from.
// That keys the noise: an export that is tuned again must not meet the same draws, which would move
// the same few weights once more. Runs that differ only in their last bits still share most draws.
static void round_block(uint16_t *stored, const float *values, DataType type, uint64_t name_hash,
                        Range elements) {
    int64_t count = range_size(elements);
    uint64_t key = XXH3_64bits_withSeed(stored, (size_t)count * sizeof *stored, name_hash);
    for (int64_t first = 0; first < count; first += DRAWS) {
        int64_t element = elements.begin + first;
        RandomBlock bits = random_block(key, (uint32_t)element, (uint32_t)(element >> 32), 0, 0);
        uint16_t draws[DRAWS];
        memcpy(draws, bits.words, sizeof draws);
        for (int64_t i = first; i < size_min(first + DRAWS, count); i++)
            stored[i] = neighbour(stored[i], values[i], type,
                                  draws[i - first] < fraction_of_step(values[i], type));
    }
}

void round_weights(uint16_t *stored, const float *values, DataType type, const char *name,
                   Range elements) {
    int64_t count = range_size(elements);
    floats_to_stored(stored, values, type, count);
    uint16_t inexact = 0;
    for (int64_t i = 0; i < count && !inexact; i++)
        inexact = fraction_of_step(values[i], type);
    if (!inexact || !is_bunched(values, type, count))
        return;
    uint64_t name_hash = XXH3_64bits(name, strlen(name));
    for (int64_t at = 0; at < count; at += NOISE_BLOCK) {
        Range block = {at, size_min(at + NOISE_BLOCK, count)};
        round_block(stored + at, values + at, type, name_hash, range_shift(block, elements.begin));
    }
}
