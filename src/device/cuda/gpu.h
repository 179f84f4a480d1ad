// The state of a CUDA device, shared by the files that fill its table of functions.
#pragma once

#include "base/pool.h"
#include "base/size.h"
#include "device/cuda/context.h"
#include "device/cuda/module.h"

typedef struct Nccl Nccl;

typedef struct {
    Device device;
    CudaContext context;
    int32_t index;
    double timeout_seconds;
    Pool pool;

    cudaStream_t streams[STREAM_COUNT];
    ARRAY(cudaEvent_t) events;
    Pool calls; // those queued since the last finish
    int64_t calls_queued[STREAM_COUNT];
    _Atomic int64_t calls_done[STREAM_COUNT];
    bool stuck; // some work may never end, so nothing that it uses can be freed

    ARRAY(void *) allocations;
    ARRAY(void *) pinned;
    char *ring; // pinned, for uploads and downloads
    int64_t ring_used;

    Nccl *nccl; // NULL until it is loaded
} Gpu;

static inline Gpu *gpu_of(Device *device) {
    return (Gpu *)device;
}

// Every function of the table starts with this. CUDA keeps a current GPU for each thread, and a
// caller of the library may come on another thread, or have chosen another GPU since its last call.
static inline Gpu *gpu_select(Device *device) {
    Gpu *gpu = gpu_of(device);
    cuda_check(&gpu->context, cudaSetDevice(gpu->index), "select the GPU");
    return gpu;
}

static inline bool gpu_works(const Gpu *gpu) {
    return !cuda_failed(&gpu->context);
}

// Each part makes what it needs and sets its own functions in gpu->device. A part that has not
// been opened, or only partly, can be closed.

Status gpu_open_streams(Gpu *gpu, Error *error);
void gpu_close_streams(Gpu *gpu);

Status gpu_open_memory(Gpu *gpu, Error *error);
void gpu_close_memory(Gpu *gpu);

Status gpu_open_ops(Gpu *gpu, const GpuSetup *setup, Error *error);
void gpu_close_ops(Gpu *gpu);

// Waits until a stream is idle or the device is stuck. Returns gpu_works.
bool gpu_drain(Gpu *gpu, Stream stream);

// Sleeps between two polls, for longer as the wait grows. Returns the seconds that it took, without
// any for which the process was suspended.
double gpu_pause(double seconds_waited);

extern const NcclFunctions gpu_nccl_functions;

// Fails the device if NCCL has failed. If the device has failed, ends NCCL's work, which might
// otherwise wait for ever.
void gpu_watch_nccl(Gpu *gpu);
void gpu_close_nccl(Gpu *gpu);
