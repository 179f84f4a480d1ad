// Decides which attention launches go to a fused kernel, and runs them. A kernel is trusted with a
// class of shapes only after it has agreed with the tiled path on a small input.
#pragma once

#include "base/progress.h"
#include "device/cuda/context.h"
#include "device/cuda/fused_kernel.h"
#include "device/device.h"

// Loads the cuDNN module that lies beside this one. Call it with the GPU selected. Without that
// module or cuDNN, it says so and `*fused` is NULL. The Progress is copied; its context must last.
Status fused_attention_open(const Progress *progress, FusedAttention **fused, Error *error);

// Uses any kernel in cuDNN's place, and owns it from here on, even after a failure.
Status fused_attention_create(FusedKernel *kernel, const Progress *progress, FusedAttention **fused,
                              Error *error);
void fused_attention_destroy(FusedAttention *fused); // NULL is allowed

// Queues OP_ATTENTION or its backward op on context->fused_attention, which may be NULL. False
// means that the tiled path must. The forward op, its replay and its backward op get the same
// answer. The first launch of a shape builds kernels and may wait for the stream.
bool fused_attention_launch(CudaContext *context, const OpLaunch *launch);
