// The kernels of one instruction set. Every thread of a team runs the same kernel, and does a part
// of the work. Shapes alone decide where the work is cut, so no result depends on timing.
#pragma once

#include "device/device.h"

#include <stdatomic.h>

typedef struct {
    int32_t index, count;     // within the team
    void *shared;             // the whole team's part of the workspace
    void *scratch;            // this worker's part; the next worker's follows it
    int64_t scratch_bytes;    // of one worker's part
    _Atomic int64_t *claimed; // how many tasks the team has begun
    int64_t tasks_seen;       // how many this worker has done or found taken
    bool uses_library;        // for matmuls, in place of our blocked kernel
    bool multiplies_bf16;     // the library takes bf16 without a conversion to fp32
    bool pairs_bf16;          // attention multiplies bf16 by add_pair_products
    bool failed;              // a call of the matrix library has failed
} Worker;

typedef void Kernel(const OpLaunch *launch, Worker *worker);

typedef struct {
    Kernel *ops[OP_KIND_COUNT]; // NULL for the light ops
    Kernel *light;              // runs any of those
    void (*add_squares)(const void *gradient, DataType type, int64_t count, float scale,
                        ExactSum *sum, const Worker *worker);
    void (*update)(const UpdateLaunch *launch, const Worker *worker);
    void (*convert)(const ConvertLaunch *launch, const Worker *worker);
    void (*orthogonalise)(const OrthogonaliseLaunch *launch, Worker *worker);
} KernelSet;

extern const KernelSet kernels_baseline, kernels_avx2, kernels_avx512;
