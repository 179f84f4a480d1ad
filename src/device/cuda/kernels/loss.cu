// Cross entropy and its gradient. A block reads one token's logits twice, the second time from the
// cache, and writes the gradient over them. A thread does all the work of a pair.
#include "device/cuda/kernels/reduce.cuh"
#include "device/ops/losses.h"

#include <float.h>

namespace {

enum { LOSS_THREADS = 1024 };

// The padding after the vocabulary may hold anything, so it is read as -∞.
__device__ Floats<WIDE> load_logits(const float *logits, int32_t first, int32_t vocabulary) {
    auto values = Packs<float, WIDE>::load_or_zeros(first < vocabulary ? logits : nullptr, first);
#pragma unroll
    for (int i = 0; i < WIDE; i++)
        values[i] = first + i < vocabulary ? values[i] : -INFINITY;
    return values;
}

__device__ Floats<WIDE> cap_slopes(Floats<WIDE> capped, float cap) {
#pragma unroll
    for (int i = 0; i < WIDE; i++)
        capped[i] = soft_cap_slope(capped[i], cap);
    return capped;
}

__device__ Floats<WIDE> exponentials(Floats<WIDE> values) {
#pragma unroll
    for (int i = 0; i < WIDE; i++)
        values[i] = exponential(values[i]);
    return values;
}

__device__ void add_losses(const OpLaunch &launch, LossTerms losses) {
    for (int sum = 0; sum < LOSS_SUM_COUNT; sum++)
        add_atomically(static_cast<ExactSum *>(launch.outputs[0]) + sum,
                       exact_term(losses.terms[sum]));
}

template <typename P>
__global__ __launch_bounds__(LOSS_THREADS) void cross_entropy_kernel(OpLaunch launch,
                                                                     ChunkTokens tokens,
                                                                     float *chunk, int64_t stride) {
    int32_t vocabulary = static_cast<int32_t>(launch.attributes.vocabulary);
    int64_t token = tokens.listed ? tokens.listed[blockIdx.x] : tokens.first + blockIdx.x;
    int32_t target = token < 0 ? NO_TARGET : launch.slots[token].target;
    int32_t first = static_cast<int32_t>(threadIdx.x * WIDE);
    int32_t step = static_cast<int32_t>(blockDim.x * WIDE);
    float *logits = chunk + blockIdx.x * stride;
    bool trains = head_trains(&launch);
    float dvalue = trains && target != NO_TARGET ? head_dvalue(&launch, token) : 0;
    float *value = launch.kind == OP_HEAD_VALUES && token >= 0 && threadIdx.x == 0
                       ? static_cast<float *>(launch.outputs[0]) + token
                       : nullptr;
    if (target == NO_TARGET || launch.attributes.scores) {
        if (value)
            *value = target == NO_TARGET ? 0 : logits[target];
        for (int32_t entry = first; trains && entry < vocabulary; entry += step) {
            Floats<WIDE> gradient;
#pragma unroll
            for (int i = 0; i < WIDE; i++)
                gradient[i] = entry + i == target ? dvalue : 0;
            P::store(logits, entry, gradient);
        }
        return;
    }

    float own_greatest = -FLT_MAX, own_sum = 0; // the sum of e^(logit - own_greatest)
#pragma unroll 2
    for (int32_t entry = first; entry < vocabulary; entry += step) {
        auto values = load_logits(logits, entry, vocabulary);
        float before = own_greatest;
#pragma unroll
        for (int i = 0; i < WIDE; i++)
            own_greatest = fmaxf(own_greatest, values[i]);
        own_sum = own_sum * exponential(before - own_greatest) +
                  total(exponentials(values - own_greatest));
    }
    float wanted = logits[target];
    float greatest = join_block(own_greatest, Greater{});
    float sum = join_block(own_sum * exponential(own_greatest - greatest), Plus{});
    float z_loss = launch.kind == OP_HEAD_LOSS ? launch.settings->z_loss : 0;
    float z = logf(sum) + greatest, entropy = logf(sum) + (greatest - wanted);
    if (threadIdx.x == 0 && launch.kind == OP_HEAD_LOSS && launch.outputs[0])
        add_losses(launch, {{launch.slots[token].weight * (entropy + z_loss * z * z), entropy,
                             wanted == greatest ? 1.0F : 0.0F}});
    if (value)
        *value = -entropy;
    if (!trains)
        return;

    // The loss scale is applied before rounding, which keeps small probabilities in fp16's range.
    float factor = (1 + 2 * z_loss * z) / sum;
    auto next = load_logits(logits, first, vocabulary);
    for (int32_t entry = first; entry - first < vocabulary; entry += step) {
        auto gradient = exponentials(next - greatest) * factor;
#pragma unroll
        for (int i = 0; i < WIDE; i++)
            gradient[i] -= entry + i == target ? 1.0F : 0.0F;
        if (launch.attributes.cap > 0)
            gradient = gradient * cap_slopes(next, launch.attributes.cap);
        next = load_logits(logits, entry + step, vocabulary);
        __syncthreads(); // a 16-bit gradient lands on logits that another thread had to read
        if (entry < vocabulary)
            P::store(logits, entry, gradient * -dvalue);
    }
}

__global__ void cap_kernel(float *logits, int64_t count, float cap) {
    if (thread_index() < count)
        logits[thread_index()] = soft_cap(logits[thread_index()], cap);
}

__global__ void pair_kernel(OpLaunch launch) {
    int64_t token = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    if (token < token_count(&launch))
        add_losses(launch, pair_loss(&launch, token));
}

} // namespace

void cuda_pair_loss(cudaStream_t stream, const OpLaunch *launch) {
    launch_kernel(stream, pair_kernel, extent(divide_up(token_count(launch), BLOCK)), extent(BLOCK),
                  *launch);
}

void cuda_cap_logits(cudaStream_t stream, const OpLaunch *launch, const HeadChunk *chunk) {
    int64_t count = chunk->count * chunk->logits.stride;
    if (launch->attributes.cap > 0)
        launch_threads(stream, cap_kernel, count, static_cast<float *>(chunk->logits.data), count,
                       launch->attributes.cap);
}

void cuda_cross_entropy(cudaStream_t stream, const OpLaunch *launch, ChunkTokens tokens,
                        int64_t count, float *logits) {
    int64_t threads = threads_for(divide_up(launch->attributes.vocabulary, 4 * WIDE), LOSS_THREADS);
    with_packs_of<WIDE>(launch->type, [&](auto packs) {
        launch_kernel(stream, cross_entropy_kernel<decltype(packs)>, extent(count), extent(threads),
                      *launch, tokens, logits, cuda_logit_stride(&launch->attributes));
    });
}
