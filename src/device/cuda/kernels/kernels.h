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

// The dbias of an OP_LINEAR_WEIGHT_BACKWARD, if present. It uses the start of the workspace.
void cuda_bias_gradient(cudaStream_t stream, const OpLaunch *launch);
// Sets each row of y [rows, width] to `bias`, for a product to accumulate into.
void cuda_spread_bias(cudaStream_t stream, void *y, const void *bias, DataType type, int64_t rows,
                      int64_t width);
// Adds `bias` to each row of y [rows, width].
void cuda_add_bias(cudaStream_t stream, void *y, const void *bias, DataType type, int64_t rows,
                   int64_t width);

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
