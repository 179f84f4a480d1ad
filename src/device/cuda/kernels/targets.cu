// The kernels that let the head skip tokens without targets. In the copies, a block has one row.
#include "device/cuda/kernels/targets.h"

#include "device/cuda/kernels/packs.cuh"

namespace {

enum { COUNTING_THREADS = 512 };

// The one block's threads each count a run of tokens, and then number it.
__global__ void number_kernel(const Slot *slots, int64_t tokens, int32_t *numbers) {
    __shared__ int32_t counts[COUNTING_THREADS];
    int64_t each = divide_up(tokens, blockDim.x);
    int64_t begin = threadIdx.x * each, end = size_min(begin + each, tokens);
    int32_t count = 0;
    for (int64_t token = begin; token < end; token++)
        count += slots[token].target != NO_TARGET;
    counts[threadIdx.x] = count;
    __syncthreads();
    int32_t number = 0;
    for (unsigned earlier = 0; earlier < threadIdx.x; earlier++)
        number += counts[earlier];
    for (int64_t token = begin; token < end; token++) {
        numbers[token] = number;
        number += slots[token].target != NO_TARGET;
    }
}

// Gives a token's row in the chunk, or -1 if it has none.
__device__ int64_t row_of_token(const OpLaunch &launch, const TargetRows &rows, int64_t token) {
    if (launch.slots[token].target == NO_TARGET)
        return -1;
    return rows.numbers[token] - rows.numbers[rows.tokens.begin];
}

// The blocks after the run's tokens clear the spare rows, whose x reaches dweight's sums.
template <typename P> __global__ void gather_kernel(OpLaunch launch, TargetRows rows) {
    int64_t width = launch.attributes.width, token = rows.tokens.begin + blockIdx.x;
    bool spare = token >= rows.tokens.end;
    int64_t row = spare ? rows.count + token - rows.tokens.end : row_of_token(launch, rows, token);
    if (row < 0)
        return;
    for (int64_t column = threadIdx.x * P::size; column < width; column += blockDim.x * P::size)
        P::store(rows.x, row * width + column,
                 P::load_or_zeros(spare ? nullptr : launch.inputs[0], token * width + column));
    if (threadIdx.x == 0)
        rows.listed[row] = spare ? -1 : static_cast<int32_t>(token);
}

template <typename P> __global__ void scatter_kernel(OpLaunch launch, TargetRows rows) {
    int64_t width = launch.attributes.width, token = rows.tokens.begin + blockIdx.x;
    int64_t row = row_of_token(launch, rows, token);
    if (launch.kind == OP_HEAD_VALUES && row < 0 && threadIdx.x == 0)
        static_cast<float *>(launch.outputs[0])[token] = 0;
    if (!launch.outputs[1])
        return;
    for (int64_t column = threadIdx.x * P::size; column < width; column += blockDim.x * P::size)
        P::store(launch.outputs[1], token * width + column,
                 P::Fp32::load_or_zeros(row < 0 ? nullptr : rows.dx, row * width + column));
}

template <typename Start> void with_row_threads(const OpLaunch *launch, Start start) {
    int64_t width = launch->attributes.width;
    with_packs(launch->type, allow_wide(launch, {width}),
               [&](auto packs) { start(packs, extent(threads_for(width / packs.size, BLOCK))); });
}

} // namespace

void cuda_number_targets(cudaStream_t stream, const OpLaunch *launch, int32_t *numbers) {
    launch_kernel(stream, number_kernel, extent(1), extent(COUNTING_THREADS), launch->slots,
                  token_count(launch), numbers);
}

void cuda_gather_targets(cudaStream_t stream, const OpLaunch *launch, const TargetRows *rows) {
    dim3 blocks = extent(range_size(rows->tokens) + rows->rows - rows->count);
    with_row_threads(launch, [&](auto packs, dim3 threads) {
        launch_kernel(stream, gather_kernel<decltype(packs)>, blocks, threads, *launch, *rows);
    });
}

void cuda_scatter_targets(cudaStream_t stream, const OpLaunch *launch, const TargetRows *rows) {
    with_row_threads(launch, [&](auto packs, dim3 threads) {
        launch_kernel(stream, scatter_kernel<decltype(packs)>, extent(range_size(rows->tokens)),
                      threads, *launch, *rows);
    });
}
