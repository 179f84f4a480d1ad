// How much scratch memory each kernel takes, and the tile sizes behind that. They depend on shapes
// alone, so an op that is run again rounds alike.
#pragma once

#include "base/size.h"
#include "graph/op.h"

enum {
    MOST_LANES = 16, // floats in the widest vector
    // 16-bit matmuls go through fp32 panels of at most this size.
    PANEL_ROWS = 1024,
    PANEL_COLUMNS = 768,
    PANEL_DEPTH = 384,
    // From this vocabulary on, the head has longer chunks, and makes its gradient in bands of rows.
    HUGE_VOCABULARY = 160000,
    BAND_ROWS = 3072,
    // A blocked matmul packs this much of b, and of a.
    BLOCK_DEPTH = 256,
    BLOCK_COLUMNS = 768,
    WIDEST_STRIP = 4 * MOST_LANES,
    SLAB_ROWS = 96,
    SLAB_STRIDE = BLOCK_DEPTH + MOST_LANES,
    SLAB_FLOATS = SLAB_ROWS * SLAB_STRIDE,
    // Attention works on tiles of this many queries and keys.
    TILE_QUERIES = 64,
    TILE_KEYS = 64,
    TILE_STRIDE = TILE_QUERIES + MOST_LANES, // see panel_stride
    // Generation's matmuls of up to so many rows sum so many columns at a time.
    FEW_ROWS = 64,
    FEW_COLUMNS = 512,
    STREAMED_ROWS = 2,
    STREAMED_COLUMNS = 3072,
};

typedef struct {
    int64_t shared_bytes;  // for the team
    int64_t scratch_bytes; // for each worker, after the shared bytes
} Workspace;

// The sizes never shrink as rows or length grow.
Workspace workspace_of(OpKind kind, const OpAttributes *attributes, DataType type, int64_t rows,
                       int64_t length);

// For Muon's iteration on one matrix.
Workspace workspace_of_iteration(int64_t rows, int64_t columns, DataType type);

// The floats that a row of this width takes in a workspace: whole vectors.
static inline int64_t padded(int64_t width) {
    return round_up(width, MOST_LANES);
}

// Rows that lie a multiple of 4 KiB apart all fall into the same few cache lines.
static inline bool stride_collides(int64_t floats) {
    return floats % 1024 == 0;
}

// An odd number of cache lines, so that a panel's rows spread over the whole cache.
static inline int64_t panel_stride(int64_t width) {
    return padded(width) | MOST_LANES;
}

// Room for both operands of any of attention's matmuls, in bf16.
static inline int64_t tile_pair_floats(int64_t head_size) {
    return size_max(panel_stride(head_size), TILE_STRIDE) * TILE_STRIDE;
}

// The rows for a head's keys. Behind a cache, blocks of them may begin anywhere.
static inline int64_t tile_key_rows(int64_t length, bool cached) {
    return padded(length) + (cached ? MOST_LANES : 0);
}

// A matmul of few rows holds their sums, and a copy of a.
static inline int64_t few_rows_floats(int64_t rows, int64_t depth) {
    return size_max(rows * panel_stride(FEW_COLUMNS),
                    STREAMED_ROWS * panel_stride(STREAMED_COLUMNS)) +
           rows * panel_stride(depth);
}

// The head computes logits for this many tokens at a time.
int64_t head_chunk_tokens(const OpAttributes *attributes, int64_t tokens);

// A linear op with a weight in NF4 makes this many columns at a time.
int64_t widened_columns(OpKind kind, const OpAttributes *attributes, int64_t tokens);

// Threads form a grid over a matmul's result, chosen so that each reads as little of the operands
// as it can. This is how many rows of threads it has.
int32_t grid_height(int64_t rows, int64_t columns, int32_t threads);
