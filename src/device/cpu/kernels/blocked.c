// A matmul that keeps the multipliers busy. A block of b is packed, and then slabs of a, which stay
// in L2. A slab is run past each strip of the block, and a patch of c is summed in registers.
// Packing widens 16-bit types, and what will be packed next is fetched during the arithmetic, so
// that few rows cost no more than many.
#include "device/cpu/kernels/pack.h"

#include "base/pulse.h"

enum {
    PATCH_ROWS = 6,
    PATCH_VECTORS = VECTOR_REGISTERS / 8,
    PATCH_COLUMNS = PATCH_VECTORS * LANES,
    UNROLLED = LANES < 8 ? LANES : 8,
    LINE_BYTES = 64,
    FETCH_ROWS = 16,            // a patch fetches one line from each of this many stored rows
    FETCH_LEAD = 3 * SLAB_ROWS, // the next block is fetched during this many of the last rows
};

// The part of a matrix that is still to be fetched.
typedef struct {
    const char *rows;
    int64_t stride, width, column; // in bytes
    int64_t count;
} Fetch;

static Fetch fetch_of(Matrix matrix, int64_t rows, int64_t columns) {
    int64_t size = type_size(matrix.type), skew = (int64_t)((uintptr_t)matrix.data % LINE_BYTES);
    return (Fetch){matrix.data, matrix.stride * size,
                   (matrix.transposed ? rows : columns) * size + skew, 0,
                   matrix.transposed ? columns : rows};
}

INLINE const char *fetch_next(Fetch *fetch) {
    const char *line = fetch->rows + fetch->column;
    fetch->column += LINE_BYTES;
    if (fetch->column >= fetch->width) {
        fetch->column = 0;
        fetch->rows += FETCH_ROWS * fetch->stride;
        fetch->count -= FETCH_ROWS;
    }
    return line;
}

// c = scale·a·b + addend, for packed a and b.
typedef struct {
    int64_t depth; // a multiple of LANES
    const float *a, *b, *addend;
    float *c, scale;
    int64_t addend_stride, c_stride;
    const char *fetch;
    int64_t fetch_stride;
} Patch;

// `rows` is a constant wherever this is inlined.
INLINE void multiply_patch(Patch patch, int rows) {
    Vector sums[PATCH_ROWS][PATCH_VECTORS];
#pragma GCC unroll 6
    for (int64_t i = 0; i < rows; i++) {
        __builtin_prefetch(patch.c + i * patch.c_stride + PATCH_COLUMNS - 1);
#pragma GCC unroll 4
        for (int64_t j = 0; j < PATCH_VECTORS; j++)
            sums[i][j] = splat(0);
    }
    const float *a = patch.a, *b = patch.b, *end = a + patch.depth;
    const char *fetch = patch.fetch;
    int64_t fetches = FETCH_ROWS;
    do {
        __builtin_prefetch(fetch, 0, 2);
        fetch += --fetches > 0 ? patch.fetch_stride : 0;
#pragma GCC unroll 8
        for (int k = 0; k < UNROLLED; k++, a++, b += PATCH_COLUMNS) {
#pragma GCC unroll 6
            for (int64_t i = 0; i < rows; i++) {
                Vector factor = splat(a[i * SLAB_STRIDE]);
#pragma GCC unroll 4
                for (int64_t j = 0; j < PATCH_VECTORS; j++)
                    sums[i][j] = add_product(sums[i][j], factor, vector_at(b + j * LANES));
            }
        }
    } while (a < end);
#pragma GCC unroll 6
    for (int64_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int64_t j = 0; j < PATCH_VECTORS; j++)
            vector_put(patch.c + i * patch.c_stride + j * LANES,
                       multiply_add(sums[i][j], splat(patch.scale),
                                    vector_at(patch.addend + i * patch.addend_stride + j * LANES)));
}

// Multiplies a patch that c's edges cut short.
static __attribute__((noinline)) void multiply_part(Patch patch, int64_t rows, int64_t columns) {
    float whole[PATCH_ROWS][PATCH_COLUMNS] = {{0}};
    Patch inside = patch;
    inside.scale = 1;
    inside.addend = inside.c = whole[0];
    inside.addend_stride = inside.c_stride = PATCH_COLUMNS;
    if (rows <= 4)
        multiply_patch(inside, 4);
    else
        multiply_patch(inside, PATCH_ROWS);
    for (int64_t i = 0; i < rows; i++) {
        Row addend = float_row(patch.addend + i * patch.addend_stride, columns);
        Row c = float_row(patch.c + i * patch.c_stride, columns);
        for (int64_t j = 0; j < columns; j += LANES)
            store(c, j, multiply_add(vector_at(whole[i] + j), splat(patch.scale), load(addend, j)));
    }
}

// If GCC inlines this, it shuffles the sums between registers in the innermost loop.
static __attribute__((noinline)) void multiply_slab(Patch corner, int64_t rows, int64_t columns,
                                                    Fetch *next_a, Fetch *next_b) {
    for (int64_t left = 0; left < columns; left += PATCH_COLUMNS) {
        Patch patch = corner;
        patch.b += left * patch.depth;
        patch.addend += left;
        patch.c += left;
        for (int64_t top = 0; top < rows; top += PATCH_ROWS) {
            Fetch *fetch = next_a->count > 0 ? next_a : next_b;
            patch.fetch_stride = fetch->count > 0 ? fetch->stride : 0;
            patch.fetch = fetch->count > 0 ? fetch_next(fetch) : (const char *)patch.a;
            if (top + PATCH_ROWS <= rows && left + PATCH_COLUMNS <= columns)
                multiply_patch(patch, PATCH_ROWS);
            else
                multiply_part(patch, size_min(PATCH_ROWS, rows - top),
                              size_min(PATCH_COLUMNS, columns - left));
            patch.a += (int64_t)PATCH_ROWS * SLAB_STRIDE;
            patch.addend += PATCH_ROWS * patch.addend_stride;
            patch.c += PATCH_ROWS * patch.c_stride;
        }
    }
}

// `next` has no columns after the last block. `addend` is one row for all of c's, or NULL for c.
static void multiply_block(Matmul block, Matmul next, const float *addend, float *scratch) {
    int64_t depth = round_up(block.depth, LANES);
    Strips slab = {carve(&scratch, SLAB_FLOATS), SLAB_STRIDE, SLAB_STRIDE, 0};
    Strips strips = {scratch, PATCH_COLUMNS, PATCH_COLUMNS, depth * PATCH_COLUMNS};
    ISA(pack)(strips, block.b, block.depth, block.columns);
    Fetch next_b = {0};
    for (int64_t top = 0; top < block.rows; top += SLAB_ROWS) {
        int64_t rows = size_min(SLAB_ROWS, block.rows - top), rest = block.rows - top - rows;
        ISA(pack)(slab, matrix_from(block.a, top, 0), rows, block.depth);
        Fetch next_a = rest > 0 ? fetch_of(matrix_from(block.a, top + rows, 0),
                                           size_min(SLAB_ROWS, rest), block.depth)
                                : fetch_of(next.a, size_min(SLAB_ROWS, next.rows), next.depth);
        if (!next_b.rows && rest <= FETCH_LEAD)
            next_b = fetch_of(next.b, next.depth, next.columns);
        float *c = matrix_from(block.c, top, 0).data;
        Patch corner = {.depth = depth,
                        .a = slab.data,
                        .b = strips.data,
                        .addend = addend ? addend : c,
                        .c = c,
                        .scale = block.scale,
                        .addend_stride = addend ? 0 : block.c.stride,
                        .c_stride = block.c.stride};
        multiply_slab(corner, rows, block.columns, &next_a, &next_b);
        pulse_beat();
    }
}

// Cuts `whole` into the fewest even parts of at most `most`, and returns their size.
static int64_t even_part(int64_t whole, int64_t most, int64_t grain) {
    return round_up(divide_up(whole, divide_up(whole, most)), grain);
}

static Matmul block_at(Matmul matmul, int64_t left, int64_t done, int64_t width, int64_t depth) {
    if (left >= matmul.columns)
        return (Matmul){.a = matmul.a, .b = matmul.b};
    matmul.columns = size_min(width, matmul.columns - left);
    matmul.depth = size_min(depth, matmul.depth - done);
    matmul.a = matrix_from(matmul.a, 0, done);
    matmul.b = matrix_from(matmul.b, done, left);
    matmul.c = matrix_from(matmul.c, 0, left);
    return matmul;
}

void ISA(multiply_blocked)(Matmul matmul, float *scratch) {
    Row bias = bias_row(&matmul);
    int64_t width = even_part(matmul.columns, BLOCK_COLUMNS, PATCH_COLUMNS);
    int64_t depth = even_part(matmul.depth, BLOCK_DEPTH, MOST_LANES);
    float start[BLOCK_COLUMNS];
    for (int64_t left = 0; left < matmul.columns; left += width) {
        row_copy(float_row(start, width),
                 row_part(bias, left, size_min(width, matmul.columns - left)));
        for (int64_t done = 0; done < matmul.depth; done += depth) {
            bool last = done + depth >= matmul.depth;
            multiply_block(
                block_at(matmul, left, done, width, depth),
                block_at(matmul, last ? left + width : left, last ? 0 : done + depth, width, depth),
                done == 0 && !matmul.accumulate ? start : NULL, scratch);
        }
    }
}
