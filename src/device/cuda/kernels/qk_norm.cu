// The sums for RMSNorm of each query and key head, which the GPU makes by shuffles between lanes. A
// run of lanes works on one head, for tokens that blocks along x take in turn. Blocks along z
// divide the columns of a head that is too wide for one warp.
#include "device/cuda/kernels/bodies.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace {

struct Lane {
    int64_t head, first, step, own; // `own` is the column that the lane writes
    bool normed;                    // its head is a query or a key
    bool writes;
};

template <int N> __device__ Lane this_lane(const OpAttributes &attributes, int lanes) {
    int index = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
    Lane lane;
    lane.head = index / lanes;
    lane.first = index % lanes * N;
    lane.step = lanes * N;
    lane.own = lane.first + blockIdx.z * lane.step;
    lane.normed = lane.head < attributes.heads + attributes.kv_heads;
    lane.writes =
        lane.head < attributes.heads + 2 * attributes.kv_heads && lane.own < attributes.head_size;
    return lane;
}

template <typename P> __global__ void qk_norm_kernel(OpLaunch launch, int64_t width, int lanes) {
    const OpAttributes &attributes = launch.attributes;
    Lane lane = this_lane<P::size>(attributes, lanes);
    int64_t size = attributes.head_size, start = blockIdx.x * width + lane.head * size;
    float squares = 0;
#pragma unroll 1
    for (int64_t column = lane.first; lane.normed && column < size; column += lane.step) {
        auto x = P::load(launch.inputs[0], start + column);
        squares += total(x * x);
    }
    squares = join_lanes(squares, Plus{}, lanes);
    if (lane.writes)
        Bodies<P::size>::qk_norm_head(span_of_pack<P>(launch, blockIdx.x, lane.own), lane.head,
                                      1 / sqrtf(squares / float(size) + attributes.epsilon));
}

// `parts` is [heads + kv_heads, blocks along x, head_size].
template <typename P>
__global__ void qk_norm_backward_kernel(OpLaunch launch, int64_t width, int lanes, float *parts) {
    const OpAttributes &attributes = launch.attributes;
    Lane lane = this_lane<P::size>(attributes, lanes);
    int64_t size = attributes.head_size;
    const void *weight = lane.head < attributes.heads ? launch.inputs[2] : launch.inputs[3];
    float offset = op_weight_offset(&attributes, weight);
    typename P::Values dweight = {};
    for (int64_t token = blockIdx.x; token < token_count(&launch); token += gridDim.x) {
        int64_t start = token * width + lane.head * size;
        float squares = 0, overlap = 0;
#pragma unroll 1
        for (int64_t column = lane.first; lane.normed && column < size; column += lane.step) {
            auto x = P::load(launch.inputs[1], start + column);
            squares += total(x * x);
            overlap += total(P::load(launch.inputs[0], start + column) *
                             (P::load_or_zeros(weight, column) + offset) * x);
        }
        squares = join_lanes(squares, Plus{}, lanes) / float(size);
        overlap = join_lanes(overlap, Plus{}, lanes) / float(size);
        if (!lane.writes)
            continue;
        float rstd = 1 / sqrtf(squares + attributes.epsilon);
        if (lane.normed)
            dweight = dweight + P::load(launch.inputs[0], start + lane.own) *
                                    (P::load(launch.inputs[1], start + lane.own) * rstd);
        Bodies<P::size>::qk_norm_backward_head(span_of_pack<P>(launch, token, lane.own), lane.head,
                                               rstd, overlap * rstd);
    }
    if (lane.normed && lane.writes)
        P::Fp32::store(parts, (lane.head * gridDim.x + blockIdx.x) * size + lane.own, dweight);
}

template <typename Kernel, typename... More>
void launch_on_heads(cudaStream_t stream, Kernel kernel, const OpLaunch *launch, int pack_size,
                     int64_t blocks, More... more) {
    const OpAttributes &attributes = launch->attributes;
    int packs = attributes.head_size / pack_size, lanes = 1;
    while (lanes < packs && lanes < WARP)
        lanes *= 2;
    int64_t all = int64_t{attributes.heads + 2 * attributes.kv_heads} * lanes;
    int64_t threads = threads_for(all, BLOCK / 2);
    launch_kernel(stream, kernel, extent(blocks, divide_up(all, threads), divide_up(packs, lanes)),
                  extent(threads), *launch, op_qkv_width(&attributes), lanes, more...);
}

} // namespace

void cuda_qk_norm(cudaStream_t stream, const OpLaunch *launch) {
    with_packs(launch->type, allow_wide(launch, {launch->attributes.head_size}), [&](auto packs) {
        launch_on_heads(stream, qk_norm_kernel<decltype(packs)>, launch, packs.size,
                        token_count(launch));
    });
}

void cuda_qk_norm_backward(cudaStream_t stream, const OpLaunch *launch) {
    const OpAttributes &attributes = launch->attributes;
    int64_t size = attributes.head_size, count = cuda_column_parts(token_count(launch));
    float *parts = static_cast<float *>(launch->workspace);
    with_packs(launch->type, allow_wide(launch, {size}), [&](auto packs) {
        launch_on_heads(stream, qk_norm_backward_kernel<decltype(packs)>, launch, packs.size, count,
                        parts);
    });
    sum_parts(stream, launch, 1, parts, attributes.heads * count, size);
    sum_parts(stream, launch, 2, parts + attributes.heads * count * size,
              attributes.kv_heads * count, size);
}
