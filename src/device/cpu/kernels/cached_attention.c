// Attention with a KV cache. A run of many tokens, as of a prompt, goes by attention.c's tiles. A
// single token's query heads that share a key head are the few rows of two matmuls, which read the
// cache where it lies.
#include "device/cpu/kernels/kernels.h"

enum { LEAST_TILED_RUN = 8 };

static void extend_cache(const OpLaunch *launch, const AttentionOperands *operands, int64_t token) {
    int64_t size = launch->attributes.head_size;
    Slot slot = launch->slots[token];
    for (AttentionPart part = PART_KEYS; part <= PART_VALUES; part++) {
        Row all =
            row_of(operands->parts[part].data, launch->type, operands->parts[part].stride, token);
        for (int64_t head = 0; head < launch->attributes.kv_heads; head++)
            row_copy(stored_row(cached_head(launch, slot.example, part, head), slot.position, size),
                     row_part(all, head * size, size));
    }
}

// The row must have room for whole vectors.
static void softmax(float *scores, int64_t count, float sink) {
    Vector most = splat(sink), total = splat(0);
    for (int64_t i = count; i < round_up(count, LANES); i++)
        scores[i] = -INFINITY;
    for (int64_t i = 0; i < count; i += LANES)
        most = greater(vector_at(scores + i), most);
    float greatest = most[0];
    for (int lane = 1; lane < LANES; lane++)
        greatest = most[lane] > greatest ? most[lane] : greatest;
    for (int64_t i = 0; i < count; i += LANES) {
        Vector power = exponential(vector_at(scores + i) - greatest);
        vector_put(scores + i, power);
        total += power;
    }
    float factor = 1 / (lane_sum(total) + expf(sink - greatest));
    for (int64_t i = 0; i < count; i += LANES)
        vector_put(scores + i, vector_at(scores + i) * factor);
}

// Gives some of one token's heads as the rows of a matrix.
static Matrix heads_of(const OpLaunch *launch, HeadMatrix all, int64_t token, Range heads) {
    int64_t size = launch->attributes.head_size;
    Matrix rows =
        matrix_from(matrix_of(all.data, launch->type, all.stride), token, heads.begin * size);
    rows.stride = size;
    return rows;
}

static void attend_token(const OpLaunch *launch, const AttentionOperands *operands,
                         const Worker *worker, int64_t token, Range heads) {
    const OpAttributes *attributes = &launch->attributes;
    Slot slot = launch->slots[token];
    int64_t first = first_visible_key(attributes, slot.position), keys = slot.position + 1 - first;
    int64_t rows = range_size(heads), size = attributes->head_size;
    int64_t kv_head = heads.begin / (attributes->heads / attributes->kv_heads);
    float *rest = worker->scratch;
    float *scores = carve(&rest, rows * panel_stride(keys));
    Matrix weights = matrix_of(scores, TYPE_FP32, panel_stride(keys));
    Matrix stored[PART_COUNT];
    for (AttentionPart part = PART_KEYS; part <= PART_VALUES; part++)
        stored[part] = matrix_from(cached_head(launch, slot.example, part, kv_head), first, 0);

    Matmul score = {rows,
                    keys,
                    size,
                    heads_of(launch, operands->parts[PART_QUERIES], token, heads),
                    transpose_of(stored[PART_KEYS]),
                    weights,
                    .scale = attributes->scale};
    ISA(multiply_few)(&score, (Range){0, keys}, rest, worker->pairs_bf16);
    for (int64_t i = 0; i < rows; i++) {
        soft_cap_all(scores + i * weights.stride, keys, attributes->cap);
        softmax(scores + i * weights.stride, keys, sink_of(launch, operands, heads.begin + i));
    }
    Matmul mix = {rows,
                  size,
                  keys,
                  weights,
                  stored[PART_VALUES],
                  heads_of(launch, operands->y, token, heads),
                  .scale = 1};
    ISA(multiply_few)(&mix, (Range){0, size}, rest, false);
}

// Gives the slots from `begin` on that are one sequence's, in order.
static Range run_from(const OpLaunch *launch, int64_t begin) {
    const Slot *slots = launch->slots;
    int64_t end = begin + 1;
    while (end < token_count(launch) && slots[end].example == slots[begin].example &&
           slots[end].position == slots[end - 1].position + 1)
        end++;
    return (Range){begin, end};
}

void ISA(cached_attention)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    AttentionOperands operands = attention_operands(launch);
    Range own = own_tokens(launch, worker);
    for (int64_t token = own.begin; token < own.end; token++)
        extend_cache(launch, &operands, token);
    await_team();

    // Heads that share their keys go together, unless that would leave workers idle.
    bool are_few = token_count(launch) * attributes->kv_heads < worker->count;
    int64_t together = are_few ? 1 : attributes->heads / attributes->kv_heads;
    for (Range run = {0, 0}; run.end < token_count(launch);) {
        run = run_from(launch, run.end);
        bool tiled = range_size(run) >= LEAST_TILED_RUN;
        for (int64_t head = 0; head < attributes->heads; head += tiled ? 1 : together) {
            if (!claim_task(worker))
                continue;
            if (tiled)
                ISA(attend_to_cache)(launch, worker, head, run);
            for (int64_t token = run.begin; !tiled && token < run.end; token++)
                attend_token(launch, &operands, worker, token, (Range){head, head + together});
        }
    }
}
