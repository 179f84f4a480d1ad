// Ops that are composed of matmuls and kernels. Their workspace is cuda_scratch_bytes.
#pragma once

#include "device/cuda/context.h"
#include "device/device.h"

// Runs OP_ATTENTION or its backward op. log_sums are natural logarithms, [rows, heads, length].
void cuda_tiled_attention(CudaContext *context, const OpLaunch *launch);

void cuda_linear(CudaContext *context, const OpLaunch *launch); // and its backward ops

void cuda_head_loss(CudaContext *context, const OpLaunch *launch);

// Does what Device.orthogonalise does, in a workspace of iteration_bytes.
void cuda_orthogonalise(CudaContext *context, const OrthogonaliseLaunch *launch);
