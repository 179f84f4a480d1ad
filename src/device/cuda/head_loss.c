// The head and its loss, a chunk of tokens at a time. If enough tokens lack targets, a chunk holds
// copies of those that have one. Otherwise it is a plain run of tokens, whose x is read where it
// lies.
#include "device/cuda/composed.h"
#include "device/cuda/kernels/kernels.h"
#include "device/cuda/kernels/targets.h"
#include "device/cuda/matmul.h"
#include "device/ops/losses.h"

static HeadChunk lay_out_chunk(const OpLaunch *launch, Matrix x, int64_t rows, bool is_first) {
    int64_t stride = cuda_logit_stride(&launch->attributes);
    float *logits = launch->workspace;
    return (HeadChunk){.count = rows,
                       .x = x,
                       .dx = matrix_of(logits + rows * stride, TYPE_FP32, launch->attributes.width),
                       .logits = matrix_of(logits, TYPE_FP32, stride),
                       .dlogits =
                           matrix_of(logits, launch->type, stride * 4 / type_size(launch->type)),
                       .is_first = is_first};
}

// It leaves the chunk's dx in the workspace.
static void run_chunk(CudaContext *context, const OpLaunch *launch, HeadChunk chunk,
                      ChunkTokens tokens) {
    // The last few vocabulary entries get matmuls of their own, so the others' suit tensor cores.
    int64_t vocabulary = launch->attributes.vocabulary;
    int64_t even = vocabulary / CUDA_SIDE_MULTIPLE * CUDA_SIDE_MULTIPLE;
    HeadMatmuls parts[2];
    int32_t count = 0;
    if (even > 0)
        parts[count++] = head_matmuls(launch, &chunk, (Range){0, even});
    if (even < vocabulary)
        parts[count++] = head_matmuls(launch, &chunk, (Range){even, vocabulary});

    for (int32_t i = 0; i < count; i++)
        cuda_multiply(context, parts[i].logits);
    for (ChosenRun run = {0}; chosen_next_run(launch, &run);)
        cuda_multiply(context, chosen_matmuls(launch, &chunk, run).logits);
    cuda_cap_logits(context->stream, launch, &chunk);
    cuda_cross_entropy(context->stream, launch, tokens, chunk.count, chunk.logits.data);
    for (ChosenRun run = {0}; chosen_next_run(launch, &run);) {
        HeadMatmuls chosen = chosen_matmuls(launch, &chunk, run);
        cuda_multiply(context, chosen.dx);
        cuda_multiply(context, chosen.dweight);
        cuda_cast(context->stream, matrix_from(chunk.dlogits, 0, run.entries.begin),
                  matrix_of(NULL, launch->type, 0), chunk.count, range_size(run.entries), false);
    }
    for (int32_t i = 0; i < count; i++) {
        cuda_multiply(context, parts[i].dx);
        cuda_multiply(context, parts[i].dweight);
    }
}

static void run_all_tokens(CudaContext *context, const OpLaunch *launch) {
    int64_t tokens = token_count(launch), capacity = cuda_head_chunk(&launch->attributes, tokens);
    int64_t width = launch->attributes.width;
    Matrix x = matrix_of(launch->inputs[0], launch->type, width);
    Matrix dx = matrix_of(launch->outputs[1], launch->type, width);
    for (int64_t first = 0; first < tokens && !cuda_failed(context); first += capacity) {
        int64_t rows = size_min(capacity, tokens - first);
        HeadChunk chunk = lay_out_chunk(launch, matrix_from(x, first, 0), rows, first == 0);
        run_chunk(context, launch, chunk, (ChunkTokens){NULL, first});
        if (dx.data)
            cuda_cast(context->stream, matrix_from(dx, first, 0), chunk.dx, rows, width, false);
    }
}

// Moves `tokens` on to the longest next run that has at most `capacity` targets, and counts them.
static int64_t next_targets(const OpLaunch *launch, int64_t capacity, Range *tokens) {
    int64_t count = 0;
    for (tokens->begin = tokens->end; tokens->end < token_count(launch); tokens->end++) {
        bool has_target = launch->host_slots[tokens->end].target != NO_TARGET;
        if (has_target && count == capacity)
            break;
        count += has_target;
    }
    return count;
}

// Even without a target there is a chunk, whose matmuls clear the gradients.
static int64_t rows_for(int64_t targets) {
    return round_up(size_max(targets, 1), CUDA_HEAD_ROW_STEP);
}

static void run_targets(CudaContext *context, const OpLaunch *launch) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t tokens = token_count(launch), capacity = cuda_head_chunk(attributes, tokens);
    CudaHeadScratch at = cuda_head_scratch(attributes, launch->type, tokens);
    char *workspace = launch->workspace;
    int32_t *numbers = (int32_t *)(workspace + at.numbers);
    cuda_number_targets(context->stream, launch, numbers);
    TargetRows targets = {
        .numbers = numbers, .listed = (int32_t *)(workspace + at.tokens), .x = workspace + at.x};
    while (targets.tokens.end < tokens && !cuda_failed(context)) {
        targets.count = next_targets(launch, capacity, &targets.tokens);
        targets.rows = rows_for(targets.count);
        HeadChunk chunk =
            lay_out_chunk(launch, matrix_of(targets.x, launch->type, attributes->width),
                          targets.rows, targets.tokens.begin == 0);
        targets.dx = chunk.dx.data;
        cuda_gather_targets(context->stream, launch, &targets);
        run_chunk(context, launch, chunk, (ChunkTokens){targets.listed, 0});
        if (launch->outputs[1] || launch->kind == OP_HEAD_VALUES)
            cuda_scatter_targets(context->stream, launch, &targets);
    }
}

// A chunk's capacity is a multiple of the step or all the tokens, so the rounded rows fit in it.
void cuda_head_loss(CudaContext *context, const OpLaunch *launch) {
    const OpLaunch head = head_launch(launch);
    int64_t tokens = token_count(&head), targets = next_targets(&head, tokens, &(Range){0});
    if (rows_for(targets) < tokens)
        run_targets(context, &head);
    else
        run_all_tokens(context, &head);
}
