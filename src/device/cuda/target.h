// A GPU as the planner sees it. This is part of the program, and needs no CUDA.
#pragma once

#include "graph/target.h"

// cuBLASLt asks for this much on Hopper. One stream multiplies, so one workspace serves all
// matmuls.
enum { CUDA_MATMUL_WORKSPACE_BYTES = 32 << 20 };

Target cuda_target(bool deterministic); // as in the device's GpuSetup
