// The GPU's loops for the router, and for the gradient of the experts' weighted sum.
#include "device/cuda/kernels/bodies.cuh"
#include "device/cuda/kernels/reduce.cuh"
#include "device/ops/routing.h"

namespace {

template <void (*Body)(const OpLaunch *, int64_t)>
__global__ void each_kernel(OpLaunch launch, int64_t count) {
    if (thread_index() < count)
        Body(&launch, thread_index());
}

template <void (*Body)(const OpLaunch *, int64_t)>
void for_each(cudaStream_t stream, const OpLaunch *launch, int64_t count) {
    launch_threads(stream, each_kernel<Body>, count, *launch, count);
}

// A block gives one expert's choices their rows, and a thread looks through a run of tokens.
__global__ void sort_kernel(OpLaunch launch) {
    __shared__ int32_t lower[BLOCK], own[BLOCK], real[BLOCK]; // each thread's counts
    int32_t expert = static_cast<int32_t>(blockIdx.x), choices = launch.attributes.choices;
    Route *routes = static_cast<Route *>(launch.outputs[1]);
    int64_t tokens = token_count(&launch), run = (tokens + BLOCK - 1) / BLOCK;
    int64_t first = size_min(threadIdx.x * run, tokens) * choices;
    int64_t end = size_min((threadIdx.x + 1) * run, tokens) * choices;
    int32_t before = 0, count = 0, load = 0;
    for (int64_t i = first; i < end; i++) {
        int32_t chosen = routes[i].expert;
        before += chosen < expert;
        count += chosen == expert;
        load += chosen == expert && !is_padding(&launch, i / choices);
    }
    lower[threadIdx.x] = before;
    own[threadIdx.x] = count;
    real[threadIdx.x] = load;
    __syncthreads();
    int32_t row = 0;
    load = 0;
    for (unsigned thread = 0; thread < BLOCK; thread++) {
        row += lower[thread] + (thread < threadIdx.x ? own[thread] : 0);
        load += real[thread];
    }
    for (int64_t i = first; i < end; i++)
        if (routes[i].expert == expert)
            routes[i].row = row++;
    if (threadIdx.x == BLOCK - 1) {
        static_cast<int32_t *>(launch.outputs[2])[expert] = row;
        static_cast<int32_t *>(launch.outputs[3])[expert] = load;
    }
}

__global__ void balance_kernel(OpLaunch launch, int64_t targets) {
    if (threadIdx.x == 0)
        balance(&launch, targets);
}

// A warp has one term of one token.
template <typename P> __global__ void combine_backward_kernel(OpLaunch launch) {
    int64_t terms = launch.attributes.choices + 1, token = thread_index() / WARP / terms;
    auto term = static_cast<int32_t>(thread_index() / WARP % terms);
    if (token >= token_count(&launch))
        return;
    float product = 0;
    for (int64_t column = threadIdx.x % WARP * P::size; column < launch.attributes.width;
         column += WARP * P::size)
        product += total(
            Bodies<P::size>::combine_backward_term(span_of_pack<P>(launch, token, column), term)
                .lanes);
    product = join_lanes(product, Plus{});
    if (threadIdx.x % WARP == 0)
        Bodies<1>::combine_backward_weight(span_of_pack<P>(launch, token, 0), term, product);
}

} // namespace

void cuda_routing(cudaStream_t stream, const OpLaunch *launch) {
    int64_t tokens = token_count(launch), experts = launch->attributes.experts;
    switch (launch->kind) {
    case OP_ROUTE:
        for_each<route_token>(stream, launch, tokens);
        launch_kernel(stream, sort_kernel, extent(experts), extent(BLOCK), *launch);
        break;
    case OP_ROUTE_BACKWARD:
        for_each<route_token_backward>(stream, launch, tokens);
        break;
    case OP_TALLY:
        for_each<tally_token>(stream, launch, tokens);
        for_each<tally_expert>(stream, launch, experts);
        break;
    case OP_TALLY_BACKWARD:
        for_each<tally_token_backward>(stream, launch, tokens);
        break;
    default:
        launch_threads(stream, balance_kernel, 1, *launch,
                       count_targets(launch->host_slots, tokens));
    }
}

void cuda_combine_backward(cudaStream_t stream, const OpLaunch *launch) {
    int64_t warps = token_count(launch) * (launch->attributes.choices + 1);
    with_packs(launch->type, allow_wide(launch, {launch->attributes.width}), [&](auto packs) {
        launch_threads(stream, combine_backward_kernel<decltype(packs)>, warps * WARP, *launch);
    });
}
