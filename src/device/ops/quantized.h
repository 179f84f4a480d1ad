// A linear op whose weight is NF4 works in pieces, each of which makes some of the output's
// columns. A device widens a piece's part of the weight into its workspace, and multiplies by that.
#pragma once

#include "device/ops/matmul.h"

// A rectangle of one parameter's elements, and the matrix that gets their values.
typedef struct {
    const Nf4Block *blocks;
    int64_t first, stride; // element `first` is its top left corner, and rows are `stride` apart
    int64_t rows, columns;
    Matrix to;
} Widening;

typedef struct {
    Range columns;
    int32_t part_count;
    Widening parts[NF4_MOST_PARTS];
    Matmul matmul;
} QuantizedPiece;

// A frozen layer's OP_LINEAR_WEIGHT_BACKWARD, which a trained bias needs, does not read the weight.
static inline bool linear_widens(OpKind kind, const OpAttributes *attributes) {
    return op_is_quantized(attributes) && kind != OP_LINEAR_WEIGHT_BACKWARD;
}

// Gives the output columns in a piece, so that the pieces are even, begin at whole blocks, and have
// about `elements` of the weight, or `least` columns if that is more.
static inline int64_t quantized_piece_columns(OpKind kind, const OpAttributes *attributes,
                                              int64_t elements, int64_t least) {
    int64_t columns = kind == OP_LINEAR ? attributes->out_width : attributes->width;
    int64_t depth = attributes->width * attributes->out_width / columns;
    int64_t pieces = divide_up(columns, size_max(least, elements / depth));
    return size_min(columns, round_up(divide_up(columns, pieces), NF4_BLOCK));
}

// The workspace that pieces of so many columns take.
static inline int64_t quantized_piece_bytes(OpKind kind, const OpAttributes *attributes,
                                            DataType type, int64_t columns) {
    return columns * (kind == OP_LINEAR ? attributes->width : attributes->out_width) *
           type_size(type);
}

// Moves on from a zeroed piece to each in turn, and returns false after the last.
bool quantized_next_piece(const OpLaunch *launch, int64_t columns, void *workspace,
                          QuantizedPiece *piece);
