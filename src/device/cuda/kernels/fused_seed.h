// A fused kernel draws its own dropout masks, from a seed and an offset in device memory.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "graph/step.h"

typedef struct {
    int64_t seed, gap; // both operands lie on 16 bytes
    int64_t offset;
} FusedSeed;

// The seed depends only on the step, the site, and the piece's first example and first head, so
// the backward op and recomputation meet the forward op's masks.
void cuda_fused_seed(cudaStream_t stream, FusedSeed *seed, const StepSettings *settings,
                     const Slot *first, uint32_t site, uint32_t head);

#ifdef __cplusplus
}
#endif
