// Linear layers as matrix products, with the weight in either layout.
#pragma once

#include "device/cuda/context.h"
#include "device/device.h"

void cuda_linear(CudaContext *context, const OpLaunch *launch);
void cuda_linear_backward(CudaContext *context, const OpLaunch *launch);
void cuda_linear_weight_backward(CudaContext *context, const OpLaunch *launch);
