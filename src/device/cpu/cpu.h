// The CPU device. Its compute stream is the calling thread and its OpenMP team; the other streams
// are threads that sleep when idle.
#pragma once

#include "device/device.h"

Target cpu_target(int32_t threads);

// Uses the widest kernels that the processor runs, or those that the environment variable
// SHARDLINE_CPU_KERNELS names: baseline, avx2 or avx512.
Status cpu_device_create(int32_t threads, Device **device, Error *error);
