// Linear ops: one matmul, or one for each piece of NF4 and for each expert.
#include "device/cuda/composed.h"
#include "device/cuda/kernels/kernels.h"
#include "device/cuda/matmul.h"

// cuBLASLt's own epilogue for dbias cannot accumulate.
static void run_layer(CudaContext *context, const OpLaunch *launch) {
    if (launch->kind == OP_LINEAR_WEIGHT_BACKWARD && launch->outputs[1]) {
        cuda_bias_gradient(context->stream, launch);
        cuda_check(context, cudaGetLastError(), "launch a bias's gradient");
    }
    if (!linear_widens(launch->kind, &launch->attributes)) {
        cuda_multiply(context, linear_matmul(launch));
        return;
    }
    int64_t columns = cuda_widened_columns(launch->kind, &launch->attributes);
    for (QuantizedPiece piece = {0};
         quantized_next_piece(launch, columns, launch->workspace, &piece);) {
        for (int32_t i = 0; i < piece.part_count; i++)
            cuda_widen_nf4(context->stream, &piece.parts[i]);
        cuda_check(context, cudaGetLastError(), "launch the widening of NF4");
        cuda_multiply(context, piece.matmul);
    }
}

static void run_idle_expert(CudaContext *context, const OpLaunch *launch) {
    for (int32_t slot = 0; slot < 2; slot++)
        context->device->fill(context->device, launch->outputs[slot], 0,
                              idle_expert_bytes(launch, slot));
}

// cuBLASLt must be told each expert's rows, so the host waits for the router.
static void run_experts(CudaContext *context, const OpLaunch *launch) {
    int32_t ends[MAX_EXPERTS], experts = launch->attributes.experts;
    context->device->download(context->device, ends, launch->inputs[4],
                              experts * (int64_t)sizeof *ends);
    for (int32_t expert = 0; expert < experts && !cuda_failed(context); expert++) {
        OpLaunch own = expert_launch(launch, ends, expert);
        (own.length > 0 ? run_layer : run_idle_expert)(context, &own);
    }
}

// A matmul's operands have one type, so a dy in fp32 is rounded into the workspace first.
static void run_on_rounded_dy(CudaContext *context, const OpLaunch *launch) {
    int64_t width = launch->attributes.out_width, tokens = token_count(launch);
    OpLaunch rounded = *launch;
    rounded.attributes.fp32 = false;
    rounded.inputs[0] = launch->workspace;
    rounded.workspace = (char *)launch->workspace +
                        cuda_rounded_dy_bytes(&launch->attributes, launch->type, tokens);
    cuda_cast(context->stream, matrix_of(rounded.inputs[0], launch->type, width),
              matrix_of(launch->inputs[0], TYPE_FP32, width), tokens, width, false);
    cuda_check(context, cudaGetLastError(), "launch a copy on the GPU");
    run_layer(context, &rounded);
}

void cuda_linear(CudaContext *context, const OpLaunch *launch) {
    AddendCopy copy = linear_addend_copy(launch);
    if (copy.to.data) {
        cuda_cast(context->stream, copy.to, copy.from, row_count(launch), copy.width, false);
        cuda_check(context, cudaGetLastError(), "launch a copy on the GPU");
    }
    if (launch->attributes.experts)
        run_experts(context, launch);
    else if (launch->kind != OP_LINEAR && result_type(launch) != launch->type)
        run_on_rounded_dy(context, launch);
    else
        run_layer(context, launch);
}
