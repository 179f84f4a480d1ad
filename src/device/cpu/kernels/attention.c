// Causal attention, one head of one example at a time, in tiles of keys and queries. A tile holds
// a key in each row and a query in each column, so a lane follows one query through its softmax.
// Tiles that the mask hides are never computed, and the backward pass computes the scores again.
#include "device/attention.h"
#include "device/cpu/kernels/functions.h"
#include "device/cpu/kernels/kernels.h"
#include "device/cpu/kernels/masks.h"
#include "device/cpu/kernels/tile.h"

#include <float.h>

// One query head of one example. Queries and keys are numbered by their positions.
typedef struct {
    const OpLaunch *launch;
    const AttentionOperands *operands;
    int64_t index, kv_index; // among the query heads, and among the key or value heads
    int64_t first_token, length;
    int64_t size, stride;   // head_size, and the floats that a padded row of it takes
    int64_t window;         // never 0
    float *keys, *values;   // [length, stride]
    float *dkeys, *dvalues; // [length, stride]; backward only
    float *scratch;
    Dropout dropout;
} Head;

typedef struct {
    Range keys, queries;
    int64_t columns; // the queries, rounded up to whole vectors
} Tile;

// Gives one head's part of a matrix's row.
INLINE Row head_row(const Head *head, HeadMatrix matrix, int64_t position, int64_t index) {
    Row row = row_of(matrix.data, head->launch->type, matrix.stride, head->first_token + position);
    return row_part(row, index * head->size, head->size);
}

// Gives the head's part of a matrix that is shaped as the queries.
INLINE Row query_row(const Head *head, HeadMatrix matrix, int64_t position) {
    return head_row(head, matrix, position, head->index);
}

INLINE Row kv_row(const Head *head, AttentionPart part, int64_t position) {
    return head_row(head, head->operands->parts[part], position, head->kv_index);
}

// log_sums is [heads, tokens].
static Row log_sums_of(const Head *head, Range queries) {
    return row_part(
        row_of(head->operands->log_sums, TYPE_FP32, token_count(head->launch), head->index),
        head->first_token + queries.begin, range_size(queries));
}

// block is [stride, TILE_QUERIES].
INLINE void write_column(float *block, int64_t column, Row row, float scale) {
    for (int64_t i = 0; i < row.width; i += LANES) {
        Vector vector = load(row, i) * scale;
        for (int lane = 0; lane < LANES; lane++)
            block[(i + lane) * TILE_QUERIES + column] = vector[lane];
    }
}

INLINE void read_column(Row row, const float *block, int64_t column, float scale) {
    for (int64_t i = 0; i < row.width; i += LANES) {
        float values[LANES];
        for (int lane = 0; lane < LANES; lane++)
            values[lane] = block[(i + lane) * TILE_QUERIES + column];
        store(row, i, vector_at(values) * scale);
    }
}

static float *carve_cleared_block(const Head *head, float **rest) {
    float *block = carve(rest, head->stride * TILE_QUERIES);
    row_clear(float_row(block, head->stride * TILE_QUERIES));
    return block;
}

static float *carve_tile(float **rest) {
    return carve(rest, (int64_t)TILE_KEYS * TILE_QUERIES);
}

// Tiles begin at multiples of 8 keys, as dropout's blocks do.
static Tile first_tile(const Head *head, Range queries) {
    int64_t begin = size_max(0, queries.begin - head->window + 1) / 8 * 8;
    return (Tile){{begin, size_min(begin + TILE_KEYS, queries.end)},
                  queries,
                  round_up(range_size(queries), LANES)};
}

static Tile next_tile(Tile tile) {
    tile.keys = (Range){tile.keys.end, size_min(tile.keys.end + TILE_KEYS, tile.queries.end)};
    return tile;
}

// scores [keys, queries] = rows [keys, size] · block [size, queries]
static void score_tile(const Head *head, Tile tile, float *scores, const float *rows,
                       const float *block) {
    ISA(multiply_tile)
    (&(TileMatmul){range_size(tile.keys), tile.columns, head->size,
                   rows + tile.keys.begin * head->stride, head->stride, 1, block, TILE_QUERIES,
                   scores, TILE_QUERIES, false});
}

// block [size, queries] += rowsᵀ [size, keys] · weights [keys, queries]
static void mix_for_queries(const Head *head, Tile tile, float *block, const float *rows,
                            const float *weights) {
    ISA(multiply_tile)
    (&(TileMatmul){head->size, tile.columns, range_size(tile.keys),
                   rows + tile.keys.begin * head->stride, 1, head->stride, weights, TILE_QUERIES,
                   block, TILE_QUERIES, true});
}

// rows [keys, size] += weights [keys, queries] · query_rows [queries, size]
static void mix_for_keys(const Head *head, Tile tile, float *rows, const float *weights,
                         const float *query_rows) {
    ISA(multiply_tile)
    (&(TileMatmul){range_size(tile.keys), head->stride, range_size(tile.queries), weights,
                   TILE_QUERIES, 1, query_rows, head->stride, rows + tile.keys.begin * head->stride,
                   head->stride, true});
}

static void mask_tile(const Head *head, Tile tile, float *scores) {
    if (tile.keys.end - 1 <= tile.queries.begin &&
        tile.queries.end - 1 - tile.keys.begin < head->window)
        return;
    for (int64_t key = 0; key < range_size(tile.keys); key++) {
        for (int64_t column = 0; column < tile.columns; column += LANES) {
            Mask distance =
                lane_numbers() + (int32_t)(tile.queries.begin + column - tile.keys.begin - key);
            float *place = scores + key * TILE_QUERIES + column;
            vector_put(place, choose((distance >= 0) & (distance < (int32_t)head->window),
                                     vector_at(place), splat(-INFINITY)));
        }
    }
}

// Sets a tile to dropout's factors, or multiplies it by them.
INLINE void drop_tile(const Head *head, Tile tile, float *values, bool multiplies) {
    int32_t example = head->launch->slots[head->first_token].example;
    Dropout dropout = head->dropout;
    for (int64_t key = 0; key < range_size(tile.keys); key += 8) {
        for (int64_t column = 0; column < tile.columns; column += LANES) {
            RandomLanes random =
                dropout_lanes(&dropout, (Mask){0} + (int32_t)((tile.keys.begin + key) / 8),
                              lane_numbers() + (int32_t)(tile.queries.begin + column), example);
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++) {
                Words word = random.words[i / 2];
                Vector factors = dropout_factors(&dropout, i % 2 ? word >> 16 : word & 0xffff);
                float *place = values + (key + i) * TILE_QUERIES + column;
                vector_put(place, multiplies ? vector_at(place) * factors : factors);
            }
        }
    }
}

// Each query's softmax so far: its greatest score, and the sum of e^(score - greatest).
typedef struct {
    float greatest[TILE_QUERIES], total[TILE_QUERIES];
} Softmax;

// Turns scores into e^(score - greatest), and rescales what was summed under an earlier greatest.
static void extend_softmax(const Head *head, Tile tile, float *scores, Softmax *softmax,
                           float *mixed) {
    int64_t end = range_size(tile.keys) * TILE_QUERIES, size = head->size;
    for (int64_t column = 0; column < tile.columns; column += LANES) {
        Vector before = vector_at(softmax->greatest + column), greatest = before;
        for (int64_t i = column; i < end; i += TILE_QUERIES)
            greatest = greater(vector_at(scores + i), greatest);
        Vector total = splat(0);
        for (int64_t i = column; i < end; i += TILE_QUERIES) {
            Vector power = exponential(vector_at(scores + i) - greatest);
            vector_put(scores + i, power);
            total += power;
        }
        Vector shrink = exponential(before - greatest);
        vector_put(softmax->greatest + column, greatest);
        vector_put(softmax->total + column,
                   multiply_add(vector_at(softmax->total + column), shrink, total));
        for (int64_t i = column; i < size * TILE_QUERIES; i += TILE_QUERIES)
            vector_put(mixed + i, vector_at(mixed + i) * shrink);
    }
}

static void forward_queries(const Head *head, Range range) {
    const AttentionOperands *operands = head->operands;
    float *rest = head->scratch;
    float *queries = carve_cleared_block(head, &rest), *mixed = carve_cleared_block(head, &rest);
    float *scores = carve_tile(&rest);
    Softmax softmax = {.total = {0}};
    for (int64_t i = 0; i < TILE_QUERIES; i++)
        softmax.greatest[i] = -FLT_MAX; // finite, since a tile may hide all its keys from a query
    for (int64_t i = 0; i < range_size(range); i++)
        write_column(queries, i, query_row(head, operands->parts[PART_QUERIES], range.begin + i),
                     head->launch->attributes.scale);
    for (Tile tile = first_tile(head, range); range_size(tile.keys) > 0; tile = next_tile(tile)) {
        score_tile(head, tile, scores, head->keys, queries);
        mask_tile(head, tile, scores);
        extend_softmax(head, tile, scores, &softmax, mixed);
        if (head->dropout.active)
            drop_tile(head, tile, scores, true);
        mix_for_queries(head, tile, mixed, head->values, scores);
    }
    float log_sums[TILE_QUERIES];
    for (int64_t i = 0; i < range_size(range); i++) {
        read_column(query_row(head, operands->y, range.begin + i), mixed, i, 1 / softmax.total[i]);
        log_sums[i] = softmax.greatest[i] + logf(softmax.total[i]);
    }
    row_copy(log_sums_of(head, range), float_row(log_sums, range_size(range)));
}

// Turns scores into the weights that mixed the values, and those weights' gradients into the
// scores'. `expected` is each query's dy·y, and `factors` are dropout's, or NULL.
static void softmax_backward(Tile tile, float *scores, float *gradients, const float *factors,
                             Row log_sums, const float *expected) {
    int64_t end = range_size(tile.keys) * TILE_QUERIES;
    for (int64_t column = 0; column < tile.columns; column += LANES) {
        Vector log_sum = load(log_sums, column), mean = vector_at(expected + column);
        for (int64_t i = column; i < end; i += TILE_QUERIES) {
            Vector probability = exponential(vector_at(scores + i) - log_sum);
            Vector weight = probability, gradient = vector_at(gradients + i);
            if (factors) {
                weight *= vector_at(factors + i);
                gradient *= vector_at(factors + i);
            }
            vector_put(scores + i, weight);
            vector_put(gradients + i, probability * (gradient - mean));
        }
    }
}

static void backward_queries(const Head *head, Range range) {
    const AttentionOperands *operands = head->operands;
    float scale = head->launch->attributes.scale;
    float *rest = head->scratch;
    float *queries = carve_cleared_block(head, &rest), *dmixed = carve_cleared_block(head, &rest);
    float *dqueries = carve_cleared_block(head, &rest);
    float *query_rows = carve(&rest, TILE_QUERIES * head->stride);
    float *dmixed_rows = carve(&rest, TILE_QUERIES * head->stride);
    float *scores = carve_tile(&rest), *gradients = carve_tile(&rest);
    float *factors = head->dropout.active ? carve_tile(&rest) : NULL;
    float expected[TILE_QUERIES] = {0};
    for (int64_t i = 0; i < range_size(range); i++) {
        Row query = query_row(head, operands->parts[PART_QUERIES], range.begin + i);
        Row dy = query_row(head, operands->dy, range.begin + i);
        Row y = query_row(head, operands->y, range.begin + i);
        write_column(queries, i, query, scale);
        write_column(dmixed, i, dy, 1);
        Vector products = splat(0);
        for (int64_t j = 0; j < head->stride; j += LANES) {
            vector_put(query_rows + i * head->stride + j, load(query, j) * scale);
            vector_put(dmixed_rows + i * head->stride + j, load(dy, j));
            products = multiply_add(load(dy, j), load(y, j), products);
        }
        expected[i] = lane_sum(products);
    }
    Row log_sums = log_sums_of(head, range);
    for (Tile tile = first_tile(head, range); range_size(tile.keys) > 0; tile = next_tile(tile)) {
        score_tile(head, tile, scores, head->keys, queries);
        mask_tile(head, tile, scores);
        score_tile(head, tile, gradients, head->values, dmixed);
        if (factors)
            drop_tile(head, tile, factors, false);
        softmax_backward(tile, scores, gradients, factors, log_sums, expected);
        mix_for_keys(head, tile, head->dvalues, scores, dmixed_rows);
        mix_for_keys(head, tile, head->dkeys, gradients, query_rows);
        mix_for_queries(head, tile, dqueries, head->keys, gradients);
    }
    for (int64_t i = 0; i < range_size(range); i++)
        read_column(query_row(head, operands->gradients[PART_QUERIES], range.begin + i), dqueries,
                    i, scale);
}

// A head's rows lie too far apart for the processor to guess them. This is inlined because GCC
// deletes calls to a function that only prefetches.
INLINE void prefetch_rows(const Head *head, Range positions, bool backward) {
    const AttentionOperands *operands = head->operands;
    for (int64_t i = positions.begin; i < positions.end; i++) {
        row_prefetch(kv_row(head, PART_KEYS, i));
        row_prefetch(kv_row(head, PART_VALUES, i));
        row_prefetch(query_row(head, operands->parts[PART_QUERIES], i));
        row_prefetch(query_row(head, operands->y, i));
        if (backward) {
            row_prefetch(query_row(head, operands->dy, i));
            row_prefetch(query_row(head, operands->gradients[PART_QUERIES], i));
        }
    }
}

static void extend_keys(const Head *head, Range positions) {
    for (int64_t i = positions.begin; i < positions.end; i++) {
        row_copy(row_of(head->keys, TYPE_FP32, head->stride, i), kv_row(head, PART_KEYS, i));
        row_copy(row_of(head->values, TYPE_FP32, head->stride, i), kv_row(head, PART_VALUES, i));
        row_clear(row_of(head->dkeys, TYPE_FP32, head->stride, i));
        row_clear(row_of(head->dvalues, TYPE_FP32, head->stride, i));
    }
}

// Gives the place where one query head leaves its gradient for a token's key or value.
static float *key_gradients(const OpLaunch *launch, const Worker *worker, int64_t head,
                            bool of_values, int64_t token) {
    int64_t row = (2 * head + of_values) * token_count(launch) + token;
    return (float *)worker->shared + row * padded(launch->attributes.head_size);
}

static void attend_example(const OpLaunch *launch, const Worker *worker, int64_t index,
                           Range tokens) {
    const OpAttributes *attributes = &launch->attributes;
    bool backward = launch->kind == OP_ATTENTION_BACKWARD;
    AttentionOperands operands = attention_operands(launch);
    Head head = {.launch = launch,
                 .operands = &operands,
                 .index = index,
                 .kv_index = index / (attributes->heads / attributes->kv_heads),
                 .first_token = tokens.begin,
                 .length = range_size(tokens),
                 .size = attributes->head_size,
                 .stride = padded(attributes->head_size),
                 .window = attributes->window ? attributes->window : INT32_MAX,
                 .scratch = worker->scratch,
                 .dropout = dropout_of(launch, index)};
    head.keys = carve(&head.scratch, head.length * head.stride);
    head.values = carve(&head.scratch, head.length * head.stride);
    if (backward) {
        head.dkeys = key_gradients(launch, worker, index, false, tokens.begin);
        head.dvalues = key_gradients(launch, worker, index, true, tokens.begin);
    }
    for (int64_t first = 0; first < head.length; first += TILE_QUERIES) {
        Range queries = {first, size_min(first + TILE_QUERIES, head.length)};
        prefetch_rows(&head, queries, backward);
        extend_keys(&head, queries);
        (backward ? backward_queries : forward_queries)(&head, queries);
    }
}

// Workers take turns over the heads of each example, which evens out examples of unlike lengths.
void ISA(attention)(const OpLaunch *launch, Worker *worker) {
    int64_t turn = 0;
    for (Range example = {0, 0}; example.end < token_count(launch);) {
        example = (Range){example.end, example.end + 1};
        while (example.end % launch->length != 0 && launch->slots[example.end].position != 0)
            example.end++;
        for (int64_t head = 0; head < launch->attributes.heads; head++)
            if (turn++ % worker->count == worker->index)
                attend_example(launch, worker, head, example);
    }
}

// A key's or value's gradient is the sum over the query heads that share it.
void ISA(attention_backward)(const OpLaunch *launch, Worker *worker) {
    ISA(attention)(launch, worker);
    await_team();
    const OpAttributes *attributes = &launch->attributes;
    int64_t size = attributes->head_size, kv_heads = attributes->kv_heads;
    int64_t group = attributes->heads / kv_heads;
    AttentionOperands operands = attention_operands(launch);
    Range tokens = own_tokens(launch, worker);
    for (int64_t index = 0; index < 2 * kv_heads; index++) {
        int64_t first_head = index % kv_heads * group;
        bool of_values = index >= kv_heads;
        HeadMatrix gradient = operands.gradients[of_values ? PART_VALUES : PART_KEYS];
        for (int64_t t = tokens.begin; t < tokens.end; t++) {
            Row total = float_row(key_gradients(launch, worker, first_head, of_values, t), size);
            for (int64_t head = first_head + 1; head < first_head + group; head++)
                row_add(total, float_row(key_gradients(launch, worker, head, of_values, t), size));
            Row row = row_of(gradient.data, launch->type, gradient.stride, t);
            row_copy(row_part(row, index % kv_heads * size, size), total);
        }
    }
}
