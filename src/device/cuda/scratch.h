// How the CUDA kernels divide their work, and the scratch memory that follows from it. This is
// plain arithmetic, so plans can be made without the CUDA module.
#pragma once

#include "base/size.h"
#include "device/cuda/delta_scratch.h"
#include "device/ops/quantized.h"
#include "graph/step.h"
#include "graph/target.h"

// Matrices inside a workspace have sides that are multiples of this, as tensor cores like.
enum { CUDA_SIDE_MULTIPLE = 8 };

// A gradient that sums over tokens is first summed in this many parts, so it needs no atomics.
static inline int64_t cuda_norm_parts(int64_t tokens) {
    return size_min(divide_up(tokens, 4), 1024);
}

static inline int64_t cuda_column_parts(int64_t tokens) {
    return size_min(divide_up(tokens, 16), 256);
}

// A linear op with a weight in NF4 makes this many columns at a time: all, below 13B parameters.
static inline int64_t cuda_widened_columns(OpKind kind, const OpAttributes *attributes) {
    return quantized_piece_columns(kind, attributes, 128 * MIB, 2048);
}

// The backward ops of a linear op with an output in fp32 begin their workspace with a rounded dy.
static inline int64_t cuda_rounded_dy_bytes(const OpAttributes *attributes, DataType type,
                                            int64_t tokens) {
    bool rounds = attributes->fp32 && type != TYPE_FP32;
    return rounds ? round_up(tokens * attributes->out_width * type_size(type), BUFFER_ALIGNMENT)
                  : 0;
}

// The head works on this many tokens at a time. Each chunk reads and writes all of dweight, which a
// matmul of fewer than a thousand tokens cannot hide.
static inline int64_t cuda_head_chunk(const OpAttributes *attributes, int64_t tokens) {
    int64_t fitting = GIB / (4 * attributes->vocabulary) / 1024 * 1024;
    return size_min(tokens, size_max(1024, size_min(fitting, 4096)));
}

// A row of logits starts on a cache line.
static inline int64_t cuda_logit_stride(const OpAttributes *attributes) {
    return round_up(attributes->vocabulary, 64);
}

// A chunk of targets has a multiple of this many rows, so that its matmuls have few shapes.
enum { CUDA_HEAD_ROW_STEP = 256 };

// Byte offsets in the head's workspace, which starts with a chunk's logits and its dx, in fp32.
typedef struct {
    int64_t x, tokens; // a chunk's copies, and where they are from
    int64_t numbers;   // one for each token
    int64_t end;
} CudaHeadScratch;

static inline CudaHeadScratch cuda_head_scratch(const OpAttributes *attributes, DataType type,
                                                int64_t tokens) {
    int64_t rows = cuda_head_chunk(attributes, tokens), width = attributes->width;
    CudaHeadScratch at;
    at.x = round_up(4 * rows * (cuda_logit_stride(attributes) + width), BUFFER_ALIGNMENT);
    at.tokens = at.x + round_up(rows * width * type_size(type), BUFFER_ALIGNMENT);
    at.numbers = at.tokens + 4 * rows;
    at.end = at.numbers + 4 * tokens;
    return at;
}

// Tiled attention works on groups: one key head of one row, with the query heads that share it.
// A tile is up to CUDA_ATTENTION_TILE positions' queries against all the keys that they may see.
enum {
    CUDA_ATTENTION_TILE = 128,
    CUDA_ATTENTION_ARRAYS = 11,
    CUDA_ATTENTION_MOST_GROUPS = 1024,
    CUDA_ATTENTION_BUDGET = 256 << 20, // bytes; exceeded only if one group needs more
};

typedef struct {
    int64_t length, head_size;     // padded
    int64_t sharers;               // query heads in a group
    int64_t queries, keys, scores; // elements of a group's arrays; `scores` is the largest tile's
    int64_t bytes;                 // of all of a group's arrays
} CudaAttentionGroup;

static inline CudaAttentionGroup cuda_attention_group(const OpAttributes *attributes, DataType type,
                                                      int64_t length, bool backward) {
    CudaAttentionGroup group;
    group.length = round_up(length, CUDA_SIDE_MULTIPLE);
    group.head_size = round_up(attributes->head_size, CUDA_SIDE_MULTIPLE);
    group.sharers = attributes->heads / attributes->kv_heads;
    group.keys = group.length * group.head_size;
    group.queries = group.keys * group.sharers;
    int64_t reach = attributes->window ? round_up(attributes->window, CUDA_SIDE_MULTIPLE) : length;
    group.scores = size_min(group.length, CUDA_ATTENTION_TILE) * group.sharers *
                   size_min(group.length, reach + CUDA_ATTENTION_TILE);
    int64_t stored = (group.queries + group.scores) * (backward ? 2 : 1) + 2 * group.keys;
    int64_t floats = group.queries + (backward ? 2 * (group.scores + group.keys) : group.scores);
    group.bytes = stored * type_size(type) + floats * 4;
    return group;
}

static inline int64_t cuda_attention_scratch_bytes(const OpAttributes *attributes, DataType type,
                                                   int64_t rows, int64_t length, bool backward) {
    int64_t each = cuda_attention_group(attributes, type, length, backward).bytes;
    int64_t groups = size_min(rows * attributes->kv_heads, CUDA_ATTENTION_MOST_GROUPS);
    return size_min(groups * each, size_max(each, CUDA_ATTENTION_BUDGET)) +
           (int64_t)CUDA_ATTENTION_ARRAYS * BUFFER_ALIGNMENT;
}

// The workspace of our own kernels for an op. It leaves out what cuBLASLt and cuDNN need.
static inline int64_t cuda_scratch_bytes(OpKind kind, const OpAttributes *attributes, DataType type,
                                         int64_t rows, int64_t length) {
    int64_t tokens = rows * length;
    switch (kind) {
    case OP_LINEAR:
    case OP_LINEAR_BACKWARD:
        if (!op_is_quantized(attributes))
            return kind == OP_LINEAR ? 0 : cuda_rounded_dy_bytes(attributes, type, tokens);
        return quantized_piece_bytes(kind, attributes, type,
                                     cuda_widened_columns(kind, attributes));
    case OP_LINEAR_WEIGHT_BACKWARD:
        return cuda_rounded_dy_bytes(attributes, type, tokens) +
               4 * cuda_column_parts(tokens) * attributes->out_width;
    case OP_TALLY: // each token's odds
        return 4 * tokens * 2;
    case OP_NORM_BACKWARD:
        return 4 * cuda_norm_parts(tokens) * 2 * attributes->width;
    case OP_QK_NORM_BACKWARD:
        return 4 * cuda_column_parts(tokens) * (attributes->heads + attributes->kv_heads) *
               attributes->head_size;
    case OP_ATTENTION:
    case OP_ATTENTION_BACKWARD:
        return cuda_attention_scratch_bytes(attributes, type, rows, length, kind != OP_ATTENTION);
    case OP_HEAD_LOSS:
    case OP_HEAD_VALUES:
    case OP_HEAD_VALUES_BACKWARD:
        return cuda_head_scratch(attributes, type, tokens).end;
    case OP_HEAD_LOGITS:
        return op_logit_rows(attributes) * attributes->width * type_size(type);
    case OP_CONVOLVE_BACKWARD:
        return 4 * cuda_column_parts(tokens) * attributes->width * attributes->window;
    case OP_DELTA_RULE:
    case OP_DELTA_RULE_BACKWARD:
        return cuda_delta_scratch_bytes(kind, attributes, rows, length);
    default:
        return 0;
    }
}
