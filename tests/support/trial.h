// Trains a toy model for a few steps under one plan, and keeps all that came of it.
#pragma once

#include "comm/world.h"
#include "plan/plan.h"

enum { TRIAL_STEPS = 3, TRIAL_MAX_WEIGHTS = 1 << 17 };

// The same on every rank.
typedef struct {
    double losses[TRIAL_STEPS], norms[TRIAL_STEPS];
    double evaluation;
    int64_t weight_count;
    float changes[TRIAL_MAX_WEIGHTS]; // of the master weights, end to end
} Outcome;

// Collective. The seed decides the weights, the data and the masks, whatever the plan.
Status trial_run(const Plan *plan, const World *world, uint64_t seed, bool paranoid,
                 Outcome *outcome, Error *error);
