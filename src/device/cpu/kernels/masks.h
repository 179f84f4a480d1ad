// The dropout masks of device/dropout.h, with one Philox block in each lane.
#pragma once

#include "device/cpu/kernels/vector.h"
#include "device/dropout.h"

typedef struct {
    bool active;
    uint64_t key;
    uint32_t site_and_head;
    int32_t threshold;
    float scale; // of an element that is kept
} Dropout;

typedef struct {
    Words words[4];
} RandomLanes;

INLINE Dropout dropout_of(const OpLaunch *launch, int64_t head) {
    float rate = launch->attributes.dropout;
    if (rate == 0)
        return (Dropout){.scale = 1};
    return (Dropout){true, launch->settings->dropout_key,
                     launch->attributes.dropout_site << 16 | (uint32_t)head,
                     (int32_t)dropout_threshold(rate), dropout_scale(rate)};
}

INLINE void multiply_words(Words words, uint32_t factor, Words *high, Words *low) {
    WordPairs even = multiply_low_words((WordPairs)words, factor);
    WordPairs odd = multiply_low_words((WordPairs)words >> 32, factor);
    *high = (Words)(even >> 32 | (odd & 0xffffffff00000000));
    *low = (Words)((even & 0xffffffff) | odd << 32);
}

// Computes dropout_block for each lane's block number (its column / 8) and position.
INLINE RandomLanes dropout_lanes(const Dropout *dropout, Mask blocks, Mask positions,
                                 int32_t example) {
    Words c0 = (Words)blocks, c1 = (Words)positions;
    Words c2 = (Words){0} + (uint32_t)example, c3 = (Words){0} + dropout->site_and_head;
    uint32_t k0 = (uint32_t)dropout->key, k1 = (uint32_t)(dropout->key >> 32);
#pragma GCC unroll 10
    for (int round = 0; round < 10; round++) {
        Words high0, low0, high1, low1;
        multiply_words(c0, PHILOX_M4x32_0, &high0, &low0);
        multiply_words(c2, PHILOX_M4x32_1, &high1, &low1);
        c0 = high1 ^ c1 ^ k0;
        c1 = low1;
        c2 = high0 ^ c3 ^ k1;
        c3 = low0;
        k0 += PHILOX_W32_0;
        k1 += PHILOX_W32_1;
    }
    return (RandomLanes){{c0, c1, c2, c3}};
}

// Each lane's 16 random bits decide whether its factor is 0 or the scale.
INLINE Vector dropout_factors(const Dropout *dropout, Words bits) {
    return choose((Mask)bits >= dropout->threshold, splat(dropout->scale), splat(0));
}

// The mask of one token's row. One draw gives the random bits of eight vectors.
typedef struct {
    Dropout dropout;
    Slot slot;
    Halves bits[8];
} RowMask;

INLINE RowMask row_mask(const OpLaunch *launch, int64_t token) {
    RowMask mask;
    mask.dropout = dropout_of(launch, 0);
    mask.slot = launch->slots[token];
    return mask;
}

// It must be called for each of the row's vectors in turn, from column 0.
INLINE Vector apply_mask(RowMask *mask, int64_t column, Vector x) {
    if (!mask->dropout.active)
        return x;
    uint64_t turn = (uint64_t)column / LANES % 8;
    if (turn == 0) {
        RandomLanes random = dropout_lanes(&mask->dropout, lane_numbers() + (int32_t)(column / 8),
                                           (Mask){0} + mask->slot.position, mask->slot.example);
        uint32_t words[LANES][4];
        for (int lane = 0; lane < LANES; lane++)
            for (int word = 0; word < 4; word++)
                words[lane][word] = random.words[word][lane];
        memcpy(mask->bits, words, sizeof words);
    }
    return x * dropout_factors(&mask->dropout, words_of(mask->bits[turn]));
}
