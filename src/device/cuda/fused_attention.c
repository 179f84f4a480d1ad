// Remembers, for each shape, whether the fused kernel runs it. A verdict is never dropped, so that
// a backward op always takes the path that its forward op took.
#include "device/cuda/fused_attention.h"

#include "device/cuda/fused_trial.h"
#include "device/cuda/fused_workspace.h"

#include <stdlib.h>

enum { MOST_SHAPES = 128 }; // later ones are tiled

typedef struct {
    FusedShape shape;
    bool trusted; // its class passed the trial
    bool fused;
    FusedPieces pieces;
} Verdict;

struct FusedAttention {
    FusedKernel *kernel;
    Progress progress;
    int32_t count;
    Verdict verdicts[MOST_SHAPES];
};

Status fused_attention_create(FusedKernel *kernel, const Progress *progress, FusedAttention **fused,
                              Error *error) {
    *fused = calloc(1, sizeof **fused);
    if (!*fused) {
        kernel->destroy(kernel);
        return FAIL_NO_MEMORY(error);
    }
    (*fused)->kernel = kernel;
    (*fused)->progress = progress ? *progress : (Progress){0};
    return STATUS_OK;
}

void fused_attention_destroy(FusedAttention *fused) {
    if (fused)
        fused->kernel->destroy(fused->kernel);
    free(fused);
}

static bool same_class(const FusedShape *a, const FusedShape *b) {
    return a->type == b->type && a->heads == b->heads && a->kv_heads == b->kv_heads &&
           a->head_size == b->head_size && !a->window == !b->window && a->dropout == b->dropout &&
           a->query_stride == b->query_stride && a->kv_stride == b->kv_stride;
}

static bool same_shape(const FusedShape *a, const FusedShape *b) {
    return same_class(a, b) && a->rows == b->rows && a->length == b->length &&
           a->window == b->window && a->scale == b->scale;
}

static const Verdict *find(const FusedAttention *fused, const FusedShape *shape,
                           bool (*same)(const FusedShape *, const FusedShape *)) {
    for (int32_t i = 0; i < fused->count; i++) {
        if (same(&fused->verdicts[i].shape, shape))
            return &fused->verdicts[i];
    }
    return NULL;
}

static Verdict judge(CudaContext *context, const OpLaunch *launch) {
    FusedAttention *fused = context->fused_attention;
    Verdict verdict = {.shape = fused_shape(launch)};
    const Verdict *relative = find(fused, &verdict.shape, same_class);
    if (relative && !relative->trusted)
        return verdict;
    Error error;
    verdict.trusted = relative || fused_trial(context, fused->kernel, launch, &error) == STATUS_OK;
    verdict.fused = verdict.trusted && fused_pieces_prepare(fused->kernel, launch, &verdict.pieces,
                                                            &error) == STATUS_OK;
    if (!verdict.fused && !cuda_failed(context))
        progress_note(&fused->progress,
                      "Attention on %d rows of %d is tiled, which is slower, as the fused kernel "
                      "failed: %s",
                      launch->rows, launch->length, error.message);
    return verdict;
}

bool fused_attention_launch(CudaContext *context, const OpLaunch *launch) {
    FusedAttention *fused = context->fused_attention;
    if (!fused || !launch->one_example_a_row || launch->length % FUSED_LENGTH_STEP != 0 ||
        !fused_attention_suits(&launch->attributes, launch->type))
        return false;
    FusedShape shape = fused_shape(launch);
    const Verdict *verdict = find(fused, &shape, same_shape);
    if (!verdict && fused->count < MOST_SHAPES) {
        fused->verdicts[fused->count] = judge(context, launch);
        verdict = &fused->verdicts[fused->count++];
    }
    if (!verdict || !verdict->fused)
        return false;
    Error error;
    Status status =
        fused_pieces_queue(fused->kernel, &verdict->pieces, context->stream, launch, &error);
    if (status != STATUS_OK) {
        error_prefix(&error, "fused attention failed (SHARDLINE_CUDNN=off avoids it)");
        cuda_fail(context, status, &error);
    }
    return true;
}
