// Cross entropy and its gradient. A block reads one token's logits twice, the second time from the
// cache, and writes the gradient over them.
#include "device/cuda/kernels/reduce.cuh"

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

__device__ Floats<WIDE> exponentials(Floats<WIDE> values) {
#pragma unroll
    for (int i = 0; i < WIDE; i++)
        values[i] = exponential(values[i]);
    return values;
}

template <typename P>
__global__ __launch_bounds__(LOSS_THREADS) void cross_entropy_kernel(OpLaunch launch,
                                                                     const Slot *slots,
                                                                     float *chunk, int64_t stride) {
    int32_t vocabulary = static_cast<int32_t>(launch.attributes.vocabulary);
    int32_t target = slots[blockIdx.x].target;
    int32_t first = static_cast<int32_t>(threadIdx.x * WIDE);
    int32_t step = static_cast<int32_t>(blockDim.x * WIDE);
    float *logits = chunk + blockIdx.x * stride;
    bool trains = launch.outputs[1] || launch.outputs[2] || launch.outputs[3];
    if (target == NO_TARGET) {
        for (int32_t entry = first; trains && entry < vocabulary; entry += step)
            P::store(logits, entry, {});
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
    float z_loss = launch.settings->z_loss, z = logf(sum) + greatest;
    if (threadIdx.x == 0 && launch.outputs[0]) {
        auto *loss = static_cast<ExactSum *>(launch.outputs[0]);
        float entropy = logf(sum) + (greatest - wanted);
        add_atomically(&loss[LOSS_TOTAL], exact_term(entropy + z_loss * z * z));
        add_atomically(&loss[LOSS_CROSS_ENTROPY], exact_term(entropy));
    }
    if (!trains)
        return;

    // The loss scale is applied before rounding, which keeps small probabilities in fp16's range.
    float scale = launch.settings->gradient_scale, factor = (1 + 2 * z_loss * z) / sum;
    auto next = load_logits(logits, first, vocabulary);
    for (int32_t entry = first; entry - first < vocabulary; entry += step) {
        auto gradient = exponentials(next - greatest) * factor;
        next = load_logits(logits, entry + step, vocabulary);
#pragma unroll
        for (int i = 0; i < WIDE; i++)
            gradient[i] -= entry + i == target ? 1.0F : 0.0F;
        __syncthreads(); // a 16-bit gradient lands on logits that another thread had to read
        if (entry < vocabulary)
            P::store(logits, entry, gradient * scale);
    }
}

} // namespace

void cuda_cross_entropy(cudaStream_t stream, const OpLaunch *launch, const Slot *slots,
                        int64_t count, float *logits) {
    int64_t threads = threads_for(divide_up(launch->attributes.vocabulary, 4 * WIDE), LOSS_THREADS);
    with_packs_of<WIDE>(launch->type, [&](auto packs) {
        launch_kernel(stream, cross_entropy_kernel<decltype(packs)>, extent(count), extent(threads),
                      *launch, slots, logits, cuda_logit_stride(&launch->attributes));
    });
}
