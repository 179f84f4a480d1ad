// Compares a fused kernel with the tiled path on a small random input, forward and backward.
#pragma once

#include "device/cuda/fused_pieces.h"

// Uses packed rows, the launch's type and heads, a short window if it has one, and no dropout; then
// measures the rate of its dropout, if any. It takes memory for a few hundred tokens, and waits for
// the stream. Only a fault of the device fails the context.
Status fused_trial(CudaContext *context, FusedKernel *kernel, const OpLaunch *launch,
                   bool deterministic, Error *error);
