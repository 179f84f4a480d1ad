// The one way to start a kernel. The host harness of the tests puts its own version of this header
// first on the include path, so kernels include it as "device/cuda/kernels/launch.cuh" and keep to:
//
//   threadIdx.x, blockDim.x, blockIdx and gridDim; __launch_bounds__; #pragma unroll
//   __shared__ variables of fixed size, declared inside functions; __syncthreads
//   __shfl_xor_sync (float) and __ballot_sync, always by all 32 lanes of a warp
//   atomicAdd on unsigned long long, in shared or global memory
//   __ffs, __fdividef, __fmul_rn, sincosf and the functions of <math.h>
//   __stwb, only where __CUDA_ARCH__ is defined
//   the conversions of cuda_bf16.h and cuda_fp16.h
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

// A failure is left for cudaGetLastError.
template <typename... Parameters, typename... Arguments>
void launch_kernel(cudaStream_t stream, void (*kernel)(Parameters...), dim3 grid, dim3 block,
                   Arguments... arguments) {
    kernel<<<grid, block, 0, stream>>>(static_cast<Parameters>(arguments)...);
}
