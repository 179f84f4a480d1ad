// What the body of a light op works on: a span of one token's columns, in rows of any stored type.
//
// A body is written once, and every device loops over it. The CPU gives it a token's whole row at a
// time, and the GPU gives each thread one vector. So a body must give each element the same result
// wherever the span begins. Before a device includes the bodies, it defines these:
//
//   Vector, LANES             LANES floats, with + - * / between vectors and floats, never fused
//   splat(value)              a vector with that value in every lane
//   load(row, column)         zeros if the row is absent or has ended
//   store(row, column, x)     nothing if the row is absent or has ended
//   first_element(row)        as a float; the row may have only one
//   zip(&a, &b)               a and b become the two halves of a[0], b[0], a[1], b[1] and so on
//   multiply_add(a, b, c), square_root(x), exponential(x), sigmoid(x), unit_step(x)
//   normal_distribution(x, e^(-x²/2))
//   round_at_random(x, noise, i)   to bf16's values, for elements from i on; see device/rounding.h
//   RowMask, row_mask(launch, token), apply_mask(&mask, column, x)     dropout, from left to right
//
// The CPU's are in cpu/kernels/kernels.h and its includes, and the GPU's in
// cuda/kernels/bodies.cuh.
#pragma once

#include "base/size.h"
#include "device/device.h"
#include "graph/muon.h"

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#else
#define INLINE static inline __attribute__((always_inline))
#endif

typedef struct {
    char *data;
    DataType type;
    int64_t width; // 0 if the row is absent
} Row;

// Row `index` of a matrix [rows, width] at `data`, which may be NULL.
INLINE Row row_of(const void *data, DataType type, int64_t width, int64_t index) {
    Row row = {NULL, type, 0};
    if (data) {
        row.data = (char *)data + index * width * type_size(type);
        row.width = width;
    }
    return row;
}

INLINE Row float_row(const void *data, int64_t width) {
    return row_of(data, TYPE_FP32, width, 0);
}

INLINE Row row_part(Row row, int64_t begin, int64_t width) {
    if (row.data) {
        row.data += begin * type_size(row.type);
        row.width = width;
    }
    return row;
}

typedef struct {
    const OpLaunch *launch;
    DataType type; // of the operands; on a GPU it is a constant wherever a body is inlined
    int64_t token;
    Range columns; // begins at a multiple of LANES
} Span;

INLINE Row input_row(Span span, int slot, int64_t width) {
    return row_of(span.launch->inputs[slot], span.type, width, span.token);
}

INLINE Row output_row(Span span, int slot, int64_t width) {
    return row_of(span.launch->outputs[slot], span.type, width, span.token);
}

// How many columns of each token a light op's spans must cover.
static inline int64_t light_op_columns(const OpLaunch *launch) {
    if (launch->kind == OP_GROUP_QKV || launch->kind == OP_GROUP_QKV_BACKWARD ||
        launch->kind == OP_SPLIT_GATES || launch->kind == OP_SPLIT_GATES_BACKWARD)
        return launch->attributes.head_size;
    bool adds_in_place = launch->kind == OP_ADD && launch->outputs[0] == launch->inputs[0];
    return launch->kind == OP_SCALE || adds_in_place ? launch->attributes.out_width
                                                     : launch->attributes.width;
}
