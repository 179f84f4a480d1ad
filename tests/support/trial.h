// Trains a toy model for a few steps under one plan, and keeps all that came of it.
#pragma once

#include "comm/world.h"
#include "engine/hardware.h"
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

typedef struct {
    Hardware hardware;
    const int64_t *stalls; // counts the times that the device ran dry; a step may add 1. Or NULL
    bool spoils;           // the plan that generates is damaged, where the verifier allows
} TrialMachine;

// The same, on something other than the CPU.
Status trial_run_on(const TrialMachine *machine, const Plan *plan, const World *world,
                    uint64_t seed, bool paranoid, Outcome *outcome, Error *error);

bool outcomes_are_identical(const Outcome *a, const Outcome *b);

// Fails unless the two differ by no more than the rounding of these options.
Status outcomes_check_close(const Outcome *a, const Outcome *b, const PlanOptions *options,
                            Error *error);
