// The definition of dropout masks, which every device follows. Masks are never stored.
#pragma once

#include "base/random.h"
#include "graph/step.h"

#include <stdbool.h>

// An element is dropped if its 16 random bits are below this.
HOST_DEVICE static inline uint32_t dropout_threshold(float rate) {
    return (uint32_t)(rate * 65536.0F + 0.5F);
}

// A kept element is multiplied by this.
HOST_DEVICE static inline float dropout_scale(float rate) {
    return 1.0F / (1.0F - rate);
}

// One block serves eight neighbouring columns, low half of each word first. In attention, the slot
// is the query's and the column is the key's position; elsewhere the head is 0.
HOST_DEVICE static inline RandomBlock dropout_block(uint64_t key, uint32_t site, uint32_t head,
                                                    Slot slot, uint32_t column) {
    return random_block(key, column / 8, (uint32_t)slot.position, (uint32_t)slot.example,
                        site << 16 | head);
}

HOST_DEVICE static inline bool dropout_keeps(RandomBlock block, uint32_t column,
                                             uint32_t threshold) {
    return (block.words[column % 8 / 2] >> (column % 2 * 16) & 0xffff) >= threshold;
}
