// The GPU's `multiply`: row-major matmuls through cuBLASLt, always summed in fp32, never in TF32.
#pragma once

#include "device/cuda/context.h"
#include "device/ops/matmul.h"

// Queues a matmul on the context's stream. Its workspace is the device's, not the op's. The same
// shapes and alignments always get the same algorithm, so a matmul that is run again rounds alike.
//
// a and b have one type. c has that type, or fp32. Sizes are at least 1. It is much faster if the
// matrices and their strides are aligned to 16 bytes.
void cuda_multiply(CudaContext *context, Matmul matmul);

// Several matmuls of one shape, without a bias. Their results must not overlap.
typedef struct {
    int32_t count;
    int64_t a_stride, b_stride, c_stride; // elements from one matmul's matrix to the next one's
} CudaBatch;

void cuda_multiply_batch(CudaContext *context, Matmul first, CudaBatch batch);

Status matmuls_create(Matmuls **matmuls, Error *error);
void matmuls_destroy(Matmuls *matmuls); // NULL is allowed
