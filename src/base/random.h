// Counter-based random numbers: a number depends on what it is for, never on who draws it or when.
#pragma once

#include "base/portable.h"

#include <Random123/philox.h>
#include <stdint.h>

typedef struct {
    uint32_t words[4];
} RandomBlock;

// This is Philox4x32-10. The key's low half is its first word.
HOST_DEVICE static inline RandomBlock random_block(uint64_t key, uint32_t c0, uint32_t c1,
                                                   uint32_t c2, uint32_t c3) {
    philox4x32_ctr_t counter = {{c0, c1, c2, c3}};
    philox4x32_key_t halves = {{(uint32_t)key, (uint32_t)(key >> 32)}};
    philox4x32_ctr_t out = philox4x32(counter, halves);
    return (RandomBlock){{out.v[0], out.v[1], out.v[2], out.v[3]}};
}

// These values decide every run's numbers: add to the end, never reorder.
typedef enum {
    RANDOM_DROPOUT, // index: the step, from 1
    RANDOM_WEIGHT,  // index: a hash of the parameter's name
    RANDOM_SHUFFLE, // index: the epoch
    RANDOM_TOKENS,
    RANDOM_DELAY,
    RANDOM_SAMPLE, // index: the new token, from 0
    RANDOM_SPLIT,
    RANDOM_ROUNDING, // index: the step, from 1
} RandomPurpose;

// Derives an independent key for one use of the run's seed.
static inline uint64_t random_key(uint64_t seed, RandomPurpose purpose, uint64_t index) {
    RandomBlock block =
        random_block(seed, (uint32_t)index, (uint32_t)(index >> 32), (uint32_t)purpose, 0);
    return (uint64_t)block.words[1] << 32 | block.words[0];
}
