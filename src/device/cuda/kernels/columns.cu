// Sums over tokens, for the gradients of biases and norm weights.
#include "device/cuda/kernels/reduce.cuh"

namespace {

enum { COLUMNS = 8, SLICES = BLOCK / COLUMNS }; // of a block that sums parts

__global__ void sum_parts_kernel(float *sums, bool accumulate, const float *parts, int64_t count,
                                 int64_t width) {
    __shared__ float of_slices[SLICES][COLUMNS];
    unsigned own = threadIdx.x % COLUMNS, slice = threadIdx.x / COLUMNS;
    int64_t column = int64_t{blockIdx.x} * COLUMNS + own;
    float sum = 0;
    if (column < width) {
#pragma unroll 8
        for (int64_t part = slice; part < count; part += SLICES)
            sum += parts[part * width + column];
    }
    of_slices[slice][own] = sum;
    __syncthreads();
    if (slice > 0 || column >= width)
        return;
    for (int other = 1; other < SLICES; other++)
        sum += of_slices[other][own];
    sums[column] = accumulate ? sums[column] + sum : sum;
}

// Blocks along y are parts, which take the rows in turn.
template <typename P>
__global__ void sum_rows_kernel(float *parts, const void *matrix, int64_t rows, int64_t width) {
    int64_t column = thread_index() * P::size;
    if (column >= width)
        return;
    typename P::Values sum = {};
#pragma unroll 4
    for (int64_t row = blockIdx.y; row < rows; row += gridDim.y)
        sum = sum + P::load(matrix, row * width + column);
    P::Fp32::store(parts, blockIdx.y * width + column, sum);
}

} // namespace

void sum_parts(cudaStream_t stream, const OpLaunch *launch, int output, const float *parts,
               int64_t count, int64_t width) {
    if (launch->outputs[output])
        launch_kernel(stream, sum_parts_kernel, extent(divide_up(width, COLUMNS)), extent(BLOCK),
                      static_cast<float *>(launch->outputs[output]), launch->accumulate[output],
                      parts, count, width);
}

void cuda_bias_gradient(cudaStream_t stream, const OpLaunch *launch) {
    int64_t width = launch->attributes.out_width, tokens = token_count(launch);
    int64_t count = cuda_column_parts(tokens);
    float *parts = static_cast<float *>(launch->workspace);
    with_packs(launch->type, allow_wide({launch->inputs[0], parts}, {width}), [&](auto packs) {
        int64_t threads = threads_for(width / packs.size, BLOCK / 2);
        launch_kernel(stream, sum_rows_kernel<decltype(packs)>,
                      extent(divide_up(width / packs.size, threads), count), extent(threads), parts,
                      launch->inputs[0], tokens, width);
    });
    sum_parts(stream, launch, 1, parts, count, width);
}
