// The register-blocked kernel of the matmuls of attention's tiles.
#include "device/cpu/kernels/tile.h"

#include "base/pulse.h"

// A patch of c stays in registers, beside one row of b and one element of a.
enum {
    PATCH_ROWS = 6,
    PATCH_VECTORS = VECTOR_REGISTERS / 8,
    PATCH_COLUMNS = PATCH_VECTORS * LANES
};

// `rows` and `vectors` are constants wherever this is inlined.
INLINE void multiply_patch(const TileMatmul *matmul, int64_t top, int64_t left, int64_t rows,
                           int64_t vectors) {
    const float *a = matmul->a + top * matmul->a_row_step, *b = matmul->b + left;
    float *c = matmul->c + top * matmul->c_stride + left;
    int64_t row_step = matmul->a_row_step, c_stride = matmul->c_stride;
    for (int i = 0; i < vectors && matmul->wanted->count > 0; i++)
        row_prefetch(matmul->wanted->rows[--matmul->wanted->count]);
    Vector sums[PATCH_ROWS][PATCH_VECTORS];
#pragma GCC unroll 6
    for (int64_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++)
            sums[i][j] = splat(0);
    for (int64_t k = 0; k < matmul->depth; k++) {
#pragma GCC unroll 6
        for (int64_t i = 0; i < rows; i++) {
            Vector factor = splat(a[k * matmul->a_depth_step + i * row_step]);
#pragma GCC unroll 4
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = add_product(sums[i][j], factor,
                                         vector_at(b + k * matmul->b_stride + j * LANES));
        }
    }
    bool accumulate = matmul->accumulate;
#pragma GCC unroll 6
    for (int64_t i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++) {
            float *place = c + i * c_stride + j * LANES;
            vector_put(place, accumulate ? vector_at(place) + sums[i][j] : sums[i][j]);
        }
    }
}

INLINE void multiply_strip(const TileMatmul *matmul, int64_t left, int64_t vectors) {
    int64_t top = 0;
    for (; top + PATCH_ROWS <= matmul->rows; top += PATCH_ROWS)
        multiply_patch(matmul, top, left, PATCH_ROWS, vectors);
    for (; top + 4 <= matmul->rows; top += 4)
        multiply_patch(matmul, top, left, 4, vectors);
    for (; top < matmul->rows; top++)
        multiply_patch(matmul, top, left, 1, vectors);
}

void ISA(multiply_tile)(const TileMatmul *matmul) {
    int64_t left = 0;
    for (; left + PATCH_COLUMNS <= matmul->columns; left += PATCH_COLUMNS)
        multiply_strip(matmul, left, PATCH_VECTORS);
    for (; PATCH_VECTORS > 2 && left + 2 * LANES <= matmul->columns; left += 2 * LANES)
        multiply_strip(matmul, left, 2);
    for (; left < matmul->columns; left += LANES)
        multiply_strip(matmul, left, 1);
    pulse_beat();
}
