// One chunk of the gated delta rule as matmuls, which the forward and the backward op share.
//
// Token i adds k_i·u_iᵀ to the state, where u_i is its update. With S the state before the chunk,
// and decays[i, j] the product of the decays of tokens j + 1 to i,
//   u_i   = beta_i·(v_i - from_start_i·Sᵀk_i - Σ_{j < i} decays[i, j]·(k_i·k_j)·u_j)
//   out_i = from_start_i·Sᵀq_i + Σ_{j ≤ i} decays[i, j]·(q_i·k_j)·u_j
//   S     ← from_start_last·S + Σ_j decays[last, j]·k_j·u_jᵀ
#pragma once

#include "device/cpu/delta_workspace.h"
#include "device/cpu/kernels/pack.h"
#include "device/cpu/kernels/tile.h"

// A triangular matrix is computed and read in whole blocks, up to those on its diagonal.
enum { DELTA_BLOCK = MOST_LANES };

// The work on one key head, and the value heads that share it, for a run of slots. Matrices are
// fp32. Zeros pad their sizes to whole vectors, and tokens that change nothing pad a chunk to whole
// blocks.
typedef struct {
    const OpLaunch *launch;
    int64_t key_head;
    Range heads;
    int64_t size, width; // head_size and value_size, padded
    float *states;       // [heads, size, width]
    float *rest;         // of the worker's scratch
    Wanted *wanted;

    // Of the present chunk:
    Range tokens;
    int64_t rows;         // its tokens, padded
    bool is_fresh;        // its first state is zeros, and is never read
    Matrix queries, keys; // [rows, size], normalised
    float query_factors[DELTA_CHUNK], key_factors[DELTA_CHUNK]; // that normalised them
    Matrix key_columns;                                         // [size, rows]
    Matrix key_products, query_products;                        // [rows, rows], with the keys

    // Of the present value head in that chunk:
    float betas[DELTA_CHUNK], log_decays[DELTA_CHUNK], from_start[DELTA_CHUNK];
    Matrix decays;         // [rows, rows]
    Matrix feedback;       // [rows, rows]: the factor of u_j in u_i, for j < i
    Matrix scores;         // [rows, rows]: the factor of u_j in out_i
    Matrix updates, mixed; // [rows, width]
} DeltaTask;

INLINE Matrix carve_matrix(float **rest, int64_t rows, int64_t columns) {
    return matrix_of(carve(rest, delta_matrix_floats(rows, columns)), TYPE_FP32,
                     panel_stride(columns));
}

INLINE float *floats_at(Matrix matrix, int64_t row) {
    return (float *)matrix.data + row * matrix.stride;
}

INLINE Matrix state_of(const DeltaTask *task, int64_t head) {
    float *place =
        task->states + (head - task->heads.begin) * delta_matrix_floats(task->size, task->width);
    return carve_matrix(&place, task->size, task->width);
}

// The decay from each token to the chunk's end.
INLINE const float *decays_to_end(const DeltaTask *task) {
    return floats_at(task->decays, task->rows - 1);
}

// Gives a token's query, key or value in x or in dx. `head` is a value head.
INLINE Row part_row(const DeltaTask *task, const void *x, AttentionPart part, int64_t head,
                    int64_t token) {
    const OpAttributes *attributes = &task->launch->attributes;
    Row row = row_of(x, task->launch->type, op_delta_width(attributes), token);
    int64_t size = attributes->head_size, width = attributes->value_size;
    int64_t first = (int64_t)part * attributes->kv_heads * size;
    return part == PART_VALUES ? row_part(row, first + head * width, width)
                               : row_part(row, first + task->key_head * size, size);
}

// Gives a token's part of the output or of dy.
INLINE Row mixed_row(const DeltaTask *task, const void *mixed, int64_t head, int64_t token) {
    const OpAttributes *attributes = &task->launch->attributes;
    return row_of(mixed, task->launch->type, attributes->value_size,
                  token * attributes->heads + head);
}

// The index of a token's b in the gates. Its a is `heads` further on.
INLINE int64_t gate_index(const DeltaTask *task, int64_t head, int64_t token) {
    return 2 * token * task->launch->attributes.heads + head;
}

INLINE float input_element(const DeltaTask *task, int slot, int64_t index) {
    return first_element(row_of(task->launch->inputs[slot], task->launch->type, 1, index));
}

INLINE float logistic(float x) {
    return 1 / (1 + expf(-x));
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    Vector sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        sum = multiply_add(vector_at(a + i), vector_at(b + i), sum);
    return lane_sum(sum);
}

INLINE void add_scaled(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vector_put(to + i, multiply_add(vector_at(from + i), splat(factor), vector_at(to + i)));
}

INLINE void copy_scaled(Row to, Row from, float factor) {
    for (int64_t i = 0; i < to.width; i += LANES)
        store(to, i, load(from, i) * factor);
}

INLINE void scale_floats(float *values, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vector_put(values + i, vector_at(values + i) * factor);
}

// Multiplies each token's row of a matrix [rows, width] by its factor.
INLINE void scale_tokens(const DeltaTask *task, Matrix matrix, const float *factors) {
    for (int64_t i = 0; i < task->rows; i++)
        scale_floats(floats_at(matrix, i), factors[i], task->width);
}

// Applies the whole chunk's decay to a state or to its gradient.
INLINE void decay_state(const DeltaTask *task, Matrix state) {
    for (int64_t i = 0; i < task->size; i++)
        scale_floats(floats_at(state, i), task->from_start[task->rows - 1], task->width);
}

// to [rows, columns] = fromᵀ
INLINE void transpose_into(Matrix to, Matrix from, int64_t rows, int64_t columns) {
    ISA(pack)((Strips){to.data, to.stride, to.stride, 0}, transpose_of(from), rows, columns);
}

// c [rows, columns] = a [rows, depth] · b [depth, columns], plus c if `accumulate`. Only a may be
// transposed.
INLINE void multiply_into(const DeltaTask *task, Matrix c, Matrix a, Matrix b, int64_t rows,
                          int64_t columns, int64_t depth, bool accumulate) {
    ISA(multiply_tile)
    (&(TileMatmul){rows, columns, depth, a.data, a.transposed ? 1 : a.stride,
                   a.transposed ? a.stride : 1, b.data, b.stride, c.data, c.stride, accumulate,
                   task->wanted, NULL});
}

// Makes only the lower triangle of c [rows, rows] = a [rows, depth] · b [depth, rows].
INLINE void multiply_into_triangle(const DeltaTask *task, Matrix c, Matrix a, Matrix b,
                                   int64_t depth) {
    for (int64_t top = 0; top < task->rows; top += DELTA_BLOCK)
        multiply_into(task, matrix_from(c, top, 0), matrix_from(a, top, 0), b, DELTA_BLOCK,
                      top + DELTA_BLOCK, depth, false);
}

// As multiply_into, where a [rows, rows] is a lower triangle or the transpose of one.
INLINE void multiply_by_triangle(const DeltaTask *task, Matrix c, Matrix a, Matrix b,
                                 int64_t columns, bool accumulate) {
    for (int64_t top = 0; top < task->rows; top += DELTA_BLOCK) {
        Range depth = a.transposed ? (Range){top, task->rows} : (Range){0, top + DELTA_BLOCK};
        multiply_into(task, matrix_from(c, top, 0), matrix_from(a, top, depth.begin),
                      matrix_from(b, depth.begin, 0), DELTA_BLOCK, columns, range_size(depth),
                      accumulate);
    }
}

// Replaces x [rows, width] with the y for which y = x + a·y. Here a is the feedback or its
// transpose, so each row of y follows from those before it, or from those after it.
INLINE void substitute(const DeltaTask *task, Matrix x, bool transposed) {
    Matrix a = transposed ? transpose_of(task->feedback) : task->feedback;
    for (int64_t done = 0; done < task->rows; done += DELTA_BLOCK) {
        int64_t top = transposed ? task->rows - done - DELTA_BLOCK : done;
        int64_t known = transposed ? top + DELTA_BLOCK : 0;
        if (done > 0)
            multiply_into(task, matrix_from(x, top, 0), matrix_from(a, top, known),
                          matrix_from(x, known, 0), DELTA_BLOCK, task->width, done, true);
        const float *corner = floats_at(task->feedback, top) + top;
        int64_t stride = panel_stride(DELTA_CHUNK);
        for (int64_t column = 0; column < task->width; column += LANES) {
            Vector y[DELTA_BLOCK];
#pragma GCC unroll 16
            for (int64_t step = 0; step < DELTA_BLOCK; step++) {
                int64_t i = transposed ? DELTA_BLOCK - 1 - step : step;
                float *place = floats_at(x, top + i) + column;
                y[step] = vector_at(place);
#pragma GCC unroll 16
                for (int64_t before = 0; before < step; before++) {
                    int64_t j = transposed ? DELTA_BLOCK - 1 - before : before;
                    float factor = corner[transposed ? j * stride + i : i * stride + j];
                    y[step] = multiply_add(splat(factor), y[before], y[step]);
                }
                vector_put(place, y[step]);
            }
        }
    }
}

// Reads and normalises the queries and keys of up to DELTA_CHUNK tokens.
void ISA(delta_read_keys)(DeltaTask *task, Range tokens);

// Reads a value head's betas and log_decays for those tokens.
void ISA(delta_read_gates)(DeltaTask *task, int64_t head);

// Makes a chunk the present one. Only `with_queries` does it get query_products.
void ISA(delta_begin_chunk)(DeltaTask *task, Range tokens, bool is_fresh, bool with_queries);

// Makes a value head the present one. Only `with_queries` does it get scores.
void ISA(delta_begin_head)(DeltaTask *task, int64_t head, bool with_queries);

// Finds the present head's updates from its state before the chunk.
void ISA(delta_find_updates)(const DeltaTask *task, int64_t head, Matrix updates);

// Takes the head's state to the chunk's end. It overwrites `mixed`.
void ISA(delta_advance)(const DeltaTask *task, int64_t head, Matrix updates);

// The backward op for one example; for up to DELTA_CHUNK examples of one slot; and, once the team
// has done all of those, for the parameters.
void ISA(delta_backward)(DeltaTask *task, float *shared, Range example);
void ISA(delta_backward_lone)(DeltaTask *task, float *shared, Range slots);
void ISA(delta_sum_terms)(const OpLaunch *launch, const Worker *worker);
