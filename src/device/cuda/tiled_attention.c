// Attention as batched matmuls, for any type, head size, window, packing and dropout. Heads are
// copied into groups (see scratch.h), where the queries that share a key head form one matrix. Only
// one tile of scores exists at a time, so memory is linear in the length.
#include "device/attention.h"
#include "device/cuda/composed.h"
#include "device/cuda/kernels/kernels.h"
#include "device/cuda/matmul.h"

typedef struct {
    CudaContext *context;
    const OpLaunch *launch;
    bool backward;
    CudaGroups groups;
    CudaTile tile;
    void *queries, *keys, *values, *dy;
    float *result; // y, or the queries' gradient
    float *dkeys, *dvalues;
} Attention;

static void *carve(char **rest, int64_t count, DataType type) {
    void *array = *rest;
    *rest += round_up(count * type_size(type), BUFFER_ALIGNMENT);
    return array;
}

static void lay_out(Attention *work) {
    char *rest = work->launch->workspace;
    DataType type = work->launch->type;
    int64_t queries = work->groups.count * work->groups.shape.queries;
    int64_t keys = work->groups.count * work->groups.shape.keys;
    int64_t scores = work->groups.count * work->groups.shape.scores;
    work->queries = carve(&rest, queries, type);
    work->keys = carve(&rest, keys, type);
    work->values = carve(&rest, keys, type);
    work->result = carve(&rest, queries, TYPE_FP32);
    work->tile.scores = carve(&rest, scores, TYPE_FP32);
    work->tile.weights = carve(&rest, scores, type);
    if (!work->backward)
        return;
    work->dy = carve(&rest, queries, type);
    work->dkeys = carve(&rest, keys, TYPE_FP32);
    work->dvalues = carve(&rest, keys, TYPE_FP32);
    work->tile.dweights = carve(&rest, scores, TYPE_FP32);
    work->tile.dscores = carve(&rest, scores, type);
}

// A matrix in each group, with its sides.
typedef struct {
    Matrix matrix;
    int64_t rows, columns;
    int64_t group_stride; // elements from one group's matrix to the next one's
} Block;

static Block transposed(Block block) {
    block.matrix.transposed = true;
    return (Block){block.matrix, block.columns, block.rows, block.group_stride};
}

static Block head_block(const Attention *work, const void *array, DataType type, Range places,
                        int64_t per_place) {
    const CudaAttentionGroup *shape = &work->groups.shape;
    int64_t skipped = places.begin * per_place * shape->head_size * type_size(type);
    return (Block){matrix_of((const char *)array + skipped, type, shape->head_size),
                   range_size(places) * per_place, shape->head_size, shape->keys * per_place};
}

// Gives the tile's part of an array that is shaped as the queries.
static Block by_query(const Attention *work, const void *array, DataType type) {
    return head_block(work, array, type, work->tile.queries, work->groups.shape.sharers);
}

static Block by_key(const Attention *work, const void *array, DataType type) {
    return head_block(work, array, type, work->tile.keys, 1);
}

static Block by_pair(const Attention *work, const void *array, DataType type) {
    int64_t rows = range_size(work->tile.queries) * work->groups.shape.sharers;
    int64_t columns = range_size(work->tile.keys);
    return (Block){matrix_of(array, type, columns), rows, columns, rows * columns};
}

static void multiply(const Attention *work, Block c, float scale, Block a, Block b,
                     bool accumulate) {
    Matmul first = {c.rows,   c.columns, a.columns,  a.matrix, b.matrix,
                    c.matrix, scale,     accumulate, NULL};
    CudaBatch batch = {(int32_t)work->groups.count, a.group_stride, b.group_stride, c.group_stride};
    cuda_multiply_batch(work->context, first, batch);
}

static void attend_tile(const Attention *work) {
    const CudaTile *tile = &work->tile;
    DataType type = work->launch->type;
    Block queries = by_query(work, work->queries, type), keys = by_key(work, work->keys, type);
    Block values = by_key(work, work->values, type), weights = by_pair(work, tile->weights, type);
    Block result = by_query(work, work->result, TYPE_FP32);
    multiply(work, by_pair(work, tile->scores, TYPE_FP32), 1, queries, transposed(keys), false);
    if (!work->backward) {
        cuda_softmax(work->context->stream, work->launch, &work->groups, tile);
        multiply(work, result, 1, weights, values, false);
        return;
    }
    float scale = work->launch->attributes.scale;
    Block dy = by_query(work, work->dy, type), dscores = by_pair(work, tile->dscores, type);
    multiply(work, by_pair(work, tile->dweights, TYPE_FP32), 1, dy, transposed(values), false);
    cuda_softmax(work->context->stream, work->launch, &work->groups, tile);
    multiply(work, result, scale, dscores, keys, false);
    multiply(work, by_key(work, work->dkeys, TYPE_FP32), scale, transposed(dscores), queries, true);
    multiply(work, by_key(work, work->dvalues, TYPE_FP32), 1, transposed(weights), dy, true);
}

static void attend_tiles(Attention *work) {
    int64_t length = work->groups.shape.length, window = work->launch->attributes.window;
    int64_t reach = window ? round_up(window - 1, CUDA_SIDE_MULTIPLE) : length;
    for (int64_t first = 0; first < length; first += CUDA_ATTENTION_TILE) {
        int64_t end = size_min(first + CUDA_ATTENTION_TILE, length);
        work->tile.queries = (Range){first, end};
        work->tile.keys = (Range){size_max(first - reach, 0), end};
        attend_tile(work);
    }
}

static void clear_key_gradient(const Attention *work, float *gradient) {
    size_t bytes = (size_t)(work->groups.count * work->groups.shape.keys) * sizeof(float);
    cuda_check(work->context, cudaMemsetAsync(gradient, 0, bytes, work->context->stream),
               "clear attention's gradients");
}

static void group(const Attention *work, void *grouped, HeadMatrix matrix, int64_t per_group) {
    cuda_group_heads(work->context->stream, work->launch, &work->groups,
                     (CudaHeads){matrix.stride, per_group}, grouped, matrix.data);
}

static void ungroup(const Attention *work, HeadMatrix matrix, const float *grouped,
                    int64_t per_group) {
    cuda_ungroup_heads(work->context->stream, work->launch, &work->groups,
                       (CudaHeads){matrix.stride, per_group}, matrix.data, grouped);
}

static void attend_groups(Attention *work) {
    AttentionOperands operands = attention_operands(work->launch);
    int64_t sharers = work->groups.shape.sharers;
    work->tile.log_sums = operands.log_sums;
    group(work, work->queries, operands.parts[PART_QUERIES], sharers);
    group(work, work->keys, operands.parts[PART_KEYS], 1);
    group(work, work->values, operands.parts[PART_VALUES], 1);
    if (!work->backward) {
        attend_tiles(work);
        ungroup(work, operands.y, work->result, sharers);
        return;
    }
    group(work, work->dy, operands.dy, sharers);
    clear_key_gradient(work, work->dkeys);
    clear_key_gradient(work, work->dvalues);
    attend_tiles(work);
    ungroup(work, operands.gradients[PART_QUERIES], work->result, sharers);
    ungroup(work, operands.gradients[PART_KEYS], work->dkeys, 1);
    ungroup(work, operands.gradients[PART_VALUES], work->dvalues, 1);
}

void cuda_tiled_attention(CudaContext *context, const OpLaunch *launch) {
    Attention work = {.context = context, .launch = launch};
    work.backward = launch->kind == OP_ATTENTION_BACKWARD;
    CudaAttentionGroup shape =
        cuda_attention_group(&launch->attributes, launch->type, launch->length, work.backward);
    int64_t all = (int64_t)launch->rows * launch->attributes.kv_heads;
    int64_t fitting = size_max(CUDA_ATTENTION_BUDGET / shape.bytes, 1);
    int64_t at_once = divide_up(all, divide_up(all, size_min(fitting, CUDA_ATTENTION_MOST_GROUPS)));
    for (int64_t first = 0; first < all && !cuda_failed(context); first += at_once) {
        work.groups = (CudaGroups){shape, first, size_min(at_once, all - first)};
        lay_out(&work);
        attend_groups(&work);
    }
}
