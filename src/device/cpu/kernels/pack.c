// Packs a square of vectors at a time, so that either layout is read along its stored rows.
#include "device/cpu/kernels/pack.h"

// `type` and `transposed` are constants wherever this is inlined.
INLINE void pack_square(float *to, int64_t row_step, const char *from, int64_t stride_bytes,
                        DataType type, bool transposed) {
    Vector square[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        square[i] = load(row_of(from + i * stride_bytes, type, LANES, 0), 0);
    if (transposed)
        transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        vector_put(to + i * row_step, square[i]);
}

static void pack_edge(float *to, int64_t row_step, Matrix from, int64_t count, int64_t width) {
    Vector square[LANES];
    for (int i = 0; i < LANES; i++)
        square[i] = i < count ? load(stored_row(from, i, width), 0) : splat(0);
    if (from.transposed)
        transpose(square);
    for (int i = 0; i < LANES; i++)
        vector_put(to + i * row_step, square[i]);
}

INLINE void pack_as(Strips to, Matrix from, int64_t count, int64_t width, DataType type,
                    bool transposed) {
    int64_t size = type_size(type), strip_jump = to.strip_step - to.width;
    for (int64_t i = 0; i < count; i += LANES) {
        float *place = to.data + (transposed ? i + i / to.width * strip_jump : i * to.row_step);
        int64_t strip_end = to.width;
        for (int64_t j = 0; j < width; j += LANES) {
            if (!transposed && j == strip_end) {
                place += strip_jump;
                strip_end += to.width;
            }
            char *corner = (char *)from.data + (i * from.stride + j) * size;
            if (i + LANES <= count && j + LANES <= width)
                pack_square(place, to.row_step, corner, from.stride * size, type, transposed);
            else
                pack_edge(place, to.row_step, (Matrix){corner, type, from.stride, transposed},
                          count - i, width - j);
            place += transposed ? LANES * to.row_step : LANES;
        }
    }
}

INLINE void pack_type(Strips to, Matrix from, int64_t rows, int64_t columns, DataType type) {
    if (from.transposed)
        pack_as(to, from, columns, rows, type, true);
    else
        pack_as(to, from, rows, columns, type, false);
}

void ISA(pack)(Strips to, Matrix from, int64_t rows, int64_t columns) {
    if (from.type == TYPE_FP32)
        pack_type(to, from, rows, columns, TYPE_FP32);
    else if (from.type == TYPE_BF16)
        pack_type(to, from, rows, columns, TYPE_BF16);
    else
        pack_type(to, from, rows, columns, TYPE_FP16);
}
