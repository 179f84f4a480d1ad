// Matmuls of few rows, as generation has. Their time goes into reading b, so they read it once,
// where it lies and in the order in which it is stored, and fetch it ahead of the arithmetic.
#include "base/pulse.h"
#include "device/cpu/kernels/pack.h"

// A patch of sums stays in registers: some rows, by four columns or four vectors of columns.
enum { PATCH_ROWS = VECTOR_REGISTERS == 32 ? 4 : 3, PATCH_WIDTH = 4 };
enum { LINE_BYTES = 64, AHEAD_BYTES = 2048, DEPTH_BLOCK = 16 };

// sums [rows, columns] = a [rows, depth] · b, for at most FEW_COLUMNS columns.
typedef struct {
    int64_t rows, columns, depth;
    Matrix a; // fp32 with zeros up to a whole vector, or bf16 if pairs are multiplied
    Matrix b;
    float *sums; // rows lie FEW_STRIDE apart
} Panel;

// The part of b that is fetched next, and how far that moves with each step along the depth.
typedef struct {
    const char *next;
    int64_t step;
} Fetch;

// In all that follows, `rows`, `vectors`, `type` and `in_pairs` are constants once inlined.
INLINE Vector vector_of(const char *data, DataType type, bool in_pairs) {
    return load(row_of(data, in_pairs ? TYPE_FP32 : type, LANES, 0), 0);
}

INLINE Vector add_terms(Vector sum, Vector a, Vector b, bool in_pairs) {
    return in_pairs ? add_pair_products(sum, (Words)a, (Words)b) : add_product(sum, a, b);
}

// The end of one of b's stored rows. It reads on into the next if there is one, which is quicker.
static Vector last_terms(const Panel *panel, int64_t column, int64_t done) {
    int64_t left = panel->depth - done, later = panel->columns - 1 - column;
    Row rest = stored_row(matrix_from(panel->b, done, column), 0, later * panel->b.stride + left);
    return first_lanes(load(rest, 0), left, 0);
}

// For a b that is stored [columns, depth]. Past the last column, the patch repeats that one.
INLINE void dot_patch(const Panel *panel, int64_t top, int64_t left, Fetch *fetch, int64_t rows,
                      DataType type, bool in_pairs) {
    int64_t terms = in_pairs ? 2 * LANES : LANES, step = terms * type_size(type);
    int64_t a_stride = panel->a.stride * type_size(panel->a.type), steps = panel->depth / terms;
    const char *a = (const char *)panel->a.data + top * a_stride, *b[PATCH_WIDTH];
    const char *ahead = fetch->next;
    Vector sums[PATCH_ROWS][PATCH_WIDTH];
#pragma GCC unroll 4
    for (int64_t j = 0; j < PATCH_WIDTH; j++) {
        b[j] = (const char *)panel->b.data +
               size_min(left + j, panel->columns - 1) * panel->b.stride * type_size(type);
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; i++)
            sums[i][j] = splat(0);
    }
    for (int64_t k = 0; k < steps; k++, ahead += fetch->step) {
        for (int64_t byte = 0; byte < fetch->step; byte += LINE_BYTES)
            __builtin_prefetch(ahead + byte);
        Vector x[PATCH_ROWS];
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; i++)
            x[i] = vector_at((const float *)(a + i * a_stride) + k * LANES);
#pragma GCC unroll 4
        for (int64_t j = 0; j < PATCH_WIDTH; j++) {
            Vector weights = vector_of(b[j] + k * step, type, in_pairs);
#pragma GCC unroll 4
            for (int64_t i = 0; i < rows; i++)
                sums[i][j] = add_terms(sums[i][j], x[i], weights, in_pairs);
        }
    }
    fetch->next = ahead;
    if (!in_pairs && steps * LANES < panel->depth) {
        Vector ends[PATCH_WIDTH];
        for (int64_t j = 0; j < PATCH_WIDTH; j++)
            ends[j] = last_terms(panel, size_min(left + j, panel->columns - 1), steps * LANES);
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; i++) {
            Vector x = vector_at((const float *)(a + i * a_stride) + steps * LANES);
#pragma GCC unroll 4
            for (int64_t j = 0; j < PATCH_WIDTH; j++)
                sums[i][j] = add_product(sums[i][j], x, ends[j]);
        }
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < rows; i++)
        put_lane_sums(panel->sums + (top + i) * FEW_STRIDE + left, sums[i][0], sums[i][1],
                      sums[i][2], sums[i][3]);
}

// While the patches of four columns are computed, later columns are fetched at an even pace.
INLINE void dot_panel(const Panel *panel, DataType type, bool in_pairs) {
    int64_t patches = divide_up(panel->rows, PATCH_ROWS);
    int64_t step = PATCH_WIDTH * (in_pairs ? 2 * LANES : LANES) * type_size(type);
    int64_t bytes = PATCH_WIDTH * panel->b.stride * type_size(type);
    const char *ahead = (const char *)panel->b.data + bytes + AHEAD_BYTES;
    for (int64_t left = 0; left < panel->columns; left += PATCH_WIDTH, ahead += bytes) {
        Fetch fetch = {ahead, divide_up(step, patches)};
        int64_t top = 0;
        for (; top + PATCH_ROWS <= panel->rows; top += PATCH_ROWS)
            dot_patch(panel, top, left, &fetch, PATCH_ROWS, type, in_pairs);
        if (PATCH_ROWS > 3 && panel->rows - top == 3)
            dot_patch(panel, top, left, &fetch, 3, type, in_pairs);
        else if (panel->rows - top == 2)
            dot_patch(panel, top, left, &fetch, 2, type, in_pairs);
        else if (panel->rows - top == 1)
            dot_patch(panel, top, left, &fetch, 1, type, in_pairs);
    }
}

// For a b that is stored [depth, columns]: adds some of its rows to a patch. One vector may be cut
// short by the panel's end. The first patch fetches the same columns of the next rows.
INLINE void mix_patch(const Panel *panel, Range depth, int64_t top, int64_t left, int64_t rows,
                      int64_t vectors, DataType type) {
    int64_t stride = panel->b.stride * type_size(type), step = LANES * type_size(type);
    const float *a = (const float *)panel->a.data + top * panel->a.stride;
    const char *b = (const char *)panel->b.data + left * type_size(type) + depth.begin * stride;
    float *place = panel->sums + top * FEW_STRIDE + left;
    Vector sums[PATCH_ROWS][PATCH_WIDTH];
#pragma GCC unroll 4
    for (int64_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++)
            sums[i][j] = depth.begin ? vector_at(place + i * FEW_STRIDE + j * LANES) : splat(0);
    for (int64_t k = depth.begin; k < depth.end; k++, b += stride) {
        for (int64_t byte = 0; top == 0 && byte < vectors * step; byte += LINE_BYTES)
            __builtin_prefetch(b + DEPTH_BLOCK * stride + byte, 0, 2);
        Vector x[PATCH_ROWS];
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; i++)
            x[i] = splat(a[i * panel->a.stride + k]);
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++) {
            Vector weights = vectors == 1 ? load(row_of(b, type, panel->columns - left, 0), 0)
                                          : vector_of(b + j * step, type, false);
#pragma GCC unroll 4
            for (int64_t i = 0; i < rows; i++)
                sums[i][j] = add_product(sums[i][j], x[i], weights);
        }
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++)
            vector_put(place + i * FEW_STRIDE + j * LANES, sums[i][j]);
}

INLINE void mix_strip(const Panel *panel, Range depth, int64_t left, int64_t vectors,
                      DataType type) {
    int64_t top = 0;
    for (; top + PATCH_ROWS <= panel->rows; top += PATCH_ROWS)
        mix_patch(panel, depth, top, left, PATCH_ROWS, vectors, type);
    if (PATCH_ROWS > 3 && panel->rows - top == 3)
        mix_patch(panel, depth, top, left, 3, vectors, type);
    else if (panel->rows - top == 2)
        mix_patch(panel, depth, top, left, 2, vectors, type);
    else if (panel->rows - top == 1)
        mix_patch(panel, depth, top, left, 1, vectors, type);
}

INLINE void mix_panel(const Panel *panel, DataType type) {
    int64_t wide = (int64_t)PATCH_WIDTH * LANES;
    for (int64_t done = 0; done < panel->depth; done += DEPTH_BLOCK) {
        Range depth = {done, size_min(done + DEPTH_BLOCK, panel->depth)};
        int64_t left = 0;
        for (; left + wide <= panel->columns; left += wide)
            mix_strip(panel, depth, left, PATCH_WIDTH, type);
        for (; left < panel->columns; left += LANES)
            mix_strip(panel, depth, left, 1, type);
    }
}

INLINE void sum_type(const Panel *panel, DataType type) {
    if (panel->b.transposed)
        dot_panel(panel, type, false);
    else
        mix_panel(panel, type);
}

static void sum_panel(const Panel *panel) {
    if (panel->a.type == TYPE_BF16)
        dot_panel(panel, TYPE_BF16, true);
    else if (panel->b.type == TYPE_FP32)
        sum_type(panel, TYPE_FP32);
    else if (panel->b.type == TYPE_BF16)
        sum_type(panel, TYPE_BF16);
    else
        sum_type(panel, TYPE_FP16);
}

static void finish_panel(const Matmul *matmul, const Panel *panel, int64_t left) {
    Row bias = row_part(bias_row(matmul), left, panel->columns);
    Vector scale = splat(matmul->scale);
    for (int64_t i = 0; i < panel->rows; i++) {
        Row c = stored_row(matrix_from(matmul->c, i, left), 0, panel->columns);
        Row addend = matmul->accumulate ? c : bias;
        const float *sums = panel->sums + i * FEW_STRIDE;
        for (int64_t j = 0; j < c.width; j += LANES)
            store(c, j, multiply_add(vector_at(sums + j), scale, load(addend, j)));
    }
}

static Matrix widened(const Matmul *matmul, float *room) {
    Matrix wide = matrix_of(room, TYPE_FP32, panel_stride(matmul->depth));
    for (int64_t i = 0; i < matmul->rows; i++)
        row_copy(stored_row(wide, i, padded(matmul->depth)),
                 stored_row(matmul->a, i, matmul->depth));
    return wide;
}

void ISA(multiply_few)(const Matmul *matmul, Range columns, float *scratch, bool pairs_bf16) {
    if (range_size(columns) == 0)
        return;
    Panel panel = {.rows = matmul->rows, .depth = matmul->depth, .a = matmul->a};
    panel.sums = carve(&scratch, matmul->rows * FEW_STRIDE);
    bool in_pairs = pairs_bf16 && matmul->a.type == TYPE_BF16 && matmul->b.transposed &&
                    matmul->depth % (2 * (int64_t)LANES) == 0;
    if (!in_pairs && (matmul->a.type != TYPE_FP32 || matmul->b.transposed))
        panel.a = widened(matmul, scratch);
    for (int64_t left = columns.begin; left < columns.end; left += FEW_COLUMNS) {
        panel.columns = size_min(FEW_COLUMNS, columns.end - left);
        panel.b = matrix_from(matmul->b, 0, left);
        sum_panel(&panel);
        finish_panel(matmul, &panel, left);
        pulse_beat();
    }
}

void ISA(multiply_for_generation)(Matmul matmul, Worker *worker) {
    Range own = own_part(worker, matmul.columns, MOST_LANES);
    if (matmul.rows > FEW_ROWS)
        ISA(multiply)(matmul, worker);
    else
        ISA(multiply_few)(&matmul, own, worker->scratch, worker->pairs_bf16);
}
