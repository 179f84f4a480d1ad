// The matmuls that heavy ops are made of. They are described here once, and each device hands them
// to its own `multiply`.
#pragma once

#include "device/ops/chosen.h"

typedef struct {
    void *data;
    DataType type;
    int64_t stride;  // elements from one stored row to the next
    bool transposed; // the stored rows are the matrix's columns
} Matrix;

// c [rows, columns] = scale · a [rows, depth] · b [depth, columns] + bias + (accumulate ? c : 0)
// The sums are fp32. A device does nothing if c is absent, which means that its data is NULL.
typedef struct {
    int64_t rows, columns, depth;
    Matrix a, b, c; // c is never transposed
    float scale;
    bool accumulate;
    const void *bias; // [columns] of b's type, added to every row; or NULL
} Matmul;

static inline Matrix matrix_of(const void *data, DataType type, int64_t stride) {
    return (Matrix){(void *)data, type, stride, false};
}

static inline Matrix transpose_of(Matrix matrix) {
    matrix.transposed = !matrix.transposed;
    return matrix;
}

// The part of a matrix that has this element at its top left corner.
static inline Matrix matrix_from(Matrix matrix, int64_t row, int64_t column) {
    int64_t offset =
        matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column;
    if (matrix.data)
        matrix.data = (char *)matrix.data + offset * type_size(matrix.type);
    return matrix;
}

// The one matmul of OP_LINEAR, OP_LINEAR_BACKWARD or OP_LINEAR_WEIGHT_BACKWARD.
// It leaves out dbias, which is a sum over tokens that each device orders in its own way.
Matmul linear_matmul(const OpLaunch *launch);

// A linear op that adds to a tensor, and does not run in place, begins with a copy of that tensor.
typedef struct {
    Matrix to, from; // `to` is absent if there is nothing to copy
    int64_t width;
} AddendCopy;

AddendCopy linear_addend_copy(const OpLaunch *launch);

// Gives one expert's part of a linear op, as a plain layer on one row of `length` tokens, which may
// be 0. `ends` is the op's input of that name, in host memory.
OpLaunch expert_launch(const OpLaunch *launch, const int32_t *ends, int32_t expert);

// An expert without rows must still clear its gradients. This gives the bytes to clear in an
// output.
int64_t idle_expert_bytes(const OpLaunch *expert, int32_t slot);

// The tokens that the head works on at a time. Each has a row in every matrix.
typedef struct {
    int64_t count;
    Matrix x, dx;   // [count, width]; dx is fp32
    Matrix logits;  // [count, vocabulary], fp32
    Matrix dlogits; // each row lies on its logits
    bool is_first;  // no earlier chunk has written dweight
} HeadChunk;

// A device multiplies for the logits, turns them into dlogits, and multiplies for dx and dweight.
typedef struct {
    Matmul logits, dx, dweight;
} HeadMatmuls;

// A chunk's matmuls for a range of vocabulary entries. If the vocabulary is cut into several
// ranges, they must run in order, because each adds to the dx of those before it.
HeadMatmuls head_matmuls(const OpLaunch *launch, const HeadChunk *chunk, Range entries);

// A chunk's matmuls for a run of chosen rows. Its logits come after the table's, and replace them.
// The gradients of all runs come first and in order; then their dlogits are cleared for the
// table's.
HeadMatmuls chosen_matmuls(const OpLaunch *launch, const HeadChunk *chunk, ChosenRun run);

// OP_HEAD_LOGITS has one chunk. A device copies each run of slots with targets to the chunk's x,
// which begins the workspace, and multiplies for the logits alone.
HeadChunk logits_chunk(const OpLaunch *launch);

typedef struct {
    Range tokens;
    int64_t row; // the chunk's row of the first
} LogitRun;

// Moves on from a zeroed run to each in turn, and returns false after the last.
bool next_logit_run(const OpLaunch *launch, LogitRun *run);
