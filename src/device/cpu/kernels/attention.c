// Causal attention, one head of one example at a time, in tiles of keys and queries. A tile holds
// a key in each row and a query in each column, so a lane follows one query through its softmax.
// Tiles that the mask hides are never computed, and the backward pass computes the scores again.
#include "device/attention.h"
#include "device/cpu/kernels/pack.h"
#include "device/cpu/kernels/tile.h"

#include <float.h>

// A tile that the causal mask cuts has this many keys, and only the queries that see some of them.
enum { DIAGONAL_KEYS = MOST_LANES };

// One query head of one example. Queries and keys are numbered by their positions.
typedef struct {
    const OpLaunch *launch;
    const AttentionOperands *operands;
    int64_t index;             // among the query heads
    int64_t first_token;       // that of position 0, even if that is only in the cache
    int64_t length;            // the last position's end
    Matrix stored[PART_COUNT]; // its keys and values, with a row for each position
    int64_t size, stride;      // head_size, and the floats from one row of it to the next
    int64_t window;            // never 0
    float factor;           // turns a product of a query and a key into a power of two's exponent
    float cap;              // on such a product, or 0
    float *keys, *values;   // [length, stride]
    float *dkeys, *dvalues; // [length, padded(size)]; backward only
    float *scratch;
    Dropout dropout;
    Wanted *wanted;
    float *pairs; // see TileMatmul
} Head;

// A block of queries has TILE_QUERIES columns, in rows that lie TILE_STRIDE apart.
typedef struct {
    Range keys, queries; // the queries are the whole block's
    Range columns;       // those that are computed, in whole vectors
} Tile;

// Gives one head's part of a matrix, from a position on.
INLINE Matrix head_matrix(const Head *head, HeadMatrix matrix, int64_t position, int64_t index) {
    return matrix_from(matrix_of(matrix.data, head->launch->type, matrix.stride),
                       head->first_token + position, index * head->size);
}

// Gives the head's part of a matrix that is shaped as the queries.
INLINE Row query_row(const Head *head, HeadMatrix matrix, int64_t position) {
    return stored_row(head_matrix(head, matrix, position, head->index), 0, head->size);
}

INLINE Row kv_row(const Head *head, AttentionPart part, int64_t position) {
    return stored_row(head->stored[part], position, head->size);
}

// log_sums is [heads, tokens], to the base 2.
static Row log_sums_of(const Head *head, Range queries) {
    return row_part(
        row_of(head->operands->log_sums, TYPE_FP32, token_count(head->launch), head->index),
        head->first_token + queries.begin, range_size(queries));
}

static float *carve_block(const Head *head, float **rest) {
    return carve(rest, head->stride * TILE_STRIDE);
}

static float *carve_cleared_block(const Head *head, float **rest) {
    float *block = carve_block(head, rest);
    row_clear(float_row(block, padded(head->size) * TILE_STRIDE));
    return block;
}

static float *carve_tile(float **rest) {
    return carve(rest, (int64_t)TILE_KEYS * TILE_STRIDE);
}

// Copies the queries' rows of a matrix to a new block, [size, queries] or else [queries, stride].
static float *read_block(const Head *head, HeadMatrix matrix, Range queries, bool as_columns,
                         float **rest) {
    Matrix from = head_matrix(head, matrix, queries.begin, head->index);
    float *block = carve_block(head, rest);
    int64_t stride = as_columns ? TILE_STRIDE : head->stride, count = range_size(queries);
    from.transposed = as_columns;
    ISA(pack)
    ((Strips){block, stride, stride, 0}, from, as_columns ? head->size : count,
     as_columns ? count : head->size);
    return block;
}

// Writes a block's columns, each times its factor, to a matrix. It goes by way of `spare`.
static void write_block(const Head *head, HeadMatrix matrix, Range queries, float *block,
                        const float *factors, float *spare) {
    ISA(pack)
    ((Strips){spare, head->stride, head->stride, 0}, (Matrix){block, TYPE_FP32, TILE_STRIDE, true},
     range_size(queries), head->size);
    for (int64_t i = 0; i < range_size(queries); i++) {
        Row row = query_row(head, matrix, queries.begin + i);
        for (int64_t j = 0; j < row.width; j += LANES)
            store(row, j, vector_at(spare + i * head->stride + j) * factors[i]);
    }
}

static Tile tile_at(Range queries, int64_t key) {
    bool is_cut = key >= queries.begin;
    int64_t end = is_cut ? size_min(key + DIAGONAL_KEYS, queries.end)
                         : size_min(key + TILE_KEYS, queries.begin);
    return (Tile){{key, end},
                  queries,
                  {is_cut ? key - queries.begin : 0, round_up(range_size(queries), LANES)}};
}

// Tiles begin at multiples of 8 keys, as dropout's blocks do.
static Tile first_tile(const Head *head, Range queries) {
    return tile_at(queries, size_max(0, queries.begin - head->window + 1) / 8 * 8);
}

static Tile next_tile(Tile tile) {
    return tile_at(tile.queries, tile.keys.end);
}

// scores [keys, queries] = rows [keys, size] · block [size, queries]
static void score_tile(const Head *head, Tile tile, float *scores, const float *rows,
                       const float *block) {
    int64_t left = tile.columns.begin;
    ISA(multiply_tile)
    (&(TileMatmul){range_size(tile.keys), range_size(tile.columns), head->size,
                   rows + tile.keys.begin * head->stride, head->stride, 1, block + left,
                   TILE_STRIDE, scores + left, TILE_STRIDE, false, head->wanted, head->pairs});
}

// block [size, queries] += rowsᵀ [size, keys] · weights [keys, queries]. This stays fp32: rounded
// weights would disturb the output, and with it the dy·y that the scores' gradients subtract.
static void mix_for_queries(const Head *head, Tile tile, float *block, const float *rows,
                            const float *weights) {
    int64_t left = tile.columns.begin;
    ISA(multiply_tile)
    (&(TileMatmul){head->size, range_size(tile.columns), range_size(tile.keys),
                   rows + tile.keys.begin * head->stride, 1, head->stride, weights + left,
                   TILE_STRIDE, block + left, TILE_STRIDE, true, head->wanted, NULL});
}

// rows [keys, size] += weights [keys, queries] · query_rows [queries, size]. A key's first terms
// come from its own block of queries.
static void mix_for_keys(const Head *head, Tile tile, float *rows, const float *weights,
                         const float *query_rows, float *pairs) {
    int64_t left = tile.columns.begin, width = padded(head->size);
    ISA(multiply_tile)
    (&(TileMatmul){range_size(tile.keys), round_up(head->size, LANES),
                   range_size(tile.queries) - left, weights + left, TILE_STRIDE, 1,
                   query_rows + left * head->stride, head->stride, rows + tile.keys.begin * width,
                   width, tile.keys.begin < tile.queries.begin, head->wanted, pairs});
}

static void cap_and_mask_tile(const Head *head, Tile tile, float *scores) {
    for (int64_t key = 0; head->cap > 0 && key < range_size(tile.keys); key++)
        soft_cap_all(scores + key * TILE_STRIDE + tile.columns.begin, range_size(tile.columns),
                     head->cap);
    if (tile.keys.end - 1 <= tile.queries.begin &&
        tile.queries.end - 1 - tile.keys.begin < head->window)
        return;
    for (int64_t key = 0; key < range_size(tile.keys); key++) {
        for (int64_t column = tile.columns.begin; column < tile.columns.end; column += LANES) {
            Mask distance =
                lane_numbers() + (int32_t)(tile.queries.begin + column - tile.keys.begin - key);
            float *place = scores + key * TILE_STRIDE + column;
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
        for (int64_t column = tile.columns.begin; column < tile.columns.end; column += LANES) {
            RandomLanes random =
                dropout_lanes(&dropout, (Mask){0} + (int32_t)((tile.keys.begin + key) / 8),
                              lane_numbers() + (int32_t)(tile.queries.begin + column), example);
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++) {
                Words word = random.words[i / 2];
                Vector factors = dropout_factors(&dropout, i % 2 ? word >> 16 : word & 0xffff);
                float *place = values + (key + i) * TILE_STRIDE + column;
                vector_put(place, multiplies ? vector_at(place) * factors : factors);
            }
        }
    }
}

// Each query's softmax so far: its greatest exponent, and the sum of 2^(exponent - greatest).
typedef struct {
    float greatest[TILE_QUERIES], total[TILE_QUERIES];
} Softmax;

// Turns scores into 2^(exponent - greatest), and rescales what was summed under an earlier
// greatest.
static void extend_softmax(const Head *head, Tile tile, float *scores, Softmax *softmax,
                           float *mixed) {
    int64_t end = range_size(tile.keys) * TILE_STRIDE, size = head->size;
    Vector factor = splat(head->factor);
    for (int64_t column = tile.columns.begin; column < tile.columns.end; column += LANES) {
        Vector before = vector_at(softmax->greatest + column), greatest = splat(-INFINITY);
#pragma GCC unroll 4
        for (int64_t i = column; i < end; i += TILE_STRIDE)
            greatest = greater(vector_at(scores + i), greatest);
        greatest = greater(greatest * factor, before);
        Vector total = splat(0);
#pragma GCC unroll 4
        for (int64_t i = column; i < end; i += TILE_STRIDE) {
            Vector power = power_of_two(multiply_add(vector_at(scores + i), factor, -greatest));
            vector_put(scores + i, power);
            total += power;
        }
        Vector shrink = power_of_two(before - greatest);
        vector_put(softmax->greatest + column, greatest);
        vector_put(softmax->total + column,
                   multiply_add(vector_at(softmax->total + column), shrink, total));
#pragma GCC unroll 4
        for (int64_t i = column; i < size * TILE_STRIDE; i += TILE_STRIDE)
            vector_put(mixed + i, vector_at(mixed + i) * shrink);
    }
}

static void forward_queries(const Head *head, Range range) {
    const AttentionOperands *operands = head->operands;
    float *rest = head->scratch;
    float *queries = read_block(head, operands->parts[PART_QUERIES], range, true, &rest);
    float *mixed = carve_cleared_block(head, &rest), *scores = carve_tile(&rest);
    Softmax softmax;
    // A sink is a first key. Without one, a tile may hide all its keys from a query, so the start
    // must be finite.
    float sink = sink_of(head->launch, operands, head->index) * (float)M_LOG2E;
    for (int64_t i = 0; i < TILE_QUERIES; i++) {
        softmax.greatest[i] = operands->sinks ? sink : -FLT_MAX;
        softmax.total[i] = operands->sinks ? 1 : 0;
    }
    for (Tile tile = first_tile(head, range); range_size(tile.keys) > 0; tile = next_tile(tile)) {
        score_tile(head, tile, scores, head->keys, queries);
        cap_and_mask_tile(head, tile, scores);
        extend_softmax(head, tile, scores, &softmax, mixed);
        if (head->dropout.active)
            drop_tile(head, tile, scores, true);
        mix_for_queries(head, tile, mixed, head->values, scores);
    }
    float log_sums[TILE_QUERIES], factors[TILE_QUERIES];
    for (int64_t i = 0; i < range_size(range); i++) {
        factors[i] = 1 / softmax.total[i];
        log_sums[i] = softmax.greatest[i] + log2f(softmax.total[i]);
    }
    write_block(head, operands->y, range, mixed, factors, queries);
    row_copy(log_sums_of(head, range), float_row(log_sums, range_size(range)));
}

// Turns scores into the weights that mixed the values, and those weights' gradients into the
// scores'. `expected` is each query's dy·y, and `factors` are dropout's, or NULL.
INLINE void softmax_backward(const Head *head, Tile tile, float *scores, float *gradients,
                             const float *factors, const float *expected, float cap) {
    int64_t end = range_size(tile.keys) * TILE_STRIDE;
    Row log_sums = log_sums_of(head, tile.queries);
    Vector factor = splat(head->factor), scale = splat(head->launch->attributes.scale);
    for (int64_t column = tile.columns.begin; column < tile.columns.end; column += LANES) {
        Vector shift = -load(log_sums, column), mean = vector_at(expected + column) * -scale;
#pragma GCC unroll 2
        for (int64_t i = column; i < end; i += TILE_STRIDE) {
            Vector score = vector_at(scores + i);
            Vector probability = power_of_two(multiply_add(score, factor, shift));
            Vector weight = probability, gradient = vector_at(gradients + i);
            if (factors) {
                weight *= vector_at(factors + i);
                gradient *= vector_at(factors + i);
            }
            if (cap > 0)
                probability *= soft_cap_slope(score, cap);
            vector_put(scores + i, weight);
            vector_put(gradients + i, probability * multiply_add(gradient, scale, mean));
        }
    }
}

static void backward_queries(const Head *head, Range range) {
    const AttentionOperands *operands = head->operands;
    float *rest = head->scratch;
    float *query_rows = read_block(head, operands->parts[PART_QUERIES], range, false, &rest);
    float *queries = read_block(head, operands->parts[PART_QUERIES], range, true, &rest);
    float *dmixed_rows = read_block(head, operands->dy, range, false, &rest);
    float *dmixed = read_block(head, operands->dy, range, true, &rest);
    float *dqueries = carve_cleared_block(head, &rest);
    float *scores = carve_tile(&rest), *gradients = carve_tile(&rest), *factors = carve_tile(&rest);
    float expected[TILE_QUERIES] = {0}, ones[TILE_QUERIES];
    for (int64_t i = 0; i < range_size(range); i++) {
        Row y = query_row(head, operands->y, range.begin + i);
        Vector products = splat(0);
        for (int64_t j = 0; j < head->size; j += LANES)
            products =
                multiply_add(vector_at(dmixed_rows + i * head->stride + j), load(y, j), products);
        expected[i] = lane_sum(products);
        ones[i] = 1;
    }
    for (Tile tile = first_tile(head, range); range_size(tile.keys) > 0; tile = next_tile(tile)) {
        score_tile(head, tile, scores, head->keys, queries);
        cap_and_mask_tile(head, tile, scores);
        score_tile(head, tile, gradients, head->values, dmixed);
        if (head->dropout.active) {
            drop_tile(head, tile, factors, false);
            softmax_backward(head, tile, scores, gradients, factors, expected, head->cap);
        } else if (head->cap > 0) {
            softmax_backward(head, tile, scores, gradients, NULL, expected, head->cap);
        } else {
            softmax_backward(head, tile, scores, gradients, NULL, expected, 0);
        }
        mix_for_keys(head, tile, head->dvalues, scores, dmixed_rows, head->pairs);
        // The scores' gradients nearly cancel in their sums, so they stay fp32.
        mix_for_keys(head, tile, head->dkeys, gradients, query_rows, NULL);
        mix_for_queries(head, tile, dqueries, head->keys, gradients);
    }
    write_block(head, operands->gradients[PART_QUERIES], range, dqueries, ones, queries);
}

// A head's rows lie too far apart for the processor to guess them. So while one block of queries is
// computed, the place of its result is fetched, and then the next block's operands.
static void want_rows(const Head *head, Range queries, bool backward) {
    const AttentionOperands *operands = head->operands;
    Row *row = head->wanted->rows;
    for (int64_t i = size_min(queries.end + TILE_QUERIES, head->length); --i >= queries.end;) {
        *row++ = kv_row(head, PART_KEYS, i);
        *row++ = kv_row(head, PART_VALUES, i);
        *row++ = query_row(head, operands->parts[PART_QUERIES], i);
        if (backward) {
            *row++ = query_row(head, operands->y, i);
            *row++ = query_row(head, operands->dy, i);
        }
    }
    for (int64_t i = queries.begin; i < queries.end; i++)
        *row++ = query_row(head, backward ? operands->gradients[PART_QUERIES] : operands->y, i);
    head->wanted->count = (int32_t)(row - head->wanted->rows);
}

static void extend_keys(const Head *head, Range positions) {
    for (AttentionPart part = PART_KEYS; part <= PART_VALUES; part++) {
        float *rows = (part == PART_KEYS ? head->keys : head->values);
        ISA(pack)
        ((Strips){rows + positions.begin * head->stride, head->stride, head->stride, 0},
         matrix_from(head->stored[part], positions.begin, 0), range_size(positions), head->size);
    }
}

// Gives the place where one query head leaves its gradient for a token's key or value.
static float *key_gradients(const OpLaunch *launch, const Worker *worker, int64_t head,
                            bool of_values, int64_t token) {
    int64_t row = (2 * head + of_values) * token_count(launch) + token;
    return (float *)worker->shared + row * padded(launch->attributes.head_size);
}

// With a cache, the tokens need not be the example's first.
static void attend_example(const OpLaunch *launch, const Worker *worker, int64_t index,
                           Range tokens) {
    const OpAttributes *attributes = &launch->attributes;
    bool backward = launch->kind == OP_ATTENTION_BACKWARD;
    bool cached = launch->kind == OP_CACHED_ATTENTION;
    Slot slot = launch->slots[tokens.begin];
    int64_t earlier = cached ? slot.position : 0;
    int64_t kv_index = index / (attributes->heads / attributes->kv_heads);
    AttentionOperands operands = attention_operands(launch);
    Wanted wanted;
    Head head = {.launch = launch,
                 .operands = &operands,
                 .index = index,
                 .first_token = tokens.begin - earlier,
                 .length = earlier + range_size(tokens),
                 .size = attributes->head_size,
                 .stride = panel_stride(attributes->head_size),
                 .factor = (float)(attributes->scale * M_LOG2E),
                 .cap = attributes->cap / attributes->scale,
                 .wanted = &wanted,
                 .window = attributes->window ? attributes->window : INT32_MAX,
                 .scratch = worker->scratch,
                 .dropout = dropout_of(launch, index)};
    for (AttentionPart part = PART_KEYS; part <= PART_VALUES; part++)
        head.stored[part] = cached ? cached_head(launch, slot.example, part, kv_index)
                                   : head_matrix(&head, operands.parts[part], 0, kv_index);
    head.keys = carve(&head.scratch, tile_key_rows(head.length, cached) * head.stride);
    head.values = carve(&head.scratch, tile_key_rows(head.length, cached) * head.stride);
    if (launch->type == TYPE_BF16 && worker->pairs_bf16)
        head.pairs = carve(&head.scratch, tile_pair_floats(head.size));
    if (backward) {
        head.dkeys = key_gradients(launch, worker, index, false, tokens.begin);
        head.dvalues = key_gradients(launch, worker, index, true, tokens.begin);
    }
    if (earlier > 0)
        extend_keys(&head,
                    (Range){first_tile(&head, (Range){earlier, head.length}).keys.begin, earlier});
    for (int64_t first = earlier; first < head.length; first += TILE_QUERIES) {
        Range queries = {first, size_min(first + TILE_QUERIES, head.length)};
        want_rows(&head, queries, backward);
        extend_keys(&head, queries);
        (backward ? backward_queries : forward_queries)(&head, queries);
    }
}

void ISA(attend_to_cache)(const OpLaunch *launch, const Worker *worker, int64_t head,
                          Range tokens) {
    attend_example(launch, worker, head, tokens);
}

void ISA(attention)(const OpLaunch *launch, Worker *worker) {
    for (Range example = {0, 0}; example.end < token_count(launch);) {
        example = (Range){example.end, example.end + 1};
        while (example.end % launch->length != 0 && launch->slots[example.end].position != 0)
            example.end++;
        for (int64_t head = 0; head < launch->attributes.heads; head++)
            if (claim_task(worker))
                attend_example(launch, worker, head, example);
    }
}

// A sink has no value, so its logit's gradient is its probability times -dy·y.
static void sink_backward(const OpLaunch *launch, const AttentionOperands *operands, int64_t head) {
    int64_t size = launch->attributes.head_size, heads = launch->attributes.heads;
    float sink = sink_of(launch, operands, head) * (float)M_LOG2E;
    float *dsink = (float *)launch->outputs[3] + head;
    double sum = launch->accumulate[3] ? *dsink : 0;
    for (int64_t t = 0; t < token_count(launch); t++) {
        Row y = row_of(operands->y.data, launch->type, size, t * heads + head);
        Row dy = row_of(operands->dy.data, launch->type, size, t * heads + head);
        sum -= exp2f(sink - operands->log_sums[head * token_count(launch) + t]) * row_dot(dy, y);
    }
    *dsink = (float)sum;
}

// A key's or value's gradient is the sum over the query heads that share it.
void ISA(attention_backward)(const OpLaunch *launch, Worker *worker) {
    ISA(attention)(launch, worker);
    await_team();
    const OpAttributes *attributes = &launch->attributes;
    int64_t size = attributes->head_size, kv_heads = attributes->kv_heads;
    int64_t group = attributes->heads / kv_heads;
    AttentionOperands operands = attention_operands(launch);
    Range tokens = own_tokens(launch, worker), heads = own_part(worker, attributes->heads, 1);
    for (int64_t head = heads.begin; launch->outputs[3] && head < heads.end; head++)
        sink_backward(launch, &operands, head);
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
