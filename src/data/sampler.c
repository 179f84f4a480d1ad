// Shuffles with a Feistel network, which permutes the numbers below a power of four whatever its
// round function is. Applying it until the result is a row again permutes the rows.
#include "data/sampler.h"

#include "base/random.h"

enum { ROUNDS = 8, LEAST_HALF_BITS = 3 }; // narrower halves favour some orders

static uint64_t permute(uint64_t key, int half_bits, uint64_t value) {
    uint32_t mask = (uint32_t)(((uint64_t)1 << half_bits) - 1);
    uint32_t left = (uint32_t)(value >> half_bits);
    uint32_t right = (uint32_t)value & mask;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        uint32_t mixed = left ^ (random_block(key, right, round, 0, 0).words[0] & mask);
        left = right;
        right = mixed;
    }
    return (uint64_t)left << half_bits | right;
}

int64_t sampler_row(const Sampler *sampler, DataPosition position) {
    if (!sampler->shuffle)
        return position.row;
    uint64_t last = (uint64_t)sampler->rows - 1;
    int half_bits = LEAST_HALF_BITS;
    while (last >> half_bits >> half_bits)
        half_bits++;
    uint64_t key = random_key(sampler->seed, RANDOM_SHUFFLE, (uint64_t)position.epoch);
    uint64_t row = (uint64_t)position.row;
    do
        row = permute(key, half_bits, row);
    while (row > last);
    return (int64_t)row;
}
