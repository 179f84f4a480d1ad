// Matmuls of few rows, as generation has. Their time goes into reading b, so they read it once,
// where it lies and in the order in which it is stored, and fetch it ahead of the arithmetic.
#include "base/pulse.h"
#include "device/cpu/kernels/pack.h"

// A patch of sums stays in registers: some rows, by four columns or four vectors of columns.
enum { PATCH_ROWS = VECTOR_REGISTERS == 32 ? 4 : 3, PATCH_WIDTH = 4 };
enum { LINE_BYTES = 64, AHEAD_BYTES = 12 << 10, DEPTH_BLOCK = 16 };

// sums [rows, columns] = a [rows, depth] · b, for some of a matmul's columns.
typedef struct {
    int64_t rows, columns, depth;
    Matrix a; // fp32 with zeros up to a whole vector, or bf16 if pairs are multiplied
    Matrix b;
    float *sums;
    int64_t stride; // of the sums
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

// For a b that is stored [columns, depth]. The patch's columns lie `apart`, and past the last one
// it repeats that. `fetch` may be NULL.
INLINE void dot_patch(const Panel *panel, int64_t top, int64_t left, int64_t apart, Fetch *fetch,
                      int64_t rows, DataType type, bool in_pairs) {
    int64_t terms = in_pairs ? 2 * LANES : LANES, step = terms * type_size(type);
    int64_t a_stride = panel->a.stride * type_size(panel->a.type), steps = panel->depth / terms;
    const char *a = (const char *)panel->a.data + top * a_stride, *b[PATCH_WIDTH];
    const char *ahead = fetch ? fetch->next : NULL;
    int64_t pace = fetch ? fetch->step : 0;
    Vector sums[PATCH_ROWS][PATCH_WIDTH];
#pragma GCC unroll 4
    for (int64_t j = 0; j < PATCH_WIDTH; j++) {
        b[j] = (const char *)panel->b.data +
               size_min(left + j * apart, panel->columns - 1) * panel->b.stride * type_size(type);
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; i++)
            sums[i][j] = splat(0);
    }
    for (int64_t k = 0; k < steps; k++) {
        for (int64_t byte = 0; byte < pace; byte += LINE_BYTES)
            __builtin_prefetch(ahead + k * pace + byte, 0, 2);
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
    if (fetch)
        fetch->next += steps * pace;
    if (!in_pairs && steps * LANES < panel->depth) {
        Vector ends[PATCH_WIDTH];
        for (int64_t j = 0; j < PATCH_WIDTH; j++)
            ends[j] =
                last_terms(panel, size_min(left + j * apart, panel->columns - 1), steps * LANES);
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; i++) {
            Vector x = vector_at((const float *)(a + i * a_stride) + steps * LANES);
#pragma GCC unroll 4
            for (int64_t j = 0; j < PATCH_WIDTH; j++)
                sums[i][j] = add_product(sums[i][j], x, ends[j]);
        }
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < rows; i++) {
        float *place = panel->sums + (top + i) * panel->stride + left, four[PATCH_WIDTH];
        put_lane_sums(fetch ? place : four, sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
        for (int64_t j = 0; !fetch && j < PATCH_WIDTH; j++)
            place[j * apart] = four[j];
    }
}

INLINE void dot_column(const Panel *panel, int64_t left, int64_t apart, Fetch *fetch, DataType type,
                       bool in_pairs) {
    int64_t top = 0;
    for (; top + PATCH_ROWS <= panel->rows; top += PATCH_ROWS)
        dot_patch(panel, top, left, apart, fetch, PATCH_ROWS, type, in_pairs);
    if (PATCH_ROWS > 3 && panel->rows - top == 3)
        dot_patch(panel, top, left, apart, fetch, 3, type, in_pairs);
    else if (panel->rows - top == 2)
        dot_patch(panel, top, left, apart, fetch, 2, type, in_pairs);
    else if (panel->rows - top == 1)
        dot_patch(panel, top, left, apart, fetch, 1, type, in_pairs);
}

// With the rows of one patch, each quarter of the columns is one stream, which the processor
// follows best by itself. With more, later columns are fetched at an even pace behind the
// arithmetic.
INLINE void dot_panel(const Panel *panel, DataType type, bool in_pairs) {
    int64_t patches = divide_up(panel->rows, PATCH_ROWS);
    int64_t quarter = divide_up(panel->columns, PATCH_WIDTH);
    int64_t step = type_size(type) * PATCH_WIDTH * (in_pairs ? 2 * LANES : LANES);
    int64_t bytes = PATCH_WIDTH * panel->b.stride * type_size(type);
    for (int64_t i = 0; patches == 1 && i < quarter; i++)
        dot_column(panel, i, quarter, NULL, type, in_pairs);
    for (int64_t i = 0; patches > 1 && i < quarter; i++) {
        Fetch fetch = {(const char *)panel->b.data + (i + 1) * bytes + AHEAD_BYTES,
                       divide_up(step, patches)};
        dot_column(panel, i * PATCH_WIDTH, 1, &fetch, type, in_pairs);
    }
}

// Some rows of a b that is stored [depth, columns]: those in `depth` that lie `apart`.
typedef struct {
    Range depth;
    int64_t apart;
    bool fetches; // the same columns of the next DEPTH_BLOCK rows, in the first patch
} Terms;

// Adds those rows to a patch. One vector may be cut short by the panel's end.
INLINE void mix_patch(const Panel *panel, Terms terms, int64_t top, int64_t left, int64_t rows,
                      int64_t vectors, DataType type) {
    int64_t stride = panel->b.stride * type_size(type), step = LANES * type_size(type);
    const float *a = (const float *)panel->a.data + top * panel->a.stride;
    float *place = panel->sums + top * panel->stride + left;
    Vector sums[PATCH_ROWS][PATCH_WIDTH];
#pragma GCC unroll 4
    for (int64_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++)
            sums[i][j] =
                terms.depth.begin ? vector_at(place + i * panel->stride + j * LANES) : splat(0);
    for (int64_t k = terms.depth.begin; k < terms.depth.end; k += terms.apart) {
        const char *b = (const char *)panel->b.data + k * stride + left * type_size(type);
        for (int64_t byte = 0; terms.fetches && top == 0 && byte < vectors * step;
             byte += LINE_BYTES)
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
            vector_put(place + i * panel->stride + j * LANES, sums[i][j]);
}

INLINE void mix_strip(const Panel *panel, Terms terms, int64_t left, int64_t vectors,
                      DataType type) {
    int64_t top = 0;
    for (; top + PATCH_ROWS <= panel->rows; top += PATCH_ROWS)
        mix_patch(panel, terms, top, left, PATCH_ROWS, vectors, type);
    if (PATCH_ROWS > 3 && panel->rows - top == 3)
        mix_patch(panel, terms, top, left, 3, vectors, type);
    else if (panel->rows - top == 2)
        mix_patch(panel, terms, top, left, 2, vectors, type);
    else if (panel->rows - top == 1)
        mix_patch(panel, terms, top, left, 1, vectors, type);
}

// With very few rows, each quarter of the depth is one stream, as in dot_panel.
INLINE void mix_panel(const Panel *panel, DataType type) {
    int64_t wide = (int64_t)PATCH_WIDTH * LANES, quarter = divide_up(panel->depth, 4);
    bool streams = panel->rows <= STREAMED_ROWS;
    for (int64_t i = 0; i < (streams ? quarter : divide_up(panel->depth, DEPTH_BLOCK)); i++) {
        Range block = {i * DEPTH_BLOCK, size_min((i + 1) * DEPTH_BLOCK, panel->depth)};
        Terms terms =
            streams ? (Terms){{i, panel->depth}, quarter, false} : (Terms){block, 1, true};
        int64_t left = 0;
        for (; left + wide <= panel->columns; left += wide)
            mix_strip(panel, terms, left, PATCH_WIDTH, type);
        for (; left < panel->columns; left += LANES)
            mix_strip(panel, terms, left, 1, type);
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
        const float *sums = panel->sums + i * panel->stride;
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
    int64_t width = matmul->rows <= STREAMED_ROWS ? STREAMED_COLUMNS : FEW_COLUMNS;
    panel.stride = panel_stride(width);
    panel.sums = carve(&scratch, matmul->rows * panel.stride);
    bool in_pairs = pairs_bf16 && matmul->a.type == TYPE_BF16 && matmul->b.transposed &&
                    matmul->depth % (2 * (int64_t)LANES) == 0;
    if (!in_pairs && (matmul->a.type != TYPE_FP32 || matmul->b.transposed))
        panel.a = widened(matmul, scratch);
    for (int64_t left = columns.begin; left < columns.end; left += width) {
        panel.columns = size_min(width, columns.end - left);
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
