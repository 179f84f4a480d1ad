// The order of rows: epoch after epoch, each shuffled by a seeded permutation that needs no table.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t epoch;
    int64_t row; // how many of this epoch's rows have been used
} DataPosition;

typedef struct {
    int64_t rows; // in an epoch
    bool shuffle;
    uint64_t seed;
} Sampler;

// Returns the row of the dataset that comes at this position.
int64_t sampler_row(const Sampler *sampler, DataPosition position);
