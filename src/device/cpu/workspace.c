// The size of each kernel's workspace. A kernel carves out the pieces that are named here.
#include "device/cpu/workspace.h"

#include "device/cpu/delta_workspace.h"
#include "device/ops/orthogonalise.h"
#include "device/ops/quantized.h"

// Each chunk reads all of the head's weight, so it must be long enough to pay for that.
enum { HEAD_CHUNK_LEAST = 128, HEAD_CHUNK_MOST = 1024, HEAD_LOGITS_FLOATS = 13 * 1000 * 1000 };

int64_t head_chunk_tokens(const OpAttributes *attributes, int64_t tokens) {
    int64_t fitting = HEAD_LOGITS_FLOATS / padded(attributes->vocabulary) / 64 * 64;
    int64_t least = (attributes->vocabulary >= HUGE_VOCABULARY ? 2 : 1) * (int64_t)HEAD_CHUNK_LEAST;
    return size_min(tokens, size_min(size_max(fitting, least), HEAD_CHUNK_MOST));
}

// Few rows are multiplied while their piece is still in the cache. Many need pieces wide enough to
// repay the packing of x.
int64_t widened_columns(OpKind kind, const OpAttributes *attributes, int64_t tokens) {
    if (attributes->sequences && tokens <= FEW_ROWS)
        return quantized_piece_columns(kind, attributes, MIB / 2, NF4_BLOCK);
    return quantized_piece_columns(kind, attributes, 16 * MIB, 2 * (int64_t)PANEL_COLUMNS);
}

int32_t grid_height(int64_t rows, int64_t columns, int32_t threads) {
    int32_t best = 1;
    int64_t least = INT64_MAX;
    for (int32_t down = 1; down <= threads; down++) {
        int64_t read = rows / down + columns * down / threads;
        if (threads % down == 0 && read < least) {
            best = down;
            least = read;
        }
    }
    return best;
}

static Workspace of_floats(int64_t shared, int64_t scratch) {
    return (Workspace){round_up(4 * shared, BUFFER_ALIGNMENT),
                       round_up(4 * scratch, BUFFER_ALIGNMENT)};
}

// The library needs a panel of a and one of b, though in fp32 only b may need one. A blocked matmul
// needs a slab and a block. Either needs a panel for a 16-bit c.
static int64_t panel_floats(DataType type, int64_t rows, int64_t columns, int64_t depth) {
    int64_t strips = round_up(size_min(columns, BLOCK_COLUMNS), WIDEST_STRIP);
    int64_t blocked = SLAB_FLOATS + padded(size_min(depth, BLOCK_DEPTH)) * strips;
    bool may_collide = stride_collides(padded(columns));
    rows = panel_stride(size_min(rows, PANEL_ROWS));
    columns = panel_stride(size_min(columns, PANEL_COLUMNS));
    depth = panel_stride(size_min(depth, PANEL_DEPTH));
    if (type == TYPE_FP32)
        return size_max(blocked, may_collide ? depth * columns : 0);
    return size_max(blocked, rows * depth + depth * columns) + rows * columns;
}

// The team shares a chunk's logits, x and dx.
static Workspace of_head(const OpAttributes *attributes, DataType type, int64_t tokens) {
    int64_t chunk = head_chunk_tokens(attributes, tokens);
    int64_t width = attributes->width, vocabulary = attributes->vocabulary;
    int64_t panels = size_max(panel_floats(type, chunk, vocabulary, width),
                              size_max(panel_floats(type, chunk, width, vocabulary),
                                       panel_floats(type, vocabulary, width, chunk)));
    return of_floats(chunk * (padded(vocabulary) + 2 * padded(width)), panels);
}

// A worker holds a head's keys and values, pairs, two blocks of queries and a tile of scores. In
// the backward op it holds five blocks and three tiles, and the team shares each query head's
// gradients for its keys and values.
static Workspace of_attention(const OpAttributes *attributes, int64_t rows, int64_t length,
                              bool backward) {
    int64_t size = padded(attributes->head_size), stride = panel_stride(size);
    int64_t block = stride * TILE_STRIDE, tile = (int64_t)TILE_KEYS * TILE_STRIDE;
    int64_t always = 2 * padded(length) * stride + tile_pair_floats(size);
    if (!backward)
        return of_floats(0, always + 2 * block + tile);
    return of_floats(rows * attributes->heads * 2 * length * size, always + 5 * block + 3 * tile);
}

// A worker holds what it does for tiles, or the scores of the heads that share their keys.
static Workspace of_cached_attention(const OpAttributes *attributes) {
    int64_t rows = tile_key_rows(attributes->positions, true);
    int64_t sharers = attributes->heads / attributes->kv_heads;
    int64_t few = sharers * panel_stride(rows) + few_rows_floats(sharers, attributes->head_size);
    return of_floats(0, size_max(few, of_attention(attributes, 1, rows, false).scratch_bytes / 4));
}

static int64_t generation_floats(DataType type, int64_t rows, int64_t columns, int64_t depth) {
    return size_max(few_rows_floats(size_min(rows, FEW_ROWS), depth),
                    rows > FEW_ROWS ? panel_floats(type, rows, columns, depth) : 0);
}

// The team shares a piece of a weight in NF4.
static int64_t widened_floats(OpKind kind, const OpAttributes *attributes, DataType type,
                              int64_t tokens) {
    if (!op_is_quantized(attributes))
        return 0;
    int64_t columns = widened_columns(kind, attributes, tokens);
    return divide_up(quantized_piece_bytes(kind, attributes, type, columns), sizeof(float));
}

Workspace workspace_of(OpKind kind, const OpAttributes *attributes, DataType type, int64_t rows,
                       int64_t length) {
    int64_t tokens = rows * length;
    int64_t width = attributes->width, out_width = attributes->out_width;
    switch (kind) {
    case OP_LINEAR:
        return of_floats(widened_floats(kind, attributes, type, tokens),
                         attributes->sequences ? generation_floats(type, tokens, out_width, width)
                                               : panel_floats(type, tokens, out_width, width));
    case OP_LINEAR_BACKWARD:
        return of_floats(widened_floats(kind, attributes, type, tokens),
                         panel_floats(type, tokens, width, out_width));
    case OP_LINEAR_WEIGHT_BACKWARD:
        return of_floats(0, attributes->inputs_first
                                ? panel_floats(type, width, out_width, tokens)
                                : panel_floats(type, out_width, width, tokens));
    case OP_NORM: // the sum
        return of_floats(0, padded(width));
    case OP_NORM_BACKWARD: // dweight and dbias
        return of_floats(0, 2 * padded(width));
    case OP_QK_NORM_BACKWARD: // the gradients of both norm weights
        return of_floats(0, 2 * padded(attributes->head_size));
    case OP_ROPE:
    case OP_ROPE_BACKWARD: // cosines, sines, and frequencies of one kind or two
        return of_floats(0, (attributes->rope.kind == ROPE_LONG ? 4 : 3) *
                                padded(op_rope_pairs(attributes)));
    case OP_ATTENTION:
    case OP_ATTENTION_BACKWARD:
        return of_attention(attributes, rows, length, kind == OP_ATTENTION_BACKWARD);
    case OP_HEAD_LOSS:
    case OP_HEAD_VALUES:
    case OP_HEAD_VALUES_BACKWARD:
        return of_head(attributes, type, tokens);
    case OP_HEAD_LOGITS: // the team shares the x of the rows
        return of_floats(
            op_logit_rows(attributes) * width,
            generation_floats(type, op_logit_rows(attributes), attributes->vocabulary, width));
    case OP_CACHED_ATTENTION:
        return of_cached_attention(attributes);
    case OP_TALLY: // each token's odds
        return of_floats(2 * tokens, 0);
    case OP_DELTA_RULE:
    case OP_DELTA_RULE_BACKWARD:
        return of_floats(delta_shared_floats(kind, attributes, rows, length),
                         delta_scratch_floats(kind, attributes, length));
    default:
        return of_floats(0, 0);
    }
}

Workspace workspace_of_iteration(int64_t rows, int64_t columns, DataType type) {
    int64_t side = size_min(rows, columns);
    int64_t panels = size_max(panel_floats(type, side, side, size_max(rows, columns)),
                              panel_floats(type, rows, columns, side));
    return of_floats(iteration_bytes(rows, columns, type) / 4, panels);
}
