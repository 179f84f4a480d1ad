// Runs both attentions on one input, and measures how far their results lie apart. Their dropout
// masks differ, so the fused kernel's rate is measured on an input of its own.
#include "device/cuda/fused_trial.h"

#include "base/random.h"
#include "device/attention.h"
#include "device/cuda/composed.h"
#include "device/cuda/fused_buckets.h"
#include "device/cuda/fused_workspace.h"
#include "device/cuda/scratch.h"
#include "device/dropout.h"

#include <math.h>

// One key more or less in the window moves results by about a fifth.
enum { ROWS = 2, LENGTH = 288, TOKENS = ROWS * LENGTH, WINDOW = 20 };

// Each spans two tiles. They make two buckets of one shape, the second with an empty row. The other
// slots are an example of one slot, and padding.
static const Range EXAMPLES[] = {{LENGTH, LENGTH + 256}, {0, 150}, {151, LENGTH}};

// Each path rounds probabilities, their gradients and its results, which puts them about two
// roundings apart.
enum { ALLOWED_ROUNDINGS = 8 };

typedef enum { PATH_TILED, PATH_FUSED, PATH_COUNT } Path;

// Byte offsets, the same in the device's block and in the host's copy of its first `shared` bytes.
// Separate queries, keys and values lie one after another in x, as do their gradients in dx.
typedef struct {
    int64_t slots, settings, x, dy, y[PATH_COUNT], dx[PATH_COUNT], log_sums[PATH_COUNT];
    int64_t shared, workspace, total;
} Layout;

typedef struct {
    OpLaunch launch; // without operands
    FusedShape shape;
    Layout at;
    char *host, *device;
    Pool pool;
    Examples examples;
    FusedPieces pieces; // of every bucket
} Trial;

static int64_t take(Layout *at, int64_t bytes) {
    int64_t offset = at->total;
    at->total += round_up(bytes, BUFFER_ALIGNMENT);
    return offset;
}

static Layout lay_out(const OpLaunch *launch, const FusedShape *shape) {
    int64_t size = type_size(launch->type);
    Layout at = {0};
    at.slots = take(&at, TOKENS * (int64_t)sizeof(Slot));
    at.settings = take(&at, sizeof(StepSettings));
    at.x = take(&at, TOKENS * op_qkv_width(&launch->attributes) * size);
    at.dy = take(&at, TOKENS * shape->y_stride * size);
    for (Path path = 0; path < PATH_COUNT; path++) {
        at.y[path] = take(&at, TOKENS * shape->y_stride * size);
        at.dx[path] = take(&at, TOKENS * op_qkv_width(&launch->attributes) * size);
        at.log_sums[path] = take(&at, TOKENS * type_size(TYPE_FP32) * shape->heads);
    }
    at.shared = at.total;
    OpKind larger = OP_ATTENTION_BACKWARD;
    const OpAttributes *attributes = &launch->attributes;
    int64_t tiled = cuda_scratch_bytes(larger, attributes, launch->type, ROWS, LENGTH);
    int64_t fused = fused_attention_workspace_bytes(larger, attributes, launch->type, ROWS, LENGTH,
                                                    shape->deterministic);
    at.workspace = take(&at, size_max(tiled, fused));
    return at;
}

// Uniform between -1.5 and 1.5.
static void draw(Trial *trial, int64_t offset, int64_t count) {
    uint16_t *stored = (uint16_t *)(trial->host + offset);
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = random_block((uint64_t)offset, (uint32_t)i, 0, 0, 0).words[0];
        float value = 3 * ((float)bits * 0x1p-32F - 0.5F);
        floats_to_stored(stored + i, &value, trial->launch.type, 1);
    }
}

static void write_inputs(Trial *trial) {
    memset(trial->host, 0xff, (size_t)trial->at.shared); // an unwritten result is a NaN
    Slot *slots = (Slot *)(trial->host + trial->at.slots);
    memset(slots, 0, TOKENS * sizeof *slots);
    for (int32_t i = 0; i < COUNT_OF(EXAMPLES); i++) {
        for (int32_t position = 0; position < range_size(EXAMPLES[i]); position++)
            slots[EXAMPLES[i].begin + position] = (Slot){.position = position, .example = i};
    }
    *(StepSettings *)(trial->host + trial->at.settings) = (StepSettings){0};
    draw(trial, trial->at.x, TOKENS * op_qkv_width(&trial->launch.attributes));
    draw(trial, trial->at.dy, TOKENS * trial->shape.y_stride);
}

static OpLaunch with_operands(const Trial *trial, char *base, Path path, OpKind kind) {
    const Layout *at = &trial->at;
    OpLaunch launch = trial->launch;
    launch.kind = kind;
    launch.slots = (const Slot *)(base + at->slots);
    launch.host_slots = (const Slot *)(trial->host + at->slots);
    launch.settings = (const StepSettings *)(base + at->settings);
    launch.workspace = trial->device + at->workspace;
    attention_set_operands(&launch, (AttentionArrays){.x = base + at->x,
                                                      .y = base + at->y[path],
                                                      .log_sums = base + at->log_sums[path],
                                                      .dx = base + at->dx[path],
                                                      .dy = base + at->dy});
    return launch;
}

static Status prepare(FusedKernel *kernel, Trial *trial, Error *error) {
    OpLaunch launch = with_operands(trial, trial->device, PATH_FUSED, OP_ATTENTION);
    if (!examples_find(&trial->pool, &trial->examples, &launch))
        return FAIL_NO_MEMORY(error);
    Bucket first = {0};
    bucket_next(&launch, &trial->examples, &first);
    return fused_pieces_prepare(kernel, &first.dense, trial->shape.deterministic, &trial->pieces,
                                error);
}

// The workspace is filled with NaNs first, as a plan's may hold anything.
static Status queue_fused(FusedKernel *kernel, cudaStream_t stream, const Trial *trial,
                          const OpLaunch *launch, Error *error) {
    size_t bytes = (size_t)(trial->at.total - trial->at.workspace);
    TRY(cuda_status(cudaMemsetAsync(launch->workspace, 0xff, bytes, stream),
                    "fill a trial's workspace", error));
    for (Bucket bucket = {0}; bucket_next(launch, &trial->examples, &bucket);)
        TRY(bucket_queue(kernel, &trial->pieces, stream, launch, &trial->examples, &bucket, error));
    return lone_slots_queue(stream, launch, &trial->examples, error);
}

// With dropout, this queues only the fused kernel's forward op.
static Status queue_ops(CudaContext *context, FusedKernel *kernel, Trial *trial, Error *error) {
    TRY(prepare(kernel, trial, error));
    size_t bytes = (size_t)trial->at.shared;
    cudaStream_t stream = context->stream;
    cudaError_t copied =
        cudaMemcpyAsync(trial->device, trial->host, bytes, cudaMemcpyHostToDevice, stream);
    TRY(cuda_status(copied, "copy a trial's input", error));
    const OpKind kinds[] = {OP_ATTENTION, OP_ATTENTION_BACKWARD};
    bool drops = trial->launch.attributes.dropout > 0;
    for (int32_t i = 0; i < (drops ? 1 : COUNT_OF(kinds)); i++) {
        OpLaunch tiled = with_operands(trial, trial->device, PATH_TILED, kinds[i]);
        OpLaunch fused = with_operands(trial, trial->device, PATH_FUSED, kinds[i]);
        if (!drops)
            cuda_tiled_attention(context, &tiled);
        TRY(queue_fused(kernel, stream, trial, &fused, error));
    }
    copied = cudaMemcpyAsync(trial->host, trial->device, bytes, cudaMemcpyDeviceToHost, stream);
    return cuda_status(copied, "copy a trial's results", error);
}

static Status run(CudaContext *context, FusedKernel *kernel, Trial *trial, Error *error) {
    Status status = queue_ops(context, kernel, trial, error);
    cuda_check(context, cudaStreamSynchronize(context->stream),
               "try fused attention (SHARDLINE_CUDNN=off avoids it)");
    return status;
}

// Compares both paths' results by the norm of their difference.
static Status compare(const Trial *trial, const char *name, const HeadMatrix results[PATH_COUNT],
                      int64_t heads, Error *error) {
    DataType type = trial->launch.type;
    int64_t stride = results[PATH_TILED].stride, width = heads * trial->shape.head_size;
    double difference = 0, size = 0;
    for (int64_t t = 0; t < TOKENS; t++) {
        for (int64_t i = t * stride; i < t * stride + width; i++) {
            float values[PATH_COUNT];
            for (Path path = 0; path < PATH_COUNT; path++)
                floats_from_stored(&values[path], results[path].data + i * type_size(type), type,
                                   1);
            double tiled = values[PATH_TILED], gap = values[PATH_FUSED] - tiled;
            difference += gap * gap;
            size += tiled * tiled;
        }
    }
    double distance = sqrt(difference / size);
    if (!isfinite(distance))
        return FAIL(error, STATUS_FAILED, "on a trial input its %s are not finite", name);
    if (distance <= ALLOWED_ROUNDINGS * (type == TYPE_BF16 ? 0x1p-8 : 0x1p-11))
        return STATUS_OK;
    return FAIL(error, STATUS_FAILED,
                "on a trial input its %s differ from tiled attention's by %.1f%%", name,
                100 * distance);
}

static Status compare_all(const Trial *trial, Error *error) {
    static const char *const names[] = {"query gradients", "key gradients", "value gradients"};
    OpLaunch by_tiles = with_operands(trial, trial->host, PATH_TILED, OP_ATTENTION_BACKWARD);
    OpLaunch by_kernel = with_operands(trial, trial->host, PATH_FUSED, OP_ATTENTION_BACKWARD);
    AttentionOperands tiled = attention_operands(&by_tiles), fused = attention_operands(&by_kernel);
    TRY(compare(trial, "outputs", (HeadMatrix[]){tiled.y, fused.y}, trial->shape.heads, error));
    for (int32_t part = 0; part < PART_COUNT; part++)
        TRY(compare(trial, names[part],
                    (HeadMatrix[]){tiled.gradients[part], fused.gradients[part]},
                    attention_part_heads(&trial->launch.attributes, part), error));
    return STATUS_OK;
}

// Where x is all ones, y is dropout's scale times the fraction of a query's keys that were kept. An
// example's first query has one key, so it shows the scale, unless every head has dropped that key.
static double measure_dropout(const Trial *trial, double *draws) {
    const FusedShape *shape = &trial->shape;
    const uint16_t *y = (const uint16_t *)(trial->host + trial->at.y[PATH_FUSED]);
    double kept = 0, scale = 0;
    for (int32_t i = 0; i < COUNT_OF(EXAMPLES); i++) {
        for (int64_t position = 0; position < range_size(EXAMPLES[i]); position++) {
            const uint16_t *row = y + (EXAMPLES[i].begin + position) * shape->y_stride;
            double seen = (double)size_min(position + 1, shape->window ? shape->window : LENGTH);
            for (int64_t column = 0; column < shape->y_stride; column += shape->head_size) {
                float value = 0;
                floats_from_stored(&value, row + column, shape->type, 1);
                scale = position == 0 ? fmax(scale, value) : scale;
                kept += value * seen;
                *draws += seen;
            }
        }
    }
    return 1 -
           kept / (scale > 0 ? scale : dropout_scale(trial->launch.attributes.dropout)) / *draws;
}

// Some of cuDNN's kernels silently round the rate to sixteenths.
static Status try_dropout(CudaContext *context, FusedKernel *kernel, Trial *trial, float rate,
                          Error *error) {
    uint16_t *x = (uint16_t *)(trial->host + trial->at.x);
    for (int64_t i = 0; i < TOKENS * op_qkv_width(&trial->launch.attributes); i++)
        floats_to_stored(x + i, &(float){1}, trial->launch.type, 1);
    trial->launch.attributes.dropout = rate;
    TRY(run(context, kernel, trial, error));
    double draws = 0, measured = measure_dropout(trial, &draws);
    // This allows five standard deviations, one rounding of y, and one step of a rate that is held
    // in 8 bits.
    if (fabs(measured - rate) <= 5 * sqrt(rate * (1 - rate) / draws) + 2 * 0x1p-8)
        return STATUS_OK;
    return FAIL(error, STATUS_FAILED,
                "on a trial input its dropout rate is %.3f, not %g; try a --dropout that is a "
                "multiple of 0.0625",
                measured, rate);
}

Status fused_trial(CudaContext *context, FusedKernel *kernel, const OpLaunch *launch,
                   bool deterministic, Error *error) {
    FusedShape real = fused_shape(launch, deterministic);
    Trial trial = {.launch = {.attributes = {.heads = real.heads,
                                             .kv_heads = real.kv_heads,
                                             .head_size = real.head_size,
                                             .separate_qkv = launch->attributes.separate_qkv,
                                             .window = real.window ? WINDOW : 0,
                                             .scale = 2 / sqrtf((float)real.head_size)},
                              .type = real.type,
                              .rows = ROWS,
                              .length = LENGTH}};
    trial.shape = fused_shape(&trial.launch, deterministic);
    trial.at = lay_out(&trial.launch, &trial.shape);
    const char *action = "allocate a trial's memory";
    Status status =
        cuda_status(cudaMallocHost((void **)&trial.host, (size_t)trial.at.shared), action, error);
    if (status == STATUS_OK)
        status =
            cuda_status(cudaMalloc((void **)&trial.device, (size_t)trial.at.total), action, error);
    if (status == STATUS_OK) {
        write_inputs(&trial);
        status = run(context, kernel, &trial, error);
    }
    if (status == STATUS_OK)
        status = compare_all(&trial, error);
    if (status == STATUS_OK && real.dropout > 0)
        status = try_dropout(context, kernel, &trial, real.dropout, error);
    pool_free(&trial.pool);
    cudaFree(trial.device);
    cudaFreeHost(trial.host);
    cudaGetLastError(); // a refused call must not be blamed on the next launch
    return status;
}
