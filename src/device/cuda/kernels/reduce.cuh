// Sums and maxima over lanes, warps and blocks. Their order is fixed, so results repeat exactly.
#pragma once

#include "device/cuda/kernels/packs.cuh"

constexpr unsigned ALL_LANES = 0xffffffff;

struct Plus {
    __device__ float operator()(float a, float b) const {
        return a + b;
    }
};

struct Greater {
    __device__ float operator()(float a, float b) const {
        return fmaxf(a, b);
    }
};

// Joins the values of each run of `lanes` lanes, which is a power of two. The whole warp must call
// it, and every lane gets its run's result.
template <typename Join> __device__ float join_lanes(float value, Join join, int lanes = WARP) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        if (distance < lanes)
            value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// The whole block must call it, and every thread gets the N results.
template <int N, typename Join> __device__ Floats<N> join_block(Floats<N> values, Join join) {
    __shared__ float of_warps[N][WARP];
#pragma unroll
    for (int i = 0; i < N; i++) {
        values[i] = join_lanes(values[i], join);
        if (threadIdx.x % WARP == 0)
            of_warps[i][threadIdx.x / WARP] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++) {
        values[i] = of_warps[i][0];
#pragma unroll 4
        for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
            values[i] = join(values[i], of_warps[i][warp]);
    }
    __syncthreads(); // before the next call writes
    return values;
}

template <typename Join> __device__ float join_block(float value, Join join) {
    return join_block(Floats<1>{{value}}, join)[0];
}

__device__ inline void add_atomically(ExactSum *sum, ExactTerm term) {
    if (term.amount != 0)
        atomicAdd(reinterpret_cast<unsigned long long *>(&sum->words[term.word]),
                  static_cast<unsigned long long>(term.amount));
}

// The second stage of a parameter's gradient: sums `parts` [count, width] into a launch's output,
// if that is present.
void sum_parts(cudaStream_t stream, const OpLaunch *launch, int output, const float *parts,
               int64_t count, int64_t width);
