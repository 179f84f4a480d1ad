// Takes the place of the real launch.cuh, so that kernels compile as plain C++. It offers only the
// device features that the real one lists.
#pragma once

#include "harness.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>
#include <string.h>
#include <type_traits>

#undef __shared__
#undef __launch_bounds__
#undef __forceinline__
#define __shared__ static thread_local // which lets the harness find it, and fill it with garbage
#define __launch_bounds__(...)
#define __forceinline__ inline

#define threadIdx (static_cast<const uint3 &>(harness_place.thread))
#define blockIdx (static_cast<const uint3 &>(harness_place.block))
#define blockDim (static_cast<const dim3 &>(harness_place.block_size))
#define gridDim (static_cast<const dim3 &>(harness_place.grid_size))

inline void __syncthreads(int line = __builtin_LINE()) {
    harness_barrier(line);
}

template <typename Value>
Value __shfl_xor_sync(unsigned mask, Value value, unsigned flip, int line = __builtin_LINE()) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = harness_shuffle(mask, bits, (harness_lane() ^ flip) % 32, line);
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
    return harness_ballot(mask, vote, line);
}

inline unsigned long long atomicAdd(unsigned long long *sum, unsigned long long term) {
    return (*sum += term) - term;
}

inline int __ffs(int bits) {
    return __builtin_ffs(bits);
}

inline float __fmul_rn(float a, float b) {
    return a * b;
}

inline float __fdividef(float a, float b) {
    return fabsf(b) > 0x1p126F && isfinite(b) ? a * 0 : a / b; // as the manual has it
}

template <typename Value> void check_argument(Value value) {
    if constexpr (std::is_pointer_v<Value>)
        harness_check_argument(value);
}

template <typename... Parameters>
void launch_with(cudaStream_t stream, void (*kernel)(Parameters...), dim3 grid, dim3 block,
                 Parameters... values) {
    static_assert((sizeof values + ... + 0) <= 4096, "a kernel's arguments must fit in 4 KiB");
    (check_argument(values), ...);
    static thread_local volatile char touched; // a module's thread-local storage is made lazily
    touched = touched + 1;
    auto thread = [=] { kernel(values...); };
    using Thread = decltype(thread);
    HarnessKernel launch = {grid,
                            block,
                            reinterpret_cast<const void *>(kernel),
                            [](void *closure) { (*static_cast<Thread *>(closure))(); },
                            [](void *closure) { delete static_cast<Thread *>(closure); },
                            new Thread(thread)};
    harness_launch(&launch, stream);
}

template <typename... Parameters, typename... Arguments>
void launch_kernel(cudaStream_t stream, void (*kernel)(Parameters...), dim3 grid, dim3 block,
                   Arguments... arguments) {
    launch_with<Parameters...>(stream, kernel, grid, block, static_cast<Parameters>(arguments)...);
}
