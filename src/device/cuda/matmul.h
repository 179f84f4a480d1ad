// Row-major matrix products through cuBLASLt, always summed in fp32 and never in TF32.
#pragma once

#include "base/floats.h"
#include "device/cuda/context.h"

typedef struct {
    const void *data; // aligned to its elements; 16 bytes for it and its strides is much faster
    DataType type;
    int64_t stride;       // elements from one stored row to the next
    bool transposed;      // a and b only
    int64_t batch_stride; // elements from one matrix of a batch to the next; in a and b, 0 repeats
} CudaMatrix;

// c [rows, columns] = scale · a [rows, depth] · b [depth, columns] + bias + (accumulate ? c : 0)
// a and b have one type; c has that type or fp32. The matrices of c in a batch must not share
// elements. Sizes are at least 1.
typedef struct {
    int64_t rows, columns, depth;
    CudaMatrix a, b, c;
    int32_t batch; // 0 stands for 1
    float scale;   // 0 stands for 1
    bool accumulate;
    const void *bias; // [columns] of a's type, which c must then have too; or NULL
} CudaMatmul;

// Queues a product on the context's stream. Its workspace is the device's, not the op's. The same
// shapes and alignments always get the same algorithm, so a product that is run again rounds alike.
void cuda_multiply(CudaContext *context, const CudaMatmul *matmul);

Status matmuls_create(Matmuls **matmuls, Error *error);
void matmuls_destroy(Matmuls *matmuls); // NULL is allowed
