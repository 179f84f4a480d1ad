// The kernels around a fused kernel's buckets. In each, a block works on one token.
#include "device/cuda/kernels/buckets.h"

#include "device/cuda/kernels/masks.cuh"

namespace {

enum { MOST_THREADS = 128 };

template <bool Filling> __global__ void copy_kernel(BucketCopy copy) {
    int64_t row = blockIdx.y, position = blockIdx.x, padded_token = row * copy.length + position;
    int64_t token = copy.examples[row].begin + position;
    bool real = token < copy.examples[row].end;
    if (!Filling && !real)
        return;
    for (int i = 0; i < copy.matrix_count; i++) {
        BucketMatrix matrix = copy.matrices[i];
        uint4 *packed = static_cast<uint4 *>(matrix.packed);
        uint4 *padded = static_cast<uint4 *>(matrix.padded);
        int64_t stride = matrix.stride / WIDE;
        for (int64_t pack = threadIdx.x; pack < matrix.width / WIDE; pack += blockDim.x) {
            if (Filling)
                store_at_once(padded + padded_token * stride + pack,
                              real ? packed[token * stride + pack] : uint4{});
            else
                store_at_once(packed + token * stride + pack, padded[padded_token * stride + pack]);
        }
    }
    for (int64_t head = threadIdx.x; copy.packed_log_sums && head < copy.heads;
         head += blockDim.x) {
        float *padded = copy.padded_log_sums + (row * copy.heads + head) * copy.length + position;
        if (Filling)
            *padded = real ? copy.packed_log_sums[token * copy.heads + head] : 0;
        else
            copy.packed_log_sums[token * copy.heads + head] = *padded;
    }
    if (Filling && threadIdx.x == 0)
        copy.padded_slots[padded_token] = real ? copy.packed_slots[token] : Slot{};
}

template <bool Filling> void start_copy(cudaStream_t stream, const BucketCopy *copy) {
    launch_kernel(stream, copy_kernel<Filling>, extent(copy->length, copy->rows),
                  extent(threads_for(copy->matrices[0].width / WIDE, MOST_THREADS)), *copy);
}

// The one key gets all the weight, so y is the value, and the query and the key do not matter.
template <typename P> __global__ void lone_kernel(OpLaunch launch, LoneOperands operands) {
    int64_t token = blockIdx.x;
    if (!is_alone(&launch, token))
        return;
    const OpAttributes &attributes = launch.attributes;
    int64_t size = attributes.head_size, sharers = attributes.heads / attributes.kv_heads;
    bool backward = launch.kind == OP_ATTENTION_BACKWARD;
    for (int64_t column = threadIdx.x * WIDE; column < attributes.kv_heads * size;
         column += blockDim.x * WIDE) {
        int64_t kv_place = token * operands.kv_stride + column;
        Floats<WIDE> dvalue = {};
        for (int64_t sharer = 0; sharer < sharers; sharer++) {
            int64_t head = column / size * sharers + sharer, within = head * size + column % size;
            int64_t y_place = token * attributes.heads * size + within;
            float factor = dropout_factors<1>(launch, token, head, 0)[0];
            if (backward) {
                dvalue = dvalue + P::load(operands.dy, y_place) * factor;
                P::store(operands.dqueries, token * operands.query_stride + within, {});
            } else {
                P::store(operands.y, y_place, P::load(operands.values, kv_place) * factor);
                if (column % size == 0) // nothing reads it, but no output is left unwritten
                    operands.log_sums[token * attributes.heads + head] = 0;
            }
        }
        if (backward) {
            P::store(operands.dkeys, kv_place, {});
            P::store(operands.dvalues, kv_place, dvalue);
        }
    }
}

} // namespace

void cuda_fill_bucket(cudaStream_t stream, const BucketCopy *copy) {
    start_copy<true>(stream, copy);
}

void cuda_empty_bucket(cudaStream_t stream, const BucketCopy *copy) {
    start_copy<false>(stream, copy);
}

void cuda_attend_alone(cudaStream_t stream, const OpLaunch *launch, const LoneOperands *operands) {
    int64_t packs = int64_t{launch->attributes.kv_heads} * launch->attributes.head_size / WIDE;
    with_packs_of<WIDE>(launch->type, [&](auto packs_of_type) {
        launch_kernel(stream, lone_kernel<decltype(packs_of_type)>, extent(token_count(launch)),
                      extent(threads_for(packs, MOST_THREADS)), *launch, *operands);
    });
}
