// The reference ops, standing in for a fused kernel that is right, wrong or failing.
#pragma once

#include "device/cuda/fused_kernel.h"

#include <cuda_runtime_api.h>

enum { MOST_PLANS = 64 };

typedef enum {
    RIGHT,
    WIDE_WINDOW,
    NO_KEY_GRADIENTS,
    COARSE_DROPOUT,
    CANNOT_BUILD,
    CANNOT_RUN_BACKWARD,
} Behaviour;

typedef struct {
    FusedKernel kernel;
    Behaviour behaviour;
    int32_t most_heads; // over all rows of a piece; more need a huge backward workspace
    int32_t builds, runs;
    const void *latest_queries;
    FusedShape shapes[MOST_PLANS];
} StandIn;

// A right one, for pieces of any size.
StandIn stand_in_kernel(void);

void copy_and_wait(cudaStream_t stream, void *to, const void *from, int64_t bytes);
