// Cuts an NF4 weight into pieces: by its outputs for the forward op, and by its inputs for dx.
// Either way a sum is never split, so it is rounded once.
#include "device/ops/quantized.h"

static void list_parts(const OpLaunch *launch, Range rows, Range columns, Matrix widened,
                       QuantizedPiece *piece) {
    const OpAttributes *attributes = &launch->attributes;
    const Nf4Block *blocks = launch->inputs[1];
    int64_t stride = attributes->inputs_first ? attributes->out_width : attributes->width;
    int64_t skipped = attributes->expert * attributes->width * attributes->out_width;
    Range own = {0, 0};
    piece->part_count = 0;
    for (int32_t i = 0; i < NF4_MOST_PARTS; i++) {
        own = (Range){own.end, own.end + attributes->nf4_rows[i] * attributes->width / stride};
        Range part = range_intersect(own, rows);
        if (range_size(part) > 0)
            piece->parts[piece->part_count++] =
                (Widening){.blocks = blocks,
                           .first = skipped + (part.begin - own.begin) * stride + columns.begin,
                           .stride = stride,
                           .rows = range_size(part),
                           .columns = range_size(columns),
                           .to = matrix_from(widened, part.begin - rows.begin, 0)};
        blocks += nf4_block_count(range_size(own) * stride);
    }
}

bool quantized_next_piece(const OpLaunch *launch, int64_t columns, void *workspace,
                          QuantizedPiece *piece) {
    Matmul matmul = linear_matmul(launch);
    Range made = {piece->columns.end, size_min(piece->columns.end + columns, matmul.columns)};
    if (range_size(made) == 0)
        return false;
    bool by_rows = matmul.b.transposed;
    Range all = {0, matmul.depth};
    Matrix widened = matrix_of(workspace, launch->type, range_size(by_rows ? all : made));
    list_parts(launch, by_rows ? made : all, by_rows ? all : made, widened, piece);
    matmul.columns = range_size(made);
    matmul.b = by_rows ? transpose_of(widened) : widened;
    matmul.c = matrix_from(matmul.c, 0, made.begin);
    matmul.bias = matrix_from(matrix_of(matmul.bias, launch->type, 0), 0, made.begin).data;
    piece->columns = made;
    piece->matmul = matmul;
    return true;
}
