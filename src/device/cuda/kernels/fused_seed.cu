// Makes the seed of a fused kernel's dropout on the device, where the step's key and slots are.
#include "device/cuda/kernels/fused_seed.h"
#include "device/cuda/kernels/launch.cuh"

// The step's key is random, and Philox's streams are independent for any two keys that differ.
static __global__ void write_seed(FusedSeed *seed, const StepSettings *settings, const Slot *first,
                                  uint32_t site, uint32_t head) {
    uint64_t place = (uint64_t)(uint32_t)first->example << 32 | site << 16 | head;
    seed->seed = (int64_t)((settings->dropout_key ^ place) & INT64_MAX);
    seed->offset = 0;
}

void cuda_fused_seed(cudaStream_t stream, FusedSeed *seed, const StepSettings *settings,
                     const Slot *first, uint32_t site, uint32_t head) {
    launch_kernel(stream, write_seed, 1, 1, seed, settings, first, site, head);
}
