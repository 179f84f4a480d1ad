// Attention with a KV cache. One kernel adds the slots' keys and values to the cache. In the other,
// a block has one query head of one token, and takes the keys that it sees BLOCK at a time.
#include "device/cuda/kernels/reduce.cuh"

extern "C" {
#include "device/attention.h"
}

namespace {

// Blocks along y have the keys and the values.
template <typename P>
__global__ void extend_kernel(OpLaunch launch, HeadMatrix keys, HeadMatrix values) {
    const OpAttributes &attributes = launch.attributes;
    int64_t token = blockIdx.x, size = attributes.head_size, width = attributes.kv_heads * size;
    Slot slot = launch.slots[token];
    HeadMatrix from = blockIdx.y == 0 ? keys : values;
    AttentionPart part = blockIdx.y == 0 ? PART_KEYS : PART_VALUES;
    for (int64_t column = threadIdx.x * P::size; column < width; column += blockDim.x * P::size) {
        int64_t head = cache_offset(&attributes, slot.example, part, column / size);
        P::store(launch.outputs[1], head + slot.position * size + column % size,
                 P::load(from.data, token * from.stride + column));
    }
}

template <typename P>
__device__ float score_of(const OpLaunch &launch, HeadMatrix queries, int64_t query, int64_t key) {
    float sum = 0;
    for (int64_t column = 0; column < launch.attributes.head_size; column += P::size)
        sum +=
            total(P::load(queries.data, query + column) * P::load(launch.outputs[1], key + column));
    return soft_cap(sum * launch.attributes.scale, launch.attributes.cap);
}

// A thread scores one key. Then each run of `lanes` threads mixes some of the keys' values, a pack
// of columns each. Blocks along z divide a head that has more packs than a block has threads.
template <typename P>
__global__ void __launch_bounds__(BLOCK)
    attend_kernel(OpLaunch launch, HeadMatrix queries, int lanes) {
    __shared__ float weights[BLOCK];
    __shared__ float parts[P::size][BLOCK];
    const OpAttributes &attributes = launch.attributes;
    int64_t token = blockIdx.x, head = blockIdx.y, size = attributes.head_size;
    int64_t kv_head = head / (attributes.heads / attributes.kv_heads);
    Slot slot = launch.slots[token];
    int64_t keys = cache_offset(&attributes, slot.example, PART_KEYS, kv_head);
    int64_t values = cache_offset(&attributes, slot.example, PART_VALUES, kv_head);
    int thread = static_cast<int>(threadIdx.x), run = thread / lanes, runs = BLOCK / lanes;
    int64_t column = (int64_t{blockIdx.z} * lanes + thread % lanes) * P::size;

    float greatest = -INFINITY, sum = 0; // the sum is of this thread's keys
    if (launch.inputs[3]) {              // the sink is a first key, without a value
        greatest = Packs<typename P::Element, 1>::load(launch.inputs[3], head)[0];
        sum = thread == 0 ? 1 : 0;
    }
    typename P::Values mixed = {};
    for (int64_t first = first_visible_key(&attributes, slot.position); first <= slot.position;
         first += BLOCK) {
        int64_t count = size_min(BLOCK, slot.position + 1 - first);
        float score = thread < count
                          ? score_of<P>(launch, queries, token * queries.stride + head * size,
                                        keys + (first + thread) * size)
                          : -INFINITY;
        float before = greatest;
        greatest = fmaxf(before, join_block(score, Greater{}));
        float shrink = exponential(before - greatest);
        weights[thread] = exponential(score - greatest);
        sum = sum * shrink + weights[thread];
        mixed = mixed * shrink;
        __syncthreads();
        for (int64_t key = run; key < count && column < size; key += runs)
            mixed = mixed + P::load(launch.outputs[1], values + (first + key) * size + column) *
                                weights[key];
    }
#pragma unroll
    for (int i = 0; i < P::size; i++)
        parts[i][thread] = mixed[i];
    sum = join_block(sum, Plus{}); // which also waits for the parts
    if (run > 0 || column >= size)
        return;
    for (int other = thread + lanes; other < BLOCK; other += lanes)
#pragma unroll
        for (int i = 0; i < P::size; i++)
            mixed[i] += parts[i][other];
    P::store(launch.outputs[0], (token * attributes.heads + head) * size + column,
             mixed * (1 / sum));
}

} // namespace

void cuda_cached_attention(cudaStream_t stream, const OpLaunch *launch) {
    const OpAttributes &attributes = launch->attributes;
    AttentionOperands operands = attention_operands(launch);
    with_packs(launch->type, allow_wide(launch, {attributes.head_size}), [&](auto packs) {
        using P = decltype(packs);
        int64_t count = attributes.head_size / P::size;
        int lanes = 1;
        while (lanes < count && lanes < BLOCK)
            lanes *= 2;
        launch_kernel(stream, extend_kernel<P>, extent(token_count(launch), 2),
                      extent(threads_for(attributes.kv_heads * count, BLOCK)), *launch,
                      operands.parts[PART_KEYS], operands.parts[PART_VALUES]);
        launch_kernel(stream, attend_kernel<P>,
                      extent(token_count(launch), attributes.heads, divide_up(count, lanes)),
                      extent(BLOCK), *launch, operands.parts[PART_QUERIES], lanes);
    });
}
