// What the code of an op needs of the GPU: the compute stream, matmuls, and a place to
// leave a failure. Ops only queue work, so they return nothing.
#pragma once

#include "base/error.h"

#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

// The first failure, from the host's thread or from a host function on any stream.
typedef struct {
    atomic_bool claimed; // by the one thread that may write `error`
    atomic_int status;   // set after `error` is whole
    Error error;
} CudaFailure;

typedef struct Matmuls Matmuls;
typedef struct FusedAttention FusedAttention;

typedef struct {
    cudaStream_t stream;
    struct Device *device; // whose context this is
    Matmuls *matmuls;
    FusedAttention *fused_attention; // NULL where attention is always tiled
    CudaFailure failure;
} CudaContext;

static inline bool cuda_failed(const CudaContext *context) {
    return atomic_load(&context->failure.claimed);
}

// Keeps only the first failure.
void cuda_fail(CudaContext *context, Status status, const Error *error);

// Returns the first failure, or STATUS_OK if there has been none.
Status cuda_failure(const CudaContext *context, Error *error);

// Returns whether a runtime call or a launch succeeded, and keeps the failure if it did not.
// `action` completes "cannot ...".
bool cuda_check(CudaContext *context, cudaError_t result, const char *action);

// Turns the result of a runtime call into a status. `action` completes "cannot ...".
Status cuda_status(cudaError_t result, const char *action, Error *error);
