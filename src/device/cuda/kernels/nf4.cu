// Widens NF4 to the run's precision. A block of threads works on one row at a time.
#include "device/cuda/kernels/packs.cuh"

namespace {

template <typename P> __global__ void widen_kernel(Widening widening) {
    __shared__ float levels[NF4_LEVEL_COUNT]; // each in a bank of its own
    const float constants[NF4_LEVEL_COUNT] = NF4_LEVELS;
#pragma unroll
    for (unsigned i = 0; i < NF4_LEVEL_COUNT; i++)
        if (threadIdx.x == i)
            levels[i] = constants[i];
    __syncthreads();
    int64_t row = blockIdx.x, step = int64_t{blockDim.x} * P::size;
#pragma unroll 4
    for (int64_t column = int64_t{threadIdx.x} * P::size; column < widening.columns;
         column += step) {
        auto element = static_cast<uint64_t>(widening.first + row * widening.stride + column);
        const Nf4Block *block = widening.blocks + element / NF4_BLOCK;
        typename P::Values values;
        if constexpr (P::size == WIDE) {
            uint32_t codes =
                reinterpret_cast<const uint32_t *>(block->codes)[element % NF4_BLOCK / WIDE];
#pragma unroll
            for (int i = 0; i < WIDE; i++)
                values[i] = levels[codes >> 4 * (i ^ 1) & 15];
        } else {
            values[0] = levels[nf4_code(block, static_cast<int64_t>(element % NF4_BLOCK))];
        }
        P::store(widening.to.data, row * widening.to.stride + column, values * block->scale);
    }
}

} // namespace

void cuda_widen_nf4(cudaStream_t stream, const Widening *widening) {
    bool wide = allow_wide({widening->to.data}, {widening->first, widening->stride,
                                                 widening->columns, widening->to.stride});
    with_packs(widening->to.type, wide, [&](auto packs) {
        launch_kernel(stream, widen_kernel<decltype(packs)>, extent(widening->rows),
                      extent(threads_for(divide_up(widening->columns, 4 * packs.size), BLOCK)),
                      *widening);
    });
}
