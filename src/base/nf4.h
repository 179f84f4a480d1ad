// NF4, the 4-bit type of QLoRA, with the codes and scales that bitsandbytes gives without double
// quantisation. An element is its block's scale times one of 16 levels.
#pragma once

#include "base/portable.h"

#include <stdint.h>

enum { NF4_BLOCK = 64, NF4_LEVEL_COUNT = 16 };

// clang-format off
#define NF4_LEVELS {                                                                               \
    -1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,                      \
    -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,                     \
    0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,        \
    0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F}
// clang-format on

typedef struct {
    uint8_t codes[NF4_BLOCK / 2]; // the first of a byte's two is in its high half
    float scale;                  // the greatest magnitude among the elements
} Nf4Block;

HOST_DEVICE static inline int64_t nf4_block_count(int64_t elements) {
    return (elements + NF4_BLOCK - 1) / NF4_BLOCK;
}

// Gives the level's number for one of a block's elements.
HOST_DEVICE static inline int nf4_code(const Nf4Block *block, int64_t index) {
    return block->codes[index / 2] >> (index % 2 ? 0 : 4) & 15;
}

// The values are finite. A last block that is not full is filled up with zeros.
void nf4_quantize(Nf4Block *blocks, const float *values, int64_t count);
