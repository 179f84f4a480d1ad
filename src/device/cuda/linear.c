// The three products of a linear layer.
#include "device/cuda/linear.h"

#include "device/cuda/kernels/kernels.h"
#include "device/cuda/matmul.h"

static int64_t token_count(const OpLaunch *launch) {
    return (int64_t)launch->rows * launch->length;
}

static CudaMatrix input_matrix(const OpLaunch *launch, int slot, int64_t width, bool transposed) {
    return (CudaMatrix){.data = launch->inputs[slot],
                        .type = launch->type,
                        .stride = width,
                        .transposed = transposed};
}

static CudaMatrix output_matrix(const OpLaunch *launch, DataType type, int64_t width) {
    return (CudaMatrix){.data = launch->outputs[0], .type = type, .stride = width};
}

// As [width, out_width].
static CudaMatrix weight_matrix(const OpLaunch *launch) {
    const OpAttributes *attributes = &launch->attributes;
    return attributes->inputs_first ? input_matrix(launch, 1, attributes->out_width, false)
                                    : input_matrix(launch, 1, attributes->width, true);
}

// y = x·weight + bias
void cuda_linear(CudaContext *context, const OpLaunch *launch) {
    int64_t width = launch->attributes.width, out_width = launch->attributes.out_width;
    CudaMatmul matmul = {.rows = token_count(launch),
                         .columns = out_width,
                         .depth = width,
                         .a = input_matrix(launch, 0, width, false),
                         .b = weight_matrix(launch),
                         .c = output_matrix(launch, launch->type, out_width),
                         .bias = launch->inputs[2]};
    cuda_multiply(context, &matmul);
}

// dx = dy·weightᵀ
void cuda_linear_backward(CudaContext *context, const OpLaunch *launch) {
    int64_t width = launch->attributes.width, out_width = launch->attributes.out_width;
    CudaMatmul matmul = {.rows = token_count(launch),
                         .columns = width,
                         .depth = out_width,
                         .a = input_matrix(launch, 0, out_width, false),
                         .b = weight_matrix(launch),
                         .c = output_matrix(launch, launch->type, width)};
    matmul.b.transposed = !matmul.b.transposed;
    cuda_multiply(context, &matmul);
}

// dweight = xᵀ·dy, or its transpose dyᵀ·x. cuBLASLt's epilogue for dbias cannot accumulate.
void cuda_linear_weight_backward(CudaContext *context, const OpLaunch *launch) {
    cuda_bias_gradient(context->stream, launch);
    if (!cuda_check(context, cudaGetLastError(), "launch a bias's gradient") || !launch->outputs[0])
        return;
    int64_t widths[] = {launch->attributes.out_width, launch->attributes.width}; // of dy and x
    int left = launch->attributes.inputs_first, right = !left;
    CudaMatmul matmul = {.rows = widths[left],
                         .columns = widths[right],
                         .depth = token_count(launch),
                         .a = input_matrix(launch, left, widths[left], true),
                         .b = input_matrix(launch, right, widths[right], false),
                         .c = output_matrix(launch, TYPE_FP32, widths[right]),
                         .accumulate = launch->accumulate[0]};
    cuda_multiply(context, &matmul);
}
