// Rotary position embeddings. A block rotates one token, whose heads all share its sines and
// cosines.
#include "device/cuda/kernels/packs.cuh"
#include "device/rope.h"

namespace {

enum { MOST_PAIRS = 128 }; // in one launch

// The frequencies come from the host, whose last bit a GPU's pow might not match.
struct Pairs {
    int first, count;
    float frequencies[MOST_PAIRS];
};

template <typename P>
__global__ void rope_kernel(OpLaunch launch, int64_t width, int heads, Pairs pairs) {
    __shared__ float sines[MOST_PAIRS], cosines[MOST_PAIRS];
    const OpAttributes &attributes = launch.attributes;
    int thread = static_cast<int>(threadIdx.x), threads = static_cast<int>(blockDim.x);
    float position = float(launch.slots[blockIdx.x].position);
    for (int pair = thread; pair < pairs.count; pair += threads) {
        float sine, cosine;
        sincosf(__fmul_rn(position, pairs.frequencies[pair]), &sine, &cosine);
        sines[pair] = launch.kind == OP_ROPE ? sine : -sine;
        cosines[pair] = cosine;
    }
    __syncthreads();
    for (int index = thread * P::size; index < heads * pairs.count; index += threads * P::size) {
        int head = index / pairs.count, pair = index % pairs.count;
        int64_t at_a = blockIdx.x * width + head * attributes.head_size + pairs.first + pair;
        int64_t at_b = at_a + attributes.head_size / 2;
        auto a = P::load(launch.inputs[0], at_a), b = P::load(launch.inputs[0], at_b);
        if (head < attributes.heads + attributes.kv_heads) {
#pragma unroll
            for (int i = 0; i < P::size; i++) {
                float turned = a[i] * cosines[pair + i] - b[i] * sines[pair + i];
                b[i] = b[i] * cosines[pair + i] + a[i] * sines[pair + i];
                a[i] = turned;
            }
        }
        P::store(launch.outputs[0], at_a, a);
        P::store(launch.outputs[0], at_b, b);
    }
}

} // namespace

void cuda_rope(cudaStream_t stream, const OpLaunch *launch) {
    const OpAttributes &attributes = launch->attributes;
    int all_pairs = attributes.head_size / 2;
    bool copies_values = launch->outputs[0] != launch->inputs[0];
    int heads = attributes.heads + (copies_values ? 2 : 1) * attributes.kv_heads;
    for (int first = 0; first < all_pairs; first += MOST_PAIRS) {
        Pairs pairs = {first, static_cast<int>(size_min(MOST_PAIRS, all_pairs - first)), {}};
        for (int i = 0; i < pairs.count; i++)
            pairs.frequencies[i] =
                rope_frequency(&attributes.rope, attributes.head_size, first + i);
        with_packs(launch->type, allow_wide(launch, {all_pairs}), [&](auto packs) {
            launch_kernel(stream, rope_kernel<decltype(packs)>, extent(token_count(*launch)),
                          extent(threads_for(heads * pairs.count / packs.size, BLOCK)), *launch,
                          op_qkv_width(&attributes), heads, pairs);
        });
    }
}
