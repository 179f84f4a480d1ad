// The register-blocked kernel of tile products.
#include "device/cpu/kernels/tile.h"

#include "base/pulse.h"

// A block of c stays in registers, beside one row of b and one element of a.
enum {
    BLOCK_ROWS = 6,
    BLOCK_VECTORS = VECTOR_REGISTERS / 8,
    BLOCK_COLUMNS = BLOCK_VECTORS * LANES
};

// `rows` and `vectors` are constants wherever this is inlined.
INLINE void multiply_block(const TileProduct *product, int64_t top, int64_t left, int64_t rows,
                           int64_t vectors) {
    const float *a = product->a + top * product->a_row_step, *b = product->b + left;
    float *c = product->c + top * product->c_stride + left;
    int64_t row_step = product->a_row_step, c_stride = product->c_stride;
    Vector sums[BLOCK_ROWS][BLOCK_VECTORS];
#pragma GCC unroll 6
    for (int64_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++)
            sums[i][j] = splat(0);
    for (int64_t k = 0; k < product->depth; k++) {
#pragma GCC unroll 6
        for (int64_t i = 0; i < rows; i++) {
            Vector factor = splat(a[k * product->a_depth_step + i * row_step]);
#pragma GCC unroll 4
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = add_product(sums[i][j], factor,
                                         vector_at(b + k * product->b_stride + j * LANES));
        }
    }
    bool accumulate = product->accumulate;
#pragma GCC unroll 6
    for (int64_t i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++) {
            float *place = c + i * c_stride + j * LANES;
            vector_put(place, accumulate ? vector_at(place) + sums[i][j] : sums[i][j]);
        }
    }
}

INLINE void multiply_strip(const TileProduct *product, int64_t left, int64_t vectors) {
    int64_t top = 0;
    for (; top + BLOCK_ROWS <= product->rows; top += BLOCK_ROWS)
        multiply_block(product, top, left, BLOCK_ROWS, vectors);
    for (; top + 4 <= product->rows; top += 4)
        multiply_block(product, top, left, 4, vectors);
    for (; top < product->rows; top++)
        multiply_block(product, top, left, 1, vectors);
}

void ISA(multiply_tile)(const TileProduct *product) {
    int64_t left = 0;
    for (; left + BLOCK_COLUMNS <= product->columns; left += BLOCK_COLUMNS)
        multiply_strip(product, left, BLOCK_VECTORS);
    for (; left < product->columns; left += LANES)
        multiply_strip(product, left, 1);
    pulse_beat();
}
