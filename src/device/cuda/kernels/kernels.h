// The kernels' launchers. Each queues work on a stream, does nothing for a count of 0, and leaves a
// failure for cudaGetLastError. Pointers need only their element's alignment, but operands that
// lie on 16 bytes and have widths that are multiples of 8 take a faster path.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "device/cuda/scratch.h"
#include "device/ops/orthogonalise.h"

// Each of these runs a whole op, whose workspace is cuda_scratch_bytes.
void cuda_light(cudaStream_t stream, const OpLaunch *launch); // any light op
void cuda_rope(cudaStream_t stream, const OpLaunch *launch);  // and its backward op
void cuda_embed_backward(cudaStream_t stream, const OpLaunch *launch);
void cuda_norm(cudaStream_t stream, const OpLaunch *launch);
void cuda_norm_backward(cudaStream_t stream, const OpLaunch *launch);
void cuda_cached_attention(cudaStream_t stream, const OpLaunch *launch);
void cuda_qk_norm(cudaStream_t stream, const OpLaunch *launch);
void cuda_qk_norm_backward(cudaStream_t stream, const OpLaunch *launch);
void cuda_pair_loss(cudaStream_t stream, const OpLaunch *launch);
void cuda_routing(cudaStream_t stream, const OpLaunch *launch); // any op of device/ops/routing.h
void cuda_combine_backward(cudaStream_t stream, const OpLaunch *launch);
void cuda_convolve(cudaStream_t stream, const OpLaunch *launch);   // and its backward op
void cuda_delta_rule(cudaStream_t stream, const OpLaunch *launch); // likewise

// Follows attention that has passed over its sinks, in either direction. Buckets lay log_sums out
// as [tokens, heads], and the other paths as [rows, heads, length].
void cuda_sinks(cudaStream_t stream, const OpLaunch *launch, bool in_buckets);

// Makes the dbias of an OP_LINEAR_WEIGHT_BACKWARD. It uses the start of the workspace.
void cuda_bias_gradient(cudaStream_t stream, const OpLaunch *launch);

void cuda_widen_nf4(cudaStream_t stream, const Widening *widening);

// Casts `from` [rows, columns] to the type of `to`, and overwrites `to` or adds to it. The two must
// not overlap or be transposed. A stride of 0 repeats one row of `from`; an absent one is zeros.
void cuda_cast(cudaStream_t stream, Matrix to, Matrix from, int64_t rows, int64_t columns,
               bool accumulate);

// Row r of a chunk of the head is the token listed[r], which is -1 for a spare row. Without a list,
// it is the token first + r.
typedef struct {
    const int32_t *listed;
    int64_t first;
} ChunkTokens;

void cuda_cap_logits(cudaStream_t stream, const OpLaunch *launch, const HeadChunk *chunk); // if any

// Gives the losses or the values of a head_launch for `count` rows of capped logits,
// cuda_logit_stride apart. If a gradient is wanted, that of each row is left at the row's start, in
// the launch's type.
void cuda_cross_entropy(cudaStream_t stream, const OpLaunch *launch, ChunkTokens tokens,
                        int64_t count, float *logits);

// The attention groups that are worked on together. Group g is key head g % kv_heads of row
// g / kv_heads.
typedef struct {
    CudaAttentionGroup shape;
    int64_t first, count;
} CudaGroups;

// Describes queries, keys or values whose rows are `stride` elements apart, with `per_group` heads
// for each key head. Grouped, they are [groups, length, per_group, head_size], padded with zeros.
typedef struct {
    int64_t stride, per_group;
} CudaHeads;

// Its arrays are [groups, queries, sharers, keys].
typedef struct {
    Range queries, keys;      // places in a row; all four ends are multiples of CUDA_SIDE_MULTIPLE
    float *scores, *dweights; // queries·keysᵀ and dy·valuesᵀ
    void *weights, *dscores;  // probabilities after dropout, and the scaled scores' gradient
    float *log_sums;          // the whole op's
} CudaTile;

void cuda_group_heads(cudaStream_t stream, const OpLaunch *launch, const CudaGroups *groups,
                      CudaHeads heads, void *grouped, const void *plain);
void cuda_ungroup_heads(cudaStream_t stream, const OpLaunch *launch, const CudaGroups *groups,
                        CudaHeads heads, void *plain, const float *grouped);
// Makes a tile's weights and, forward, its log_sums or, backward, its dscores.
void cuda_softmax(cudaStream_t stream, const OpLaunch *launch, const CudaGroups *groups,
                  const CudaTile *tile);

// These do what Device's functions of the same names do. Without `settings`, the squares are those
// of the values as they are.
void cuda_add_squares(cudaStream_t stream, const void *gradient, DataType type, int64_t count,
                      const StepSettings *settings, ExactSum *sum);
void cuda_decide_clipping(cudaStream_t stream, const ExactSum *squares, const ExactSum *loss,
                          const StepSettings *settings, Clipping *clipping);
void cuda_update(cudaStream_t stream, const UpdateLaunch *launch);
void cuda_convert(cudaStream_t stream, const ConvertLaunch *launch);

// Fills an iteration's `start`, once its `squares` have been summed.
void cuda_start_iteration(cudaStream_t stream, const OrthogonaliseLaunch *launch,
                          const Iteration *iteration);

#ifdef __cplusplus
}
#endif
