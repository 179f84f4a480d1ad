// The GPU for which the real cuDNN builds graphs where there is none.
#pragma once

#include <stdbool.h>

typedef enum { DESCRIBED_H100, DESCRIBED_A100 } DescribedGpu;

// Call it before any graph is built. Returns whether cuDNN took the description.
__attribute__((visibility("default"))) bool describe_gpu(DescribedGpu gpu);
