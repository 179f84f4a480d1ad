// LayerNorm and RMSNorm, fused with dropout and the residual sum. They sum over columns and tokens,
// so each device has its own. A block works on a whole row. At common widths each thread has one
// pack of it, which stays in registers; wider rows are read again.
#include "device/cuda/kernels/masks.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace {

enum { FORWARD_THREADS = 1024, BACKWARD_THREADS = 512 };

template <typename P>
__global__ __launch_bounds__(FORWARD_THREADS) void norm_kernel(OpLaunch launch) {
    using Fp32 = typename P::Fp32;
    int64_t width = launch.attributes.width, token = blockIdx.x, row = token * width;
    int64_t first = int64_t{threadIdx.x} * P::size, step = int64_t{blockDim.x} * P::size;
    bool rereads = width > step;

    typename P::Values sum = {};
    float mean = 0;
#pragma unroll 1
    for (int64_t column = first; column < width; column += step) {
        sum = Fp32::load_or_zeros(launch.inputs[1], row + column);
        auto x = P::load_or_zeros(launch.inputs[0], row + column) * op_scale(&launch.attributes);
        sum = x * dropout_factors<P::size>(launch, token, 0, column) + sum;
        Fp32::store(launch.outputs[1], row + column, sum);
        mean += total(sum);
    }
    mean = launch.attributes.norm == NORM_LAYER ? join_block(mean, Plus{}) / float(width) : 0;

    float squares = 0;
#pragma unroll 1
    for (int64_t column = first; column < width; column += step) {
        auto centred = (rereads ? Fp32::load(launch.outputs[1], row + column) : sum) - mean;
        squares += total(centred * centred);
    }
    float variance = join_block(squares, Plus{}) / float(width);
    float reciprocal = 1 / sqrtf(variance + launch.attributes.epsilon);
    float offset = op_weight_offset(&launch.attributes, launch.inputs[2]);

#pragma unroll 1
    for (int64_t column = first; column < width; column += step) {
        auto centred = (rereads ? Fp32::load(launch.outputs[1], row + column) : sum) - mean;
        P::store(launch.outputs[0], row + column,
                 centred * reciprocal * (P::load(launch.inputs[2], column) + offset) +
                     P::load_or_zeros(launch.inputs[3], column));
    }
    if (threadIdx.x == 0)
        Packs<float, 1>::store(launch.outputs[2], 2 * token, {{mean}});
    if (threadIdx.x == 1)
        Packs<float, 1>::store(launch.outputs[2], 2 * token + 1, {{reciprocal}});
}

// Blocks along x are parts, which take the tokens in turn. Blocks along y divide the columns of
// wide rows, though each must sum over the whole row.
template <typename P>
__global__ __launch_bounds__(BACKWARD_THREADS) void norm_backward_kernel(OpLaunch launch,
                                                                         float *dweight_parts,
                                                                         float *dbias_parts) {
    using Fp32 = typename P::Fp32;
    int64_t width = launch.attributes.width;
    int64_t first = int64_t{threadIdx.x} * P::size, step = int64_t{blockDim.x} * P::size;
    int64_t own = first + blockIdx.y * step;
    const float *statistics = static_cast<const float *>(launch.inputs[3]);
    float offset = op_weight_offset(&launch.attributes, launch.inputs[4]);
    typename P::Values dweight = {}, dbias = {};
    for (int64_t token = blockIdx.x; token < token_count(&launch); token += gridDim.x) {
        int64_t row = token * width;
        auto dsum = Fp32::load_or_zeros(own < width ? launch.inputs[1] : nullptr, row + own);
        float mean = statistics[2 * token], reciprocal = statistics[2 * token + 1];
        typename P::Values unit = {}, dunit = {};
        Floats<2> sums = {}; // of dunit and of dunit·unit
#pragma unroll 1
        for (unsigned turn = 1; turn <= gridDim.y; turn++) { // ends on the thread's own pack
            unsigned slice = blockIdx.y + turn - (blockIdx.y + turn < gridDim.y ? 0 : gridDim.y);
            int64_t column = first + slice * step;
            if (column >= width)
                continue;
            auto dy = P::load(launch.inputs[0], row + column);
            unit = (Fp32::load(launch.inputs[2], row + column) - mean) * reciprocal;
            dunit = dy * (P::load(launch.inputs[4], column) + offset);
            sums = sums + Floats<2>{{total(dunit), total(dunit * unit)}};
            if (column == own) {
                dweight = dweight + dy * unit;
                dbias = dbias + dy;
            }
        }
        Floats<2> means = join_block(sums, Plus{}) * (1 / float(width));
        if (own >= width)
            continue;
        float shift = launch.attributes.norm == NORM_LAYER ? means[0] : 0;
        dsum = dsum + (dunit - shift + unit * -means[1]) * reciprocal;
        if (launch.outputs[0])
            P::store(launch.outputs[0], row + own,
                     dsum * op_scale(&launch.attributes) *
                         dropout_factors<P::size>(launch, token, 0, own));
        if (launch.outputs[1])
            Fp32::store(launch.outputs[1], row + own, dsum);
    }
    if (own < width && launch.outputs[2])
        Fp32::store(dweight_parts, blockIdx.x * width + own, dweight);
    if (own < width && launch.outputs[3])
        Fp32::store(dbias_parts, blockIdx.x * width + own, dbias);
}

} // namespace

void cuda_norm(cudaStream_t stream, const OpLaunch *launch) {
    int64_t width = launch->attributes.width;
    with_packs(launch->type, allow_wide(launch, {width}), [&](auto packs) {
        launch_kernel(stream, norm_kernel<decltype(packs)>, extent(token_count(launch)),
                      extent(threads_for(width / packs.size, FORWARD_THREADS)), *launch);
    });
}

void cuda_norm_backward(cudaStream_t stream, const OpLaunch *launch) {
    int64_t width = launch->attributes.width, parts = cuda_norm_parts(token_count(launch));
    float *dweight_parts = static_cast<float *>(launch->workspace);
    float *dbias_parts = dweight_parts + parts * width;
    with_packs(launch->type, allow_wide(launch, {width}), [&](auto packs) {
        int64_t slices = divide_up(width / packs.size, BACKWARD_THREADS);
        int64_t threads = threads_for(divide_up(width / packs.size, slices), BACKWARD_THREADS);
        launch_kernel(stream, norm_backward_kernel<decltype(packs)>, extent(parts, slices),
                      extent(threads), *launch, dweight_parts, dbias_parts);
    });
    sum_parts(stream, launch, 2, dweight_parts, parts, width);
    sum_parts(stream, launch, 3, dbias_parts, parts, width);
}
