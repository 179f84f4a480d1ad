// Remembers, for each shape, whether the fused kernel runs it. A verdict is never dropped, so that
// a backward op always takes the path that its forward op took.
#include "device/cuda/fused_attention.h"

#include "device/cuda/fused_buckets.h"
#include "device/cuda/fused_trial.h"
#include "device/cuda/fused_workspace.h"

#include <stdlib.h>

typedef struct {
    FusedShape shape;
    bool trusted; // its class passed the trial
    bool fused;
    FusedPieces pieces;
} Verdict;

typedef enum {
    REASON_FP32,
    REASON_CAP,
    REASON_HEAD_SIZE,
    REASON_NO_KERNEL,
    REASON_TRIAL,
    REASON_SHAPE,
    REASON_LENGTH,
    REASON_COUNT
} Reason;

struct FusedAttention {
    FusedKernel *kernel;
    Error obstacle; // why there is no kernel
    bool deterministic;
    Progress progress;
    Pool pool;
    ARRAY(Verdict) verdicts;
    Examples examples; // the latest launch's
    bool noted[REASON_COUNT];
};

Status fused_attention_create(FusedKernel *kernel, const GpuSetup *setup, FusedAttention **fused,
                              Error *error) {
    *fused = calloc(1, sizeof **fused);
    if (!*fused) {
        if (kernel)
            kernel->destroy(kernel);
        return FAIL_NO_MEMORY(error);
    }
    (*fused)->kernel = kernel;
    (*fused)->obstacle = kernel ? (Error){0} : *error;
    (*fused)->deterministic = setup->deterministic;
    (*fused)->progress = setup->progress ? *setup->progress : (Progress){0};
    return STATUS_OK;
}

void fused_attention_destroy(FusedAttention *fused) {
    if (!fused)
        return;
    if (fused->kernel)
        fused->kernel->destroy(fused->kernel);
    pool_free(&fused->pool);
    free(fused);
}

// Gives whom to tell this reason for tiling: nobody, after the first time.
static const Progress *once(FusedAttention *fused, Reason reason) {
    bool noted = fused->noted[reason];
    fused->noted[reason] = true;
    return noted ? NULL : &fused->progress;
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
    for (int32_t i = 0; i < fused->verdicts.count; i++) {
        if (same(&fused->verdicts.items[i].shape, shape))
            return &fused->verdicts.items[i];
    }
    return NULL;
}

static Verdict judge(CudaContext *context, const OpLaunch *launch) {
    FusedAttention *fused = context->fused_attention;
    Verdict verdict = {.shape = fused_shape(launch, fused->deterministic)};
    const Verdict *relative = find(fused, &verdict.shape, same_class);
    if (relative && !relative->trusted)
        return verdict;
    Error error;
    verdict.trusted = relative || fused_trial(context, fused->kernel, launch, fused->deterministic,
                                              &error) == STATUS_OK;
    Reason reason = REASON_TRIAL;
    if (verdict.trusted) {
        Status status = fused_pieces_prepare(fused->kernel, launch, fused->deterministic,
                                             &verdict.pieces, &error);
        verdict.fused = status == STATUS_OK;
        reason = status == STATUS_NO_MEMORY ? REASON_LENGTH : REASON_SHAPE;
    }
    if (!verdict.fused && !cuda_failed(context))
        progress_note(once(fused, reason),
                      "Attention over %d tokens is tiled, which is slower, as the fused kernel "
                      "failed: %s",
                      launch->length, error.message);
    return verdict;
}

static void fail_for_memory(CudaContext *context) {
    Error error;
    cuda_fail(context, FAIL_NO_MEMORY(&error), &error);
}

// Gives the kernels for a launch on full rows, or NULL if it must be tiled. They may move at the
// next call.
static const FusedPieces *pieces_for(CudaContext *context, const OpLaunch *launch) {
    FusedAttention *fused = context->fused_attention;
    FusedShape shape = fused_shape(launch, fused->deterministic);
    const Verdict *verdict = find(fused, &shape, same_shape);
    if (!verdict) {
        Verdict made = judge(context, launch);
        if (!ARRAY_PUSH(&fused->pool, &fused->verdicts, made)) {
            fail_for_memory(context);
            return NULL;
        }
        verdict = &fused->verdicts.items[fused->verdicts.count - 1];
    }
    return verdict->fused ? &verdict->pieces : NULL;
}

bool fused_attention_takes_rows(const OpLaunch *launch) {
    for (int64_t end = launch->length; end <= token_count(launch); end += launch->length) {
        if (launch->host_slots[end - 1].position != launch->length - 1)
            return false;
    }
    return launch->length % FUSED_LENGTH_STEP == 0;
}

// All of a launch takes one path, so this comes before any of it is queued.
static bool prepare_buckets(CudaContext *context, const OpLaunch *launch) {
    FusedAttention *fused = context->fused_attention;
    if (!examples_find(&fused->pool, &fused->examples, launch)) {
        fail_for_memory(context);
        return false;
    }
    for (Bucket bucket = {0}; bucket_next(launch, &fused->examples, &bucket);) {
        if (!pieces_for(context, &bucket.dense))
            return false;
    }
    return true;
}

static Status queue_buckets(CudaContext *context, const OpLaunch *launch, Error *error) {
    FusedAttention *fused = context->fused_attention;
    for (Bucket bucket = {0}; bucket_next(launch, &fused->examples, &bucket);)
        TRY(bucket_queue(fused->kernel, pieces_for(context, &bucket.dense), context->stream, launch,
                         &fused->examples, &bucket, error));
    return lone_slots_queue(context->stream, launch, &fused->examples, error);
}

static bool suits(FusedAttention *fused, const OpLaunch *launch) {
    if (launch->type == TYPE_FP32)
        progress_note(once(fused, REASON_FP32),
                      "Attention is tiled, which is slower, as it is in fp32, and the fused kernel "
                      "takes --precision bf16 or fp16");
    else if (launch->attributes.cap > 0)
        progress_note(once(fused, REASON_CAP),
                      "Attention is tiled, which is slower, as its scores have a soft cap");
    else if (!fused_attention_suits(&launch->attributes, launch->type))
        progress_note(once(fused, REASON_HEAD_SIZE),
                      "Attention is tiled, which is slower, as the head size is %d, and the fused "
                      "kernel takes multiples of 8 up to %d",
                      launch->attributes.head_size, FUSED_WIDEST_HEAD);
    else if (!fused->kernel)
        progress_note(once(fused, REASON_NO_KERNEL),
                      "Attention is tiled, which is slower, as cuDNN cannot be used: %s",
                      fused->obstacle.message);
    else
        return true;
    return false;
}

bool fused_attention_launch(CudaContext *context, const OpLaunch *launch) {
    FusedAttention *fused = context->fused_attention;
    if (!fused || !suits(fused, launch))
        return false;
    Error error;
    Status status;
    if (fused_attention_takes_rows(launch)) {
        const FusedPieces *pieces = pieces_for(context, launch);
        if (!pieces)
            return false;
        status = fused_pieces_queue(fused->kernel, pieces, context->stream, launch, &error);
    } else {
        if (!prepare_buckets(context, launch))
            return false;
        status = queue_buckets(context, launch, &error);
    }
    if (status != STATUS_OK) {
        error_prefix(&error, "fused attention failed (SHARDLINE_CUDNN=off avoids it)");
        cuda_fail(context, status, &error);
    }
    return true;
}
