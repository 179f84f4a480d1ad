// Which shapes fused attention may take, and the scratch memory that plans set aside for it. It
// needs no GPU. An attention op's workspace is the greater of this and the tiled path's.
#pragma once

#include "base/size.h"
#include "graph/op.h"

enum {
    FUSED_LENGTH_STEP = 64,        // every length needs kernels of its own, so few are taken
    FUSED_SEED_BYTES = 256,        // at the workspace's start
    FUSED_SPARE_BYTES = 64 << 10,  // for the library's counters and padding
    FUSED_LIMIT_BYTES = 768 << 20, // larger micro-batches are cut into pieces
};

static inline bool fused_attention_suits(const OpAttributes *attributes, DataType type) {
    return type != TYPE_FP32 && attributes->head_size % 8 == 0 && attributes->head_size <= 128;
}

// Gives what cuDNN's deterministic backward pass keeps for one head of one row, which it pads to
// whole tiles: 16-bit gradients of the scores, of the keys and of the values, and fp32 sums.
static inline double fused_head_bytes(const OpAttributes *attributes, int64_t length) {
    int64_t tokens = round_up(length, 128), size = round_up(attributes->head_size, 64);
    return (double)tokens * (double)(2 * tokens + (2 + 2 + 4) * size + 8);
}

// The result is never smaller for more rows or a greater length.
static inline int64_t fused_attention_workspace_bytes(OpKind kind, const OpAttributes *attributes,
                                                      DataType type, int64_t rows, int64_t length) {
    if (!fused_attention_suits(attributes, type) || length < FUSED_LENGTH_STEP)
        return 0;
    double all = (double)rows * attributes->heads * fused_head_bytes(attributes, length);
    int64_t kept = all < FUSED_LIMIT_BYTES ? (int64_t)all : FUSED_LIMIT_BYTES;
    return FUSED_SEED_BYTES + FUSED_SPARE_BYTES + (kind == OP_ATTENTION_BACKWARD ? kept : 0);
}
