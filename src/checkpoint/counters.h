// What a step depends on besides the weights and the optimizer's moments.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    bool dynamic;
    double scale;           // 1 unless dynamic
    int64_t clean_steps;    // in a row, since the scale last changed
    int64_t hopeless_steps; // skipped in a row, where a lower scale could not have helped
} LossScaler;

typedef struct {
    int64_t steps;   // taken, skipped ones included
    int64_t updates; // applied: Adam's t, and the place in a schedule
    int64_t draws;   // the library's calls since the latest step that sampled without a seed
    LossScaler scaler;
    double first_loss; // 0 until a step has had one
    bool diverged;
} Counters;
