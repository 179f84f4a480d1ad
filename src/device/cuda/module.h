// The table of functions that the CUDA module exports. It names no CUDA type, so the program is
// built without CUDA, and the module without MPI.
#pragma once

#include "base/progress.h"
#include "device/collectives.h"

typedef struct {
    char name[256];
    uint8_t identity[16]; // the same in every process that uses this GPU
    int64_t memory_bytes; // in all, used or not
} GpuFacts;

typedef struct {
    int32_t index;            // among the GPUs that this process sees
    double timeout_seconds;   // how long a wait for the GPU may last without a sign of life
    bool deterministic;       // if not, the last bits of attention's gradients may vary
    const Progress *progress; // may be NULL; must outlive the device
} GpuSetup;

// Goes up with any change to this table or to a type that crosses it.
enum { CUDA_MODULE_ABI = 8 };

typedef struct {
    int32_t abi;         // this and `version` must stay first
    const char *version; // must be the program's, which plans the module's workspaces

    // Neither of these makes a CUDA context. Without a GPU, counting fails and says what is
    // missing.
    Status (*count_gpus)(int32_t *count, Error *error);
    Status (*describe_gpu)(int32_t index, GpuFacts *facts, Error *error);

    // This makes one, whose own memory is then not free.
    Status (*measure_free)(int32_t index, int64_t *bytes, Error *error);

    // One thread at a time may use the device, which becomes that thread's current GPU.
    Status (*create_device)(const GpuSetup *setup, Device **device, Error *error);
    const NcclFunctions *nccl;
} CudaModule;

// The module's one export.
__attribute__((visibility("default"))) const CudaModule *shardline_cuda_module(void);
