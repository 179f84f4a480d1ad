// Brings a piece's operands to the host, runs the reference op, and sends the results back.
#include "stand_in_kernel.h"

#include "base/size.h"
#include "support/check.h"
#include "support/reference_ops.h"

#include <math.h>
#include <stdlib.h>

void copy_and_wait(cudaStream_t stream, void *to, const void *from, int64_t bytes) {
    assert_int_equal(cudaMemcpyAsync(to, from, (size_t)bytes, cudaMemcpyDefault, stream), 0);
    assert_int_equal(cudaStreamSynchronize(stream), 0);
}

// Moves one operand between its strided place on the device and some columns of packed doubles.
static void exchange(cudaStream_t stream, const FusedShape *shape, const void *operand,
                     int64_t stride, double *packed, int64_t packed_stride, int64_t width,
                     bool store) {
    assert_int_equal((uintptr_t)operand % 16, 0);
    int64_t tokens = (int64_t)shape->rows * shape->length;
    int64_t bytes = ((tokens - 1) * stride + width) * 2;
    uint16_t *span = NULL;
    assert_int_equal(cudaMallocHost((void **)&span, (size_t)bytes), 0);
    copy_and_wait(stream, span, operand, bytes);
    for (int64_t i = 0; i < tokens * width; i++) {
        uint16_t *stored = &span[i / width * stride + i % width];
        double *exact = &packed[i / width * packed_stride + i % width];
        float value = (float)*exact;
        if (store) {
            floats_to_stored(stored, &value, shape->type, 1);
        } else {
            floats_from_stored(&value, stored, shape->type, 1);
            *exact = value;
        }
    }
    if (store)
        copy_and_wait(stream, (void *)operand, span, bytes);
    cudaFreeHost(span);
}

static uint64_t read_seed(cudaStream_t stream, const int64_t *seed) {
    uint64_t *pinned = NULL;
    assert_int_equal(cudaMallocHost((void **)&pinned, sizeof *pinned), 0);
    copy_and_wait(stream, pinned, seed, sizeof *pinned);
    uint64_t value = *pinned;
    cudaFreeHost(pinned);
    return value;
}

// Moves log_sums between the device's [rows, heads, length] and the reference's [tokens, heads].
static void exchange_log_sums(cudaStream_t stream, const FusedShape *shape, float *log_sums,
                              double *exact, bool store) {
    int64_t count = (int64_t)shape->rows * shape->heads * shape->length;
    float *pinned = NULL;
    assert_int_equal(cudaMallocHost((void **)&pinned, (size_t)count * sizeof *pinned), 0);
    copy_and_wait(stream, pinned, log_sums, count * (int64_t)sizeof *pinned);
    for (int64_t i = 0; i < count; i++) {
        int64_t token = i / shape->length / shape->heads * shape->length + i % shape->length;
        double *own = exact + token * shape->heads + i / shape->length % shape->heads;
        if (store)
            pinned[i] = (float)*own;
        else
            *own = pinned[i];
    }
    if (store)
        copy_and_wait(stream, log_sums, pinned, count * (int64_t)sizeof *pinned);
    cudaFreeHost(pinned);
}

static Status stand_in_queue(FusedKernel *kernel, const FusedPlan *plan, FusedDirection direction,
                             const FusedOperands *operands, void *stream, Error *error) {
    StandIn *self = (StandIn *)kernel;
    bool backward = direction == FUSED_BACKWARD;
    if (backward && self->behaviour == CANNOT_RUN_BACKWARD)
        return FAIL(error, STATUS_FAILED, "the launch was refused");
    self->runs++;
    self->latest_queries = operands->queries;
    const FusedShape *shape = plan->graphs;
    size_t kept = (size_t)plan->workspace_bytes[direction];
    assert_int_equal(cudaMemsetAsync(operands->workspace, 0xff, kept, stream), 0);
    int64_t tokens = (int64_t)shape->rows * shape->length;
    int64_t y_width = (int64_t)shape->heads * shape->head_size;
    int64_t width = y_width + 2 * (int64_t)shape->kv_heads * shape->head_size;
    double *x = calloc((size_t)(5 * tokens * width), sizeof *x);
    Slot *slots = calloc((size_t)tokens, sizeof *slots);
    assert_non_null(x);
    assert_non_null(slots);
    double *dy = x + tokens * width, *out = dy + tokens * width, *y = out + tokens * width;
    ReferenceOp op = {.kind = backward ? OP_ATTENTION_BACKWARD : OP_ATTENTION,
                      .attributes = {.heads = shape->heads,
                                     .kv_heads = shape->kv_heads,
                                     .head_size = shape->head_size,
                                     .window = shape->window + (self->behaviour == WIDE_WINDOW),
                                     .scale = shape->scale,
                                     .dropout = shape->dropout},
                      .tokens = tokens,
                      .slots = slots,
                      .inputs = {backward ? dy : x, x, [4] = y},
                      .outputs = {out},
                      .log_sums = y + tokens * width};
    for (int32_t t = 0; t < op.tokens; t++)
        slots[t] = (Slot){.position = t % shape->length, .example = t / shape->length};
    if (self->behaviour == COARSE_DROPOUT)
        op.attributes.dropout = roundf(shape->dropout * 16) / 16;
    if (shape->dropout > 0)
        op.settings.dropout_key = read_seed(stream, operands->seed);

    const int64_t edges[] = {0, y_width, (y_width + width) / 2, width};
    const int64_t strides[] = {shape->query_stride, shape->kv_stride, shape->kv_stride};
    const void *parts[] = {operands->queries, operands->keys, operands->values};
    void *gradients[] = {operands->dqueries, operands->dkeys, operands->dvalues};
    for (int32_t i = 0; i < 3; i++)
        exchange(stream, shape, parts[i], strides[i], x + edges[i], width, edges[i + 1] - edges[i],
                 false);
    if (backward) {
        exchange(stream, shape, operands->dy, shape->y_stride, dy, y_width, y_width, false);
        exchange(stream, shape, operands->y, shape->y_stride, y, y_width, y_width, false);
        exchange_log_sums(stream, shape, operands->log_sums, op.log_sums, false);
    }
    reference_run(&op);
    if (!backward) {
        exchange(stream, shape, operands->y, shape->y_stride, out, y_width, y_width, true);
        exchange_log_sums(stream, shape, operands->log_sums, op.log_sums, true);
    }
    for (int32_t i = 0; backward && i < 3; i++) {
        if (i != 1 || self->behaviour != NO_KEY_GRADIENTS)
            exchange(stream, shape, gradients[i], strides[i], out + edges[i], width,
                     edges[i + 1] - edges[i], true);
    }
    free(slots);
    free(x);
    return STATUS_OK;
}

static Status stand_in_prepare(FusedKernel *kernel, const FusedShape *shape, FusedPlan *plan,
                               Error *error) {
    StandIn *self = (StandIn *)kernel;
    assert_true(self->builds < MOST_PLANS);
    self->shapes[self->builds] = *shape;
    *plan = (FusedPlan){.graphs = &self->shapes[self->builds++]};
    // As in cuDNN, it keeps the scores' 16-bit gradients, or else fp32 sums for the queries'.
    int64_t heads = (int64_t)shape->rows * shape->heads;
    int64_t kept = shape->deterministic ? 2 * shape->length : 4 * shape->head_size;
    plan->workspace_bytes[FUSED_BACKWARD] =
        heads > self->most_heads ? GIB : heads * shape->length * kept;
    return self->behaviour == CANNOT_BUILD ? FAIL(error, STATUS_FAILED, "no engine") : STATUS_OK;
}

static void stand_in_destroy(FusedKernel *kernel) {
    (void)kernel;
}

StandIn stand_in_kernel(void) {
    return (StandIn){.kernel = {stand_in_destroy, stand_in_prepare, stand_in_queue},
                     .most_heads = INT32_MAX};
}
