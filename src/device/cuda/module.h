// The table of functions that the CUDA module exports. It names no CUDA type, so the program is
// built without CUDA, and the module without MPI.
#pragma once

#include "base/progress.h"
#include "device/device.h"

typedef struct {
    char name[256];
    uint8_t identity[16]; // the same in every process that uses this GPU
    int64_t memory_bytes; // in all, used or not
} GpuFacts;

typedef struct {
    int32_t index;            // among the GPUs that this process sees
    double timeout_seconds;   // how long a wait for the GPU may last without a sign of life
    const Progress *progress; // may be NULL; must outlive the device
} GpuSetup;

typedef struct {
    int64_t words[16];
} NcclKey;

// GPUs that take part in collectives together. NULL stands for this GPU alone.
typedef struct NcclGroup NcclGroup;

// NCCL on a device that this module made. What takes no Error is queued on its communication
// stream, and counts elements.
typedef struct {
    Status (*load)(Device *device, Error *error); // comes first; fails if NCCL is not installed

    // One member makes a key, and then all join with it. The device owns its groups.
    Status (*make_key)(Device *device, NcclKey *key, Error *error);
    Status (*join)(Device *device, const NcclKey *key, int32_t place, int32_t size,
                   NcclGroup **group, Error *error);

    // `part` is either outside `whole` or this member's part of it.
    void (*gather)(Device *device, NcclGroup *group, void *whole, const void *part,
                   int64_t part_bytes);
    void (*sum_parts)(Device *device, NcclGroup *group, void *part, const void *whole,
                      int64_t part_count, DataType type);
    void (*sum)(Device *device, NcclGroup *group, void *values, int64_t count, DataType type);
    void (*join_sums)(Device *device, NcclGroup *group, ExactSum *sum);

    // Between fp32 and the type on the wire. The two sides must not overlap.
    void (*pack)(Device *device, void *reduce_dtype, const float *values, DataType type,
                 int64_t count);
    void (*unpack)(Device *device, float *values, const void *reduce_dtype, DataType type,
                   int64_t count, bool accumulate);
} NcclFunctions;

// Goes up with any change to this table or to a type that crosses it.
enum { CUDA_MODULE_ABI = 2 };

typedef struct {
    int32_t abi;         // these two stay first
    const char *version; // of Shardline: workspaces must be those that the program plans

    // These two make no CUDA context. A count is at least 1, or a failure that says what is
    // missing.
    Status (*count_gpus)(int32_t *count, Error *error);
    Status (*describe_gpu)(int32_t index, GpuFacts *facts, Error *error);

    // The device belongs to the calling thread.
    Status (*create_device)(const GpuSetup *setup, Device **device, Error *error);
    const NcclFunctions *nccl;
} CudaModule;

// The module's one export.
__attribute__((visibility("default"))) const CudaModule *shardline_cuda_module(void);
