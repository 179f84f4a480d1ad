// Runs attention over full rows on a fused kernel, in equal pieces that fit the plan's workspace.
#pragma once

#include "device/cuda/context.h"
#include "device/cuda/fused_kernel.h"
#include "device/device.h"

// A piece is some whole rows, or some of one row's key heads with the queries that share them.
typedef struct {
    FusedShape shape; // of one piece
    FusedPlan plan;
} FusedPieces;

// Gives all that a fused kernel depends on, which is the same for a forward op and its backward op.
FusedShape fused_shape(const OpLaunch *launch, bool deterministic);

// Builds the largest pieces whose kernels fit, in both directions. STATUS_NO_MEMORY says that
// rows are too long for a deterministic pass.
Status fused_pieces_prepare(FusedKernel *kernel, const OpLaunch *launch, bool deterministic,
                            FusedPieces *pieces, Error *error);

Status fused_pieces_queue(FusedKernel *kernel, const FusedPieces *pieces, cudaStream_t stream,
                          const OpLaunch *launch, Error *error);
