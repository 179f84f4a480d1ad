// How a step's tokens spread over the experts, and its auxiliary loss.
#pragma once

#include "comm/world.h"
#include "runtime/runtime.h"

// An expert's load is its count of tokens over the mean of its layer, so 1 is even.
typedef struct {
    bool present;       // the model has experts, and the step had targets
    bool balances;      // the step had an auxiliary loss
    double most, least; // of any expert in any layer
    int64_t idle;       // the experts without a token, over all layers
    double aux_loss;    // without its coefficient: the micro-batches', weighted by their targets
} ExpertLoad;

// The sums over a step's micro-batches so far. Without experts they are zeros, and do nothing.
typedef struct {
    int32_t layers, experts;
    int64_t *sums; // [layers, experts], and then the auxiliary loss in fixed point
} ExpertSums;

Status expert_sums_create(ExpertSums *sums, const Graph *graph, Pool *pool, Error *error);
void expert_sums_clear(ExpertSums *sums);

// Adds the micro-batch that has just run, which has this share of the step's targets.
void expert_sums_add(ExpertSums *sums, Runtime *runtime, double share);

// Collective. It leaves `balances` to the caller.
Status expert_sums_finish(ExpertSums *sums, const World *world, ExpertLoad *load, Error *error);
