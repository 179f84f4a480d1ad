// Sinks, as a step after attention without them. The forward op adds each sink to its head's
// log_sums, and shrinks y to match. Given those, the backward op needs no change but for dsinks.
#include "device/cuda/kernels/masks.cuh"
#include "device/cuda/kernels/reduce.cuh"

extern "C" {
#include "device/attention.h"
}

namespace {

struct Sinks {
    const void *values;
    HeadMatrix q, k, v, y, dy, dq, dk, dv;
    float *log_sums;
    bool in_buckets;
};

__device__ float &log_sum_of(const OpLaunch &launch, const Sinks &sinks, int64_t token,
                             int64_t head) {
    int64_t heads = launch.attributes.heads, length = launch.length;
    return sinks
        .log_sums[sinks.in_buckets ? token * heads + head
                                   : (token / length * heads + head) * length + token % length];
}

template <typename P> struct Heads {
    int64_t token, size;

    __device__ int64_t at(HeadMatrix matrix, int64_t head) const {
        return token * matrix.stride + head * size;
    }

    __device__ float dot(HeadMatrix a, int64_t a_head, HeadMatrix b, int64_t b_head) const {
        float sum = 0;
        for (int64_t i = 0; i < size; i += P::size)
            sum += total(P::load(a.data, at(a, a_head) + i) * P::load(b.data, at(b, b_head) + i));
        return sum;
    }
};

// Buckets leave out an example of one slot, whose score would not matter without a sink.
__device__ bool lacks_score(const OpLaunch &launch, const Sinks &sinks, int64_t token) {
    return sinks.in_buckets && is_alone(&launch, token);
}

// A thread has one head of one token.
template <typename P> __global__ void add_kernel(OpLaunch launch, Sinks sinks) {
    const OpAttributes &attributes = launch.attributes;
    int64_t token = thread_index() / attributes.heads, head = thread_index() % attributes.heads;
    if (token >= token_count(&launch))
        return;
    Heads<P> heads = {token, attributes.head_size};
    float sink = Packs<typename P::Element, 1>::load(sinks.values, head)[0];
    float &log_sum = log_sum_of(launch, sinks, token, head), before = log_sum;
    if (lacks_score(launch, sinks, token))
        before = attributes.scale *
                 heads.dot(sinks.q, head, sinks.k, head / (attributes.heads / attributes.kv_heads));
    log_sum = fmaxf(before, sink) + log1pf(expf(-fabsf(before - sink)));
    float shrink = expf(before - log_sum);
    for (int64_t i = heads.at(sinks.y, head); i < heads.at(sinks.y, head + 1); i += P::size)
        P::store(sinks.y.data, i, P::load(sinks.y.data, i) * shrink);
}

// A thread has one pack of one key head, in a token that is an example by itself.
template <typename P> __global__ void lone_backward_kernel(OpLaunch launch, Sinks sinks) {
    const OpAttributes &attributes = launch.attributes;
    int64_t size = attributes.head_size, sharers = attributes.heads / attributes.kv_heads;
    Place place = place_in_rows_of<P::size>(attributes.kv_heads * size);
    if (place.row >= token_count(&launch) || !lacks_score(launch, sinks, place.row))
        return;
    Heads<P> heads = {place.row, size};
    int64_t own = place.column / size, column = place.column % size;
    typename P::Values key = P::load(sinks.k.data, heads.at(sinks.k, own) + column);
    typename P::Values dkey = {}, dvalue = {};
    for (int64_t head = own * sharers; head < (own + 1) * sharers; head++) {
        float probability = expf(attributes.scale * heads.dot(sinks.q, head, sinks.k, own) -
                                 log_sum_of(launch, sinks, place.row, head));
        float weight = probability * dropout_factors<1>(launch, place.row, head, 0)[0];
        float dscore =
            attributes.scale * weight * (1 - probability) * heads.dot(sinks.dy, head, sinks.v, own);
        P::store(sinks.dq.data, heads.at(sinks.dq, head) + column, key * dscore);
        dkey = dkey + P::load(sinks.q.data, heads.at(sinks.q, head) + column) * dscore;
        dvalue = dvalue + P::load(sinks.dy.data, heads.at(sinks.dy, head) + column) * weight;
    }
    P::store(sinks.dk.data, heads.at(sinks.dk, own) + column, dkey);
    P::store(sinks.dv.data, heads.at(sinks.dv, own) + column, dvalue);
}

// A block has one head.
template <typename P> __global__ void gradient_kernel(OpLaunch launch, Sinks sinks) {
    int64_t head = blockIdx.x;
    float sink = Packs<typename P::Element, 1>::load(sinks.values, head)[0], sum = 0;
    for (int64_t token = threadIdx.x; token < token_count(&launch); token += BLOCK)
        sum -= expf(sink - log_sum_of(launch, sinks, token, head)) *
               Heads<P>{token, launch.attributes.head_size}.dot(sinks.dy, head, sinks.y, head);
    sum = join_block(sum, Plus{});
    float *dsink = static_cast<float *>(launch.outputs[3]) + head;
    if (threadIdx.x == 0)
        *dsink = launch.accumulate[3] ? *dsink + sum : sum;
}

} // namespace

void cuda_sinks(cudaStream_t stream, const OpLaunch *launch, bool in_buckets) {
    const OpAttributes &attributes = launch->attributes;
    AttentionOperands all = attention_operands(launch);
    const HeadMatrix *x = all.parts, *dx = all.gradients;
    Sinks sinks = {all.sinks, x[0],  x[1],  x[2],         all.y,     all.dy,
                   dx[0],     dx[1], dx[2], all.log_sums, in_buckets};
    int64_t tokens = token_count(launch);
    with_packs(launch->type, allow_wide(launch, {attributes.head_size}), [&](auto packs) {
        using P = decltype(packs);
        if (launch->kind == OP_ATTENTION)
            return launch_threads(stream, add_kernel<P>, tokens * attributes.heads, *launch, sinks);
        if (in_buckets)
            launch_threads(stream, lone_backward_kernel<P>,
                           tokens * attributes.kv_heads * attributes.head_size / P::size, *launch,
                           sinks);
        if (launch->outputs[3])
            launch_kernel(stream, gradient_kernel<P>, extent(attributes.heads), extent(BLOCK),
                          *launch, sinks);
    });
}
