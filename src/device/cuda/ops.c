// Hands each op to its own kernel, to the code that composes it of several, or to its shared body.
#include "device/attention.h"
#include "device/cuda/composed.h"
#include "device/cuda/fused_attention.h"
#include "device/cuda/gpu.h"
#include "device/cuda/kernels/kernels.h"
#include "device/cuda/matmul.h"

#include <stdio.h>

static void attention(CudaContext *context, const OpLaunch *launch) {
    bool fused = fused_attention_launch(context, launch);
    if (!fused)
        cuda_tiled_attention(context, launch);
    if (attention_operands(launch).sinks)
        cuda_sinks(context->stream, launch, fused && !fused_attention_takes_rows(launch));
}

static void embed(cudaStream_t stream, const OpLaunch *launch) {
    void (*kernel)(cudaStream_t, const OpLaunch *) =
        launch->kind == OP_EMBED ? cuda_light : cuda_embed_backward;
    kernel(stream, launch);
    for (ChosenRun run = {0}; chosen_next_run(launch, &run);) {
        OpLaunch part = chosen_embedding(launch, run);
        kernel(stream, &part);
    }
}

static void head_logits(CudaContext *context, const OpLaunch *launch) {
    int64_t width = launch->attributes.width;
    HeadChunk chunk = logits_chunk(launch);
    if (chunk.count == 0)
        return;
    Matrix x = matrix_of(launch->inputs[0], launch->type, width);
    for (LogitRun run = {0}; next_logit_run(launch, &run);)
        cuda_cast(context->stream, matrix_from(chunk.x, run.row, 0),
                  matrix_from(x, run.tokens.begin, 0), range_size(run.tokens), width, false);
    Range entries = {0, launch->attributes.vocabulary};
    cuda_multiply(context, head_matmuls(launch, &chunk, entries).logits);
    for (ChosenRun run = {0}; chosen_next_run(launch, &run);)
        cuda_multiply(context, chosen_matmuls(launch, &chunk, run).logits);
    cuda_cap_logits(context->stream, launch, &chunk);
}

// An op has one of the two functions, unless it is a light op.
static const struct {
    void (*kernel)(cudaStream_t stream, const OpLaunch *launch);
    void (*composed)(CudaContext *context, const OpLaunch *launch);
} ops[OP_KIND_COUNT] = {
    [OP_EMBED] = {.kernel = embed},
    [OP_EMBED_BACKWARD] = {.kernel = embed},
    [OP_LINEAR] = {.composed = cuda_linear},
    [OP_LINEAR_BACKWARD] = {.composed = cuda_linear},
    [OP_LINEAR_WEIGHT_BACKWARD] = {.composed = cuda_linear},
    [OP_NORM] = {.kernel = cuda_norm},
    [OP_NORM_BACKWARD] = {.kernel = cuda_norm_backward},
    [OP_QK_NORM] = {.kernel = cuda_qk_norm},
    [OP_QK_NORM_BACKWARD] = {.kernel = cuda_qk_norm_backward},
    [OP_ROPE] = {.kernel = cuda_rope},
    [OP_ROPE_BACKWARD] = {.kernel = cuda_rope},
    [OP_ATTENTION] = {.composed = attention},
    [OP_ATTENTION_BACKWARD] = {.composed = attention},
    [OP_CACHED_ATTENTION] = {.kernel = cuda_cached_attention},
    [OP_HEAD_LOSS] = {.composed = cuda_head_loss},
    [OP_HEAD_LOGITS] = {.composed = head_logits},
    [OP_HEAD_VALUES] = {.composed = cuda_head_loss},
    [OP_HEAD_VALUES_BACKWARD] = {.composed = cuda_head_loss},
    [OP_PAIR_LOSS] = {.kernel = cuda_pair_loss},
    [OP_ROUTE] = {.kernel = cuda_routing},
    [OP_ROUTE_BACKWARD] = {.kernel = cuda_routing},
    [OP_TALLY] = {.kernel = cuda_routing},
    [OP_TALLY_BACKWARD] = {.kernel = cuda_routing},
    [OP_BALANCE] = {.kernel = cuda_routing},
    [OP_COMBINE_BACKWARD] = {.kernel = cuda_combine_backward},
    [OP_CONVOLVE] = {.kernel = cuda_convolve},
    [OP_CONVOLVE_BACKWARD] = {.kernel = cuda_convolve},
    [OP_DELTA_RULE] = {.kernel = cuda_delta_rule},
    [OP_DELTA_RULE_BACKWARD] = {.kernel = cuda_delta_rule},
};

static void check_launch(CudaContext *context, const char *name) {
    cudaError_t result = cudaGetLastError();
    if (result == cudaSuccess)
        return;
    char action[64];
    snprintf(action, sizeof action, "launch %s on the GPU", name);
    cuda_check(context, result, action);
}

static void launch_op(Device *device, const OpLaunch *launch) {
    CudaContext *context = &gpu_select(device)->context;
    if (cuda_failed(context))
        return;
    if (ops[launch->kind].kernel)
        ops[launch->kind].kernel(context->stream, launch);
    else if (ops[launch->kind].composed)
        ops[launch->kind].composed(context, launch);
    else
        cuda_light(context->stream, launch);
    check_launch(context, op_describe(launch->kind)->name);
}

static void add_squares(Device *device, const void *gradient, DataType type, int64_t count,
                        const StepSettings *settings, ExactSum *sum) {
    CudaContext *context = &gpu_select(device)->context;
    if (cuda_failed(context))
        return;
    cuda_add_squares(context->stream, gradient, type, count, settings, sum);
    check_launch(context, "the gradient's norm");
}

static void decide_clipping(Device *device, const ExactSum *squares, const ExactSum *loss,
                            const StepSettings *settings, Clipping *clipping) {
    CudaContext *context = &gpu_select(device)->context;
    if (cuda_failed(context))
        return;
    cuda_decide_clipping(context->stream, squares, loss, settings, clipping);
    check_launch(context, "clipping");
}

static void update(Device *device, const UpdateLaunch *launch) {
    CudaContext *context = &gpu_select(device)->context;
    if (cuda_failed(context))
        return;
    cuda_update(context->stream, launch);
    check_launch(context, "the update");
}

static void convert(Device *device, const ConvertLaunch *launch) {
    CudaContext *context = &gpu_select(device)->context;
    if (cuda_failed(context))
        return;
    cuda_convert(context->stream, launch);
    check_launch(context, "a gradient's conversion");
}

static void orthogonalise(Device *device, const OrthogonaliseLaunch *launch) {
    CudaContext *context = &gpu_select(device)->context;
    if (cuda_failed(context))
        return;
    cuda_orthogonalise(context, launch);
    check_launch(context, "Muon's iteration");
}

Status gpu_open_ops(Gpu *gpu, const GpuSetup *setup, Error *error) {
    gpu->context.device = &gpu->device;
    gpu->device.launch = launch_op;
    gpu->device.add_squares = add_squares;
    gpu->device.decide_clipping = decide_clipping;
    gpu->device.update = update;
    gpu->device.convert = convert;
    gpu->device.orthogonalise = orthogonalise;
    TRY(matmuls_create(&gpu->context.matmuls, error));
    return fused_attention_open(setup, &gpu->context.fused_attention, error);
}

void gpu_close_ops(Gpu *gpu) {
    fused_attention_destroy(gpu->context.fused_attention);
    matmuls_destroy(gpu->context.matmuls);
}
