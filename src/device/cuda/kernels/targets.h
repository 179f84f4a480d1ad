// Moves the tokens that have targets between a micro-batch and the rows of a chunk of the head.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/size.h"
#include "device/device.h"

// Gives each token of the head its number: how many tokens before it have targets.
void cuda_number_targets(cudaStream_t stream, const OpLaunch *launch, int32_t *numbers);

// The targets among a run of tokens. They keep their order, from the chunk's first row on.
typedef struct {
    Range tokens;
    const int32_t *numbers;
    int64_t count, rows; // of targets, and of the chunk's rows; the spare rows have no target
    int32_t *listed;     // each row's token
    void *x;
    const float *dx;
} TargetRows;

void cuda_gather_targets(cudaStream_t stream, const OpLaunch *launch, const TargetRows *rows);

// Writes any dx of the launch for the whole run. Where there is no target, that and any value are
// 0.
void cuda_scatter_targets(cudaStream_t stream, const OpLaunch *launch, const TargetRows *rows);

#ifdef __cplusplus
}
#endif
