// The GPU's sticky failure, and the messages for CUDA's errors.
#include "device/cuda/context.h"

#include <sched.h>

void cuda_fail(CudaContext *context, Status status, const Error *error) {
    if (atomic_exchange(&context->failure.claimed, true))
        return;
    context->failure.error = *error;
    atomic_store(&context->failure.status, (int)status);
}

Status cuda_failure(const CudaContext *context, Error *error) {
    if (!cuda_failed(context))
        return STATUS_OK;
    int status = STATUS_OK;
    while ((status = atomic_load(&context->failure.status)) == STATUS_OK)
        sched_yield(); // another thread is still writing it
    *error = context->failure.error;
    return (Status)status;
}

Status cuda_status(cudaError_t result, const char *action, Error *error) {
    if (result == cudaSuccess)
        return STATUS_OK;
    cudaGetLastError(); // or the next launch would be blamed
    return FAIL(error, result == cudaErrorMemoryAllocation ? STATUS_NO_MEMORY : STATUS_FAILED,
                "cannot %s: %s (%s)", action, cudaGetErrorString(result), cudaGetErrorName(result));
}

bool cuda_check(CudaContext *context, cudaError_t result, const char *action) {
    if (result == cudaSuccess)
        return true;
    Error error;
    cuda_fail(context, cuda_status(result, action, &error), &error);
    return false;
}
