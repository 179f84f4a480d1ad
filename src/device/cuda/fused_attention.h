// Decides which attention launches go to a fused kernel, and runs them. A kernel is trusted with a
// class of shapes only after it has agreed with the tiled path on a small input.
#pragma once

#include "device/cuda/context.h"
#include "device/cuda/fused_kernel.h"
#include "device/cuda/module.h"

// Loads the cuDNN module that lies beside this one. Call it with the GPU selected. Under
// SHARDLINE_CUDNN=off, `*fused` is NULL. The setup's Progress is copied; its context must last.
Status fused_attention_open(const GpuSetup *setup, FusedAttention **fused, Error *error);

// Uses any kernel in cuDNN's place, and owns it from here on, even after a failure. Without a
// kernel, `error` must hold the reason, which is noted at the first launch that wants one.
Status fused_attention_create(FusedKernel *kernel, const GpuSetup *setup, FusedAttention **fused,
                              Error *error);
void fused_attention_destroy(FusedAttention *fused); // NULL is allowed

// Queues OP_ATTENTION or its backward op on context->fused_attention, which may be NULL. False
// means that the tiled path must, and each reason for that is noted once. The forward op, its
// replay and its backward op get the same answer. The first launch of a shape builds kernels and
// may wait for the stream.
bool fused_attention_launch(CudaContext *context, const OpLaunch *launch);

// Says whether a launch would go to the kernel as it lies, and not in buckets.
bool fused_attention_takes_rows(const OpLaunch *launch);
