// Finds GPUs and the CUDA module. This is part of the program, and needs no CUDA.
#pragma once

#include "device/cuda/module.h"

typedef enum {
    GPU_ABSENT,   // or hidden from this process
    GPU_POSSIBLE, // only the module can tell
    GPU_PRESENT,
} GpuPresence;

// Judges by the environment and by the driver's files under `root`, which is "" outside tests.
GpuPresence cuda_gpu_presence(const char *root);

// Loads the file that SHARDLINE_CUDA_MODULE names, or else libshardline_cuda.so from beside the
// program or shared library, or from its installation's lib/shardline. It stays loaded.
Status cuda_module_load(const CudaModule **module, Error *error);
