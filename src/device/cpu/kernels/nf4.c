// Widens NF4 to the run's precision.
#include "device/cpu/kernels/kernels.h"

static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;

// Gives the codes of LANES elements from `first` on, each in the lowest four bits of its lane.
INLINE Mask codes_from(const Nf4Block *block, int64_t first) {
    uint32_t words[2] = {0};
    memcpy(words, block->codes + first / 2, LANES / 2);
    Mask lanes = lane_numbers();
    Words packed =
        (Words)choose(lanes < 8, (Vector)((Words){0} + words[0]), (Vector)((Words){0} + words[1]));
    return (Mask)(packed >> (Words)(4 * ((lanes & 7) ^ 1)));
}

// `type` is a constant wherever this is inlined.
INLINE void widen_blocks(void *to, DataType type, const Nf4Block *blocks, int64_t count) {
    for (int64_t index = 0; index < count; index++) {
        Row row = row_of(to, type, NF4_BLOCK, index);
#pragma GCC unroll 16
        for (int64_t i = 0; i < NF4_BLOCK; i += LANES)
            store(row, i, look_up(levels, codes_from(&blocks[index], i)) * blocks[index].scale);
    }
}

static void widen_elements(Row to, const Nf4Block *blocks, int64_t first) {
    for (int64_t i = 0; i < to.width; i += LANES) {
        Vector values = splat(0);
        for (int64_t lane = 0; lane < size_min(LANES, to.width - i); lane++) {
            const Nf4Block *block = &blocks[(first + i + lane) / NF4_BLOCK];
            values[lane] = levels[nf4_code(block, (first + i + lane) % NF4_BLOCK)] * block->scale;
        }
        store(to, i, values);
    }
}

// Only where rows are no multiple of a block do they begin or end within one.
static void widen_row(Row to, const Nf4Block *blocks, int64_t first) {
    int64_t head = size_min(to.width, round_up(first, NF4_BLOCK) - first);
    int64_t whole = (to.width - head) / NF4_BLOCK, tail = head + whole * NF4_BLOCK;
    widen_elements(row_part(to, 0, head), blocks, first);
    void *middle = row_part(to, head, 0).data;
    const Nf4Block *aligned = blocks + (first + head) / NF4_BLOCK;
    if (to.type == TYPE_FP32)
        widen_blocks(middle, TYPE_FP32, aligned, whole);
    else if (to.type == TYPE_BF16)
        widen_blocks(middle, TYPE_BF16, aligned, whole);
    else
        widen_blocks(middle, TYPE_FP16, aligned, whole);
    widen_elements(row_part(to, tail, to.width - tail), blocks, first + tail);
}

void ISA(widen_nf4)(const Widening *widening, const Worker *worker) {
    Range own = own_part(worker, widening->rows, 1);
    for (int64_t row = own.begin; row < own.end; row++)
        widen_row(stored_row(widening->to, row, widening->columns), widening->blocks,
                  widening->first + row * widening->stride);
}
