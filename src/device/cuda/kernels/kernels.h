// The kernels' launchers. Each queues work on a stream, does nothing for a count of 0, and leaves a
// failure for cudaGetLastError. Pointers need only their element's alignment, but operands that
// lie on 16 bytes and have widths that are multiples of 8 take a faster path.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "device/cuda/scratch.h"
#include "device/device.h"

// Whole ops. Their workspace is cuda_scratch_bytes.
void cuda_embed(cudaStream_t stream, const OpLaunch *launch);
void cuda_embed_backward(cudaStream_t stream, const OpLaunch *launch);
void cuda_norm(cudaStream_t stream, const OpLaunch *launch);
void cuda_norm_backward(cudaStream_t stream, const OpLaunch *launch);
void cuda_activation(cudaStream_t stream, const OpLaunch *launch); // and its backward op
void cuda_swiglu(cudaStream_t stream, const OpLaunch *launch);     // and its backward op
void cuda_qk_norm(cudaStream_t stream, const OpLaunch *launch);
void cuda_qk_norm_backward(cudaStream_t stream, const OpLaunch *launch);
void cuda_rope(cudaStream_t stream, const OpLaunch *launch); // and its backward op
void cuda_add(cudaStream_t stream, const OpLaunch *launch);
void cuda_scale(cudaStream_t stream, const OpLaunch *launch);
void cuda_dropout(cudaStream_t stream, const OpLaunch *launch);

// The dbias of an OP_LINEAR_WEIGHT_BACKWARD, if present. It uses the start of the workspace.
void cuda_bias_gradient(cudaStream_t stream, const OpLaunch *launch);
// Sets each row of y [rows, width] to `bias`, for a product to accumulate into.
void cuda_spread_bias(cudaStream_t stream, void *y, const void *bias, DataType type, int64_t rows,
                      int64_t width);
// Adds `bias` to each row of y [rows, width].
void cuda_add_bias(cudaStream_t stream, void *y, const void *bias, DataType type, int64_t rows,
                   int64_t width);

// Adds the loss of an OP_HEAD_LOSS for some tokens, given their logits in rows of
// cuda_logit_stride. If a gradient is wanted, that of each row is left at the row's start, in the
// launch's type.
void cuda_cross_entropy(cudaStream_t stream, const OpLaunch *launch, Range tokens, float *logits);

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

// As in Device.
void cuda_add_squares(cudaStream_t stream, const float *gradient, int64_t count,
                      const StepSettings *settings, ExactSum *sum);
void cuda_decide_clipping(cudaStream_t stream, const ExactSum *squares, const ExactSum *loss,
                          const StepSettings *settings, Clipping *clipping);
void cuda_update(cudaStream_t stream, const UpdateLaunch *launch);

// stored = values, rounded to `type`. The two must not overlap.
void cuda_floats_to_stored(cudaStream_t stream, void *stored, const float *values, DataType type,
                           int64_t count);
// values = stored, or values += stored. The two must not overlap.
void cuda_floats_from_stored(cudaStream_t stream, float *values, const void *stored, DataType type,
                             int64_t count, bool accumulate);

#ifdef __cplusplus
}
#endif
