// The register-blocked kernel of the matmuls of attention's tiles.
#include "device/cpu/kernels/tile.h"

#include "base/pulse.h"

// A patch of c stays in registers, beside one row of b and one element of a.
enum {
    PATCH_ROWS = 6,
    PATCH_VECTORS = VECTOR_REGISTERS / 8,
    PATCH_COLUMNS = PATCH_VECTORS * LANES,
    TWO_VECTORS = 2 * LANES
};

INLINE Vector add_term(Vector sum, const float *a, Vector b, bool in_pairs) {
    if (!in_pairs)
        return add_product(sum, splat(*a), b);
    uint32_t pair;
    memcpy(&pair, a, sizeof pair);
    return add_pair_products(sum, (Words){0} + pair, (Words)b);
}

// `rows`, `vectors` and `in_pairs` are constants wherever this is inlined.
INLINE void multiply_patch(const TileMatmul *matmul, int64_t top, int64_t left, int64_t rows,
                           int64_t vectors, bool in_pairs) {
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
            const float *factor = a + k * matmul->a_depth_step + i * row_step;
#pragma GCC unroll 4
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = add_term(sums[i][j], factor,
                                      vector_at(b + k * matmul->b_stride + j * LANES), in_pairs);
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

INLINE void multiply_strip(const TileMatmul *matmul, int64_t left, int64_t vectors, bool in_pairs) {
    int64_t top = 0;
    for (; top + PATCH_ROWS <= matmul->rows; top += PATCH_ROWS)
        multiply_patch(matmul, top, left, PATCH_ROWS, vectors, in_pairs);
    for (; top + 4 <= matmul->rows; top += 4)
        multiply_patch(matmul, top, left, 4, vectors, in_pairs);
    for (; top < matmul->rows; top++)
        multiply_patch(matmul, top, left, 1, vectors, in_pairs);
}

INLINE void multiply_strips(const TileMatmul *matmul, bool in_pairs) {
    int64_t left = 0;
    for (; left + PATCH_COLUMNS <= matmul->columns; left += PATCH_COLUMNS)
        multiply_strip(matmul, left, PATCH_VECTORS, in_pairs);
    for (; PATCH_VECTORS > 2 && left + TWO_VECTORS <= matmul->columns; left += TWO_VECTORS)
        multiply_strip(matmul, left, 2, in_pairs);
    for (; left < matmul->columns; left += LANES)
        multiply_strip(matmul, left, 1, in_pairs);
}

// Leaves the nearest bf16 in each word's high half. A NaN stays one, since all here began as bf16
// or as the processor's own, and so have no low half.
INLINE Words rounded(Vector vector) {
    return (Words)vector + 0x8000;
}

// Makes each two rows one of pairs, and returns the stride of those.
static int64_t pair_rows(float *to, const float *from, int64_t stride, int64_t rows,
                         int64_t width) {
    int64_t to_stride = panel_stride(width);
    for (int64_t i = 0; i < rows; i += 2, from += 2 * stride, to += to_stride) {
        for (int64_t j = 0; j < width; j += LANES) {
            Vector second = i + 1 < rows ? vector_at(from + stride + j) : splat(0);
            Words pairs = rounded(vector_at(from + j)) >> 16 | (rounded(second) & 0xffff0000);
            vector_put(to + j, (Vector)pairs);
        }
    }
    return to_stride;
}

// Makes each two columns one of pairs, and returns the stride of the rows.
static int64_t pair_columns(float *to, const float *from, int64_t stride, int64_t rows,
                            int64_t width) {
    int64_t to_stride = padded(width) / 2;
    for (int64_t i = 0; i < rows; i++, from += stride, to += to_stride) {
        for (int64_t j = 0; j < width; j += LANES) {
            Halves halves = high_halves(rounded(first_lanes(vector_at(from + j), width - j, 0)));
            memcpy(to + j / 2, &halves, sizeof halves);
        }
    }
    return to_stride;
}

// An instruction on pairs does twice the work, and making them takes few.
static void multiply_in_pairs(TileMatmul matmul) {
    int64_t pairs = divide_up(matmul.depth, 2);
    float *b = matmul.pairs;
    matmul.b_stride = pair_rows(b, matmul.b, matmul.b_stride, matmul.depth, matmul.columns);
    float *a = b + pairs * matmul.b_stride;
    matmul.a_row_step = pair_columns(a, matmul.a, matmul.a_row_step, matmul.rows, matmul.depth);
    matmul.a = a;
    matmul.b = b;
    matmul.depth = pairs;
    multiply_strips(&matmul, true);
}

void ISA(multiply_tile)(const TileMatmul *matmul) {
    if (matmul->pairs)
        multiply_in_pairs(*matmul);
    else
        multiply_strips(matmul, false);
    pulse_beat();
}
