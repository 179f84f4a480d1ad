// The dropout masks of device/dropout.h, a pack at a time.
#pragma once

#include "device/cuda/kernels/packs.cuh"
#include "device/dropout.h"

// Bit i tells whether column i of the block that holds `column` is kept.
__device__ inline uint32_t kept_bits(const OpLaunch &launch, Slot slot, uint32_t head,
                                     uint32_t column) {
    RandomBlock block = dropout_block(launch.settings->dropout_key, launch.attributes.dropout_site,
                                      head, slot, column);
    uint32_t threshold = dropout_threshold(launch.attributes.dropout), bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        bits |= uint32_t{dropout_keeps(block, i, threshold)} << i;
    return bits;
}

// Returns dropout's factors for a token's columns from `first` on. In attention a pack may straddle
// two blocks, or start before its example; the factors of negative columns mean nothing.
template <int N>
__device__ Floats<N> dropout_factors(const OpLaunch &launch, int64_t token, int64_t head,
                                     int64_t first) {
    uint32_t column = static_cast<uint32_t>(first), bits = 0xff;
    if (launch.attributes.dropout != 0) {
        bits = kept_bits(launch, launch.slots[token], static_cast<uint32_t>(head), column);
        if (column % 8 + N > 8)
            bits |= kept_bits(launch, launch.slots[token], static_cast<uint32_t>(head), column + 8)
                    << 8;
        bits >>= column % 8;
    }
    float scale = launch.attributes.dropout != 0 ? dropout_scale(launch.attributes.dropout) : 1;
    Floats<N> factors;
#pragma unroll
    for (int i = 0; i < N; i++)
        factors[i] = bits >> i & 1 ? scale : 0;
    return factors;
}
