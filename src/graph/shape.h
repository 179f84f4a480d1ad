// A tensor's data type and size.
#pragma once

#include "base/exact_sum.h"
#include "base/floats.h"
#include "base/nf4.h"

#include <stdbool.h>

typedef enum {
    ELEMENT_RUN, // the run's precision
    ELEMENT_FP32,
    ELEMENT_INT32,
    ELEMENT_SUM, // an ExactSum, to which every micro-batch and every rank adds
    ELEMENT_NF4, // an Nf4Block
} ElementType;

typedef struct {
    int64_t elements;
    ElementType type;
    bool per_token; // the tensor is row-major [tokens, elements]; otherwise its size is fixed
} TensorShape;

static inline int64_t tensor_bytes(TensorShape shape, DataType precision, int64_t tokens) {
    int64_t size = shape.type == ELEMENT_RUN   ? type_size(precision)
                   : shape.type == ELEMENT_SUM ? (int64_t)sizeof(ExactSum)
                   : shape.type == ELEMENT_NF4 ? (int64_t)sizeof(Nf4Block)
                                               : 4;
    return (shape.per_token ? tokens : 1) * shape.elements * size;
}
