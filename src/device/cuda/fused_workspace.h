// Which shapes fused attention may take, and the scratch memory that plans set aside for it. It
// needs no GPU. An attention op's workspace is the greater of this and the tiled path's.
#pragma once

#include "base/size.h"
#include "graph/op.h"
#include "graph/step.h"

enum {
    FUSED_LENGTH_STEP = 64,        // of the rows that the kernel gets
    FUSED_WIDEST_HEAD = 256,       // on Hopper; other GPUs refuse heads wider than 128
    FUSED_SEED_BYTES = 256,        // at the workspace's start
    FUSED_SPARE_BYTES = 64 << 10,  // for the library's counters and padding
    FUSED_LIMIT_BYTES = 768 << 20, // larger micro-batches are cut into pieces
    FUSED_PIECE_LIMIT_GIB = 4,     // for the smallest deterministic piece: one key head of a row
    BUCKET_TOKENS = 4096,          // enough to fill a GPU; a longer example is a bucket of its own
    BUCKET_MOST_ROWS = BUCKET_TOKENS / FUSED_LENGTH_STEP,
};

static inline bool fused_attention_suits(const OpAttributes *attributes, DataType type) {
    return type != TYPE_FP32 && attributes->cap == 0 && attributes->head_size % 8 == 0 &&
           attributes->head_size <= FUSED_WIDEST_HEAD;
}

// Gives what cuDNN's backward pass keeps for one head of one row, which it pads to whole tiles:
// fp32 sums, and 16-bit gradients of the keys and of the values. The deterministic one adds those
// of the scores. The other sums the queries' gradients atomically in fp32, twice over on an A100.
static inline double fused_head_bytes(const OpAttributes *attributes, int64_t length,
                                      bool deterministic) {
    int64_t tokens = round_up(length, 128), size = round_up(attributes->head_size, 64);
    int64_t own = deterministic ? 2 * tokens : 4 * size;
    return (double)tokens * (double)(own + (2 + 2 + 4) * size + 8);
}

// Gives the most that the backward pass may keep for a piece whose rows have this length.
static inline double fused_piece_limit(const OpAttributes *attributes, int64_t length,
                                       bool deterministic) {
    int32_t sharers = attributes->heads / attributes->kv_heads;
    double smallest = sharers * fused_head_bytes(attributes, length, deterministic);
    double usual = FUSED_LIMIT_BYTES, most = (double)(FUSED_PIECE_LIMIT_GIB * GIB);
    return smallest < usual ? usual : deterministic && smallest > most ? most : smallest;
}

// Gives the workspace for rows that each hold one example, and go to the kernel as they lie.
static inline int64_t fused_rows_workspace_bytes(OpKind kind, const OpAttributes *attributes,
                                                 int64_t rows, int64_t length, bool deterministic) {
    double all =
        (double)rows * attributes->heads * fused_head_bytes(attributes, length, deterministic);
    double limit = fused_piece_limit(attributes, length, deterministic);
    int64_t kept = (int64_t)(all < limit ? all : limit);
    return FUSED_SEED_BYTES + FUSED_SPARE_BYTES + (kind == OP_ATTENTION_BACKWARD ? kept : 0);
}

// Gives the length of the bucket for an example: 64, 128, 256, 384, 512, 768, 1024, 1536 and so on.
static inline int64_t bucket_length(int64_t length) {
    int64_t power = FUSED_LENGTH_STEP;
    while (power < length)
        power *= 2;
    return power >= 512 && length <= power / 4 * 3 ? power / 4 * 3 : power;
}

// A bucket holds half of a small micro-batch, so that the last bucket's empty rows cost little.
static inline int64_t bucket_rows(int64_t length, int64_t micro_batch_tokens) {
    int64_t tokens = FUSED_LENGTH_STEP;
    while (tokens < BUCKET_TOKENS && 2 * tokens < micro_batch_tokens)
        tokens *= 2;
    return size_max(tokens / length, 1);
}

// Gives the size of a bucket's copies of the operands: slots, log_sums, and 16-bit matrices.
static inline int64_t bucket_operand_bytes(OpKind kind, const OpAttributes *attributes,
                                           int64_t tokens) {
    int64_t width = op_qkv_width(attributes) + (int64_t)attributes->heads * attributes->head_size;
    int64_t matrices = (kind == OP_ATTENTION_BACKWARD ? 2 : 1) * width * 2;
    return tokens * ((int64_t)sizeof(Slot) + (int64_t)sizeof(float) * attributes->heads + matrices);
}

// The result is never smaller for more rows or a greater length.
static inline int64_t fused_attention_workspace_bytes(OpKind kind, const OpAttributes *attributes,
                                                      DataType type, int64_t rows, int64_t length,
                                                      bool deterministic) {
    if (!fused_attention_suits(attributes, type))
        return 0;
    int64_t bytes = fused_rows_workspace_bytes(kind, attributes, rows, length, deterministic);
    for (int64_t padded = 0; padded < length;) {
        padded = bucket_length(padded + 1);
        int64_t count = bucket_rows(padded, rows * length);
        bytes = size_max(
            bytes, bucket_operand_bytes(kind, attributes, count * padded) +
                       fused_rows_workspace_bytes(kind, attributes, count, padded, deterministic));
    }
    return bytes;
}
