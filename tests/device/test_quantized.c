// The pieces of a weight in NF4, at sizes where a device would take only one.
#include "device/ops/quantized.h"
#include "support/check.h"

#include <stdlib.h>

enum { TOKENS = 3, WIDTH = 200, OUT_WIDTH = 150, PIECE = 64 };

static float *element(Matrix matrix, int64_t row, int64_t column) {
    if (!matrix.data)
        abort();
    return matrix_from(matrix, row, column).data;
}

// Marks each element of the weight by its parameter's first block and its own place there.
static void fill(const Widening *part, const Nf4Block *blocks) {
    for (int64_t row = 0; row < part->rows; row++)
        for (int64_t column = 0; column < part->columns; column++)
            *element(part->to, row, column) = (float)((part->blocks - blocks) * NF4_BLOCK +
                                                      part->first + row * part->stride + column);
}

static void pieces_make_every_column_once_from_its_own_weights(void **state) {
    (void)state;
    static Nf4Block blocks[OUT_WIDTH * WIDTH / NF4_BLOCK + NF4_MOST_PARTS];
    static float workspace[PIECE * WIDTH], output[TOKENS * WIDTH], bias[OUT_WIDTH];
    // The parameters have 101, 24 and 25 rows, and so begin at blocks 0, 316 and 391.
    const int64_t first_rows[] = {0, 101, 125}, first_blocks[] = {0, 316, 391};
    for (int forward = 0; forward < 2; forward++) {
        OpLaunch launch = {.kind = forward ? OP_LINEAR : OP_LINEAR_BACKWARD,
                           .attributes = {WIDTH, OUT_WIDTH, .nf4_rows = {101, 24, 25}},
                           .rows = 1,
                           .length = TOKENS,
                           .inputs = {NULL, blocks, forward ? bias : NULL},
                           .outputs = {output}};
        int64_t made = 0;
        for (QuantizedPiece piece = {0}; quantized_next_piece(&launch, PIECE, workspace, &piece);) {
            const Matmul *matmul = &piece.matmul;
            assert_ptr_equal(matmul->c.data, output + made);
            assert_ptr_equal(matmul->bias, forward ? bias + made : NULL);
            for (int32_t i = 0; i < piece.part_count; i++)
                fill(&piece.parts[i], blocks);
            for (int64_t at = 0; at < matmul->depth * matmul->columns; at++) {
                int64_t term = at / matmul->columns, column = at % matmul->columns;
                int64_t out = forward ? made + column : term, in = forward ? term : made + column;
                int part = (out >= first_rows[1]) + (out >= first_rows[2]);
                assert_int_equal(*element(matmul->b, term, column),
                                 first_blocks[part] * NF4_BLOCK + (out - first_rows[part]) * WIDTH +
                                     in);
            }
            made += matmul->columns;
        }
        assert_int_equal(made, forward ? OUT_WIDTH : WIDTH);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pieces_make_every_column_once_from_its_own_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
