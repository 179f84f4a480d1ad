// The head and its losses, a chunk of tokens at a time. A chunk holds copies of only those
// tokens that have targets, so prompts and padding cost nothing.
#include "device/cpu/kernels/kernels.h"
#include "device/ops/losses.h"

// Moves `tokens` on to the next run that has `capacity` targets or ends the micro-batch, and
// returns how many targets it has.
static int64_t advance_chunk(const OpLaunch *launch, int64_t capacity, Range *tokens) {
    int64_t count = 0;
    tokens->begin = tokens->end;
    for (; tokens->end < token_count(launch) && count < capacity; tokens->end++)
        count += launch->slots[tokens->end].target != NO_TARGET;
    return count;
}

// The token of a chunk's row `index`.
static int64_t token_of_row(const OpLaunch *launch, Range tokens, int64_t index) {
    int64_t token = tokens.begin;
    while (launch->slots[token].target == NO_TARGET || index-- > 0)
        token++;
    return token;
}

static float greatest_of(const float *values, int64_t count) {
    Vector greatest = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES)
        greatest = greater(vector_at(values + i), greatest);
    float result = greatest[0];
    for (int lane = 1; lane < LANES; lane++)
        result = fmaxf(result, greatest[lane]);
    return result;
}

// Replaces each value by e^(value - shift), times the slope of any cap that made it, and sums those
// powers alone. Short runs are summed in fp32, and those in double.
INLINE double exponentiate(float *values, int64_t count, float shift, float cap) {
    enum { RUN = 32 * LANES };
    double total = 0;
    for (int64_t first = 0; first < count; first += RUN) {
        Vector sum = splat(0);
        for (int64_t i = first; i < size_min(first + RUN, count); i += LANES) {
            Vector value = vector_at(values + i), power = exponential(value - shift);
            vector_put(values + i, cap > 0 ? power * soft_cap_slope(value, cap) : power);
            sum += power;
        }
        total += lane_sum(sum);
    }
    return total;
}

static void give_value(const OpLaunch *launch, int64_t token, float value) {
    if (launch->kind == OP_HEAD_VALUES)
        ((float *)launch->outputs[0])[token] = value;
}

// Adds one token's losses, and writes dlogits, which may be absent. With the log-sum-exp z, they
// are dvalue·(one-hot - (1 + 2·z_loss·z)·softmax), times the slope of any cap.
static void cross_entropy(const OpLaunch *launch, float *logits, int64_t token, Row dlogits,
                          ExactSum *loss) {
    int64_t vocabulary = launch->attributes.vocabulary, count = padded(vocabulary);
    Slot slot = launch->slots[token];
    double z_loss = launch->kind == OP_HEAD_LOSS ? launch->settings->z_loss : 0;
    float cap = launch->attributes.cap;
    soft_cap_all(logits, vocabulary, cap);
    float slope = cap > 0 ? soft_cap_slope(splat(logits[slot.target]), cap)[0] : 1;
    for (int64_t i = vocabulary; i < count; i++)
        logits[i] = -INFINITY;
    float greatest = greatest_of(logits, count);
    double shortfall = (double)greatest - logits[slot.target];
    double total = cap > 0 ? exponentiate(logits, count, greatest, cap)
                           : exponentiate(logits, count, greatest, 0);
    double entropy = log(total) + shortfall, z = log(total) + greatest;
    exact_sum_add(&loss[LOSS_TOTAL], (float)(slot.weight * (entropy + z_loss * z * z)));
    exact_sum_add(&loss[LOSS_CROSS_ENTROPY], (float)entropy);
    exact_sum_add(&loss[LOSS_CORRECT], shortfall == 0);
    give_value(launch, token, (float)-entropy);

    float gain = (float)(1 + 2 * z_loss * z);
    for (int64_t i = 0; z_loss > 0 && i < dlogits.width; i += LANES)
        vector_put(logits + i, vector_at(logits + i) * gain);
    logits[slot.target] = (float)(logits[slot.target] - total * slope);
    float factor = (float)(-head_dvalue(launch, token) / total);
    for (int64_t i = 0; i < dlogits.width; i += LANES)
        store(dlogits, i, vector_at(logits + i) * factor);
}

static void score(const OpLaunch *launch, float *logits, int64_t token, Row dlogits) {
    int32_t target = launch->slots[token].target;
    give_value(launch, token, logits[target]);
    for (int64_t i = 0; i < padded(dlogits.width); i++)
        logits[i] = i == target ? head_dvalue(launch, token) : 0;
    for (int64_t i = 0; i < dlogits.width; i += LANES)
        store(dlogits, i, vector_at(logits + i));
}

static void chosen_logits(const OpLaunch *launch, const HeadChunk *chunk, Worker *worker) {
    for (ChosenRun run = {0}; chosen_next_run(launch, &run);)
        ISA(multiply)(chosen_matmuls(launch, chunk, run).logits, worker);
    await_team();
}

// A worker has the same part of dx in every matmul, so those need not wait for each other.
static void chosen_gradients(const OpLaunch *launch, const HeadChunk *chunk, Worker *worker) {
    for (ChosenRun run = {0}; chosen_next_run(launch, &run);) {
        HeadMatmuls matmuls = chosen_matmuls(launch, chunk, run);
        ISA(multiply)(matmuls.dx, worker);
        ISA(multiply)(matmuls.dweight, worker);
    }
    await_team();
    Range own = own_part(worker, chunk->count, 1);
    for (ChosenRun run = {0}; chosen_next_run(launch, &run);) {
        Matrix dlogits = matrix_from(chunk->dlogits, 0, run.entries.begin);
        for (int64_t i = own.begin; i < own.end; i++)
            row_clear(stored_row(dlogits, i, range_size(run.entries)));
    }
    await_team();
}

static void run_chunk(const OpLaunch *launch, const HeadChunk *chunk, Range tokens, ExactSum *loss,
                      Worker *worker) {
    int64_t width = launch->attributes.width, vocabulary = launch->attributes.vocabulary;
    HeadMatmuls matmuls = head_matmuls(launch, chunk, (Range){0, vocabulary});
    Range own = own_part(worker, chunk->count, 1);
    for (int64_t i = own.begin; i < own.end; i++)
        row_copy(stored_row(chunk->x, i, width),
                 row_of(launch->inputs[0], launch->type, width, token_of_row(launch, tokens, i)));
    await_team();
    ISA(multiply)(matmuls.logits, worker);
    await_team();
    if (launch->attributes.chosen_count > 0)
        chosen_logits(launch, chunk, worker);
    for (int64_t i = own.begin; i < own.end; i++) {
        float *logits = matrix_from(chunk->logits, i, 0).data;
        int64_t token = token_of_row(launch, tokens, i);
        Row dlogits = stored_row(chunk->dlogits, i, head_trains(launch) ? vocabulary : 0);
        if (launch->attributes.scores)
            score(launch, logits, token, dlogits);
        else
            cross_entropy(launch, logits, token, dlogits, loss);
    }
    await_team();
    if (launch->attributes.chosen_count > 0)
        chosen_gradients(launch, chunk, worker);
    ISA(multiply)(matmuls.dx, worker);
    ISA(multiply)(matmuls.dweight, worker);
    await_team();
    for (int64_t i = own.begin; i < own.end; i++)
        row_copy(row_of(launch->outputs[1], launch->type, width, token_of_row(launch, tokens, i)),
                 stored_row(chunk->dx, i, width));
}

static HeadChunk lay_out_chunk(const OpLaunch *launch, int64_t capacity, const Worker *worker) {
    int64_t width = padded(launch->attributes.width);
    int64_t vocabulary = padded(launch->attributes.vocabulary);
    DataType type = launch->type == TYPE_BF16 && worker->multiplies_bf16 ? TYPE_BF16 : TYPE_FP32;
    float *rest = worker->shared;
    HeadChunk chunk = {.is_first = true};
    chunk.logits = matrix_of(carve(&rest, capacity * vocabulary), TYPE_FP32, vocabulary);
    chunk.dlogits = matrix_of(chunk.logits.data, type, vocabulary * 4 / type_size(type));
    chunk.x = matrix_of(carve(&rest, capacity * width), type, width);
    chunk.dx = matrix_of(carve(&rest, capacity * width), TYPE_FP32, width);
    return chunk;
}

static void clear_gradient(const OpLaunch *launch, int slot, int64_t rows, const Worker *worker) {
    Range own = own_part(worker, rows, 1);
    for (int64_t row = own.begin; !launch->accumulate[slot] && row < own.end; row++)
        row_clear(row_of(launch->outputs[slot], TYPE_FP32, launch->attributes.width, row));
}

static void join_losses(const OpLaunch *launch, const ExactSum *own) {
    for (LossSum sum = 0; sum < LOSS_SUM_COUNT; sum++)
        join_from_worker((ExactSum *)launch->outputs[0] + sum, &own[sum]);
}

void ISA(head)(const OpLaunch *given, Worker *worker) {
    const OpLaunch moved = head_launch(given), *launch = &moved;
    int64_t width = launch->attributes.width;
    int64_t capacity = head_chunk_tokens(&launch->attributes, token_count(launch));
    HeadChunk chunk = lay_out_chunk(launch, capacity, worker);
    ExactSum loss[LOSS_SUM_COUNT] = {{{0}}};
    for (Range tokens = {0, 0}; (chunk.count = advance_chunk(launch, capacity, &tokens)) > 0;) {
        run_chunk(launch, &chunk, tokens, loss, worker);
        chunk.is_first = false;
    }
    if (launch->kind == OP_HEAD_LOSS && launch->outputs[0])
        join_losses(launch, loss);

    Range tokens = own_tokens(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        if (launch->slots[t].target != NO_TARGET)
            continue;
        give_value(launch, t, 0);
        row_clear(row_of(launch->outputs[1], launch->type, width, t));
    }
    if (chunk.is_first) { // no token had a target
        clear_gradient(launch, 2, launch->attributes.vocabulary, worker);
        clear_gradient(launch, 3, launch->attributes.chosen_count, worker);
    }
}

void ISA(pair_loss)(const OpLaunch *launch, Worker *worker) {
    ExactSum loss[LOSS_SUM_COUNT] = {{{0}}};
    Range tokens = own_tokens(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        LossTerms pair = pair_loss(launch, t);
        for (LossSum sum = 0; sum < LOSS_SUM_COUNT; sum++)
            exact_sum_add(&loss[sum], pair.terms[sum]);
    }
    join_losses(launch, loss);
}

void ISA(head_logits)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width;
    HeadChunk chunk = logits_chunk(launch);
    if (chunk.count == 0)
        return;
    for (LogitRun run = {0}; worker->index == 0 && next_logit_run(launch, &run);)
        for (int64_t i = 0; i < range_size(run.tokens); i++)
            row_copy(stored_row(chunk.x, run.row + i, width),
                     row_of(launch->inputs[0], launch->type, width, run.tokens.begin + i));
    await_team();
    Range entries = {0, launch->attributes.vocabulary};
    ISA(multiply_for_generation)(head_matmuls(launch, &chunk, entries).logits, worker);
    await_team();
    for (ChosenRun run = {0}; chosen_next_run(launch, &run);)
        ISA(multiply_for_generation)(chosen_matmuls(launch, &chunk, run).logits, worker);
    if (launch->attributes.cap == 0)
        return;
    await_team();
    Row logits = float_row(launch->outputs[0], chunk.count * entries.end);
    Range own = own_part(worker, logits.width, MOST_LANES);
    for (int64_t i = own.begin; i < own.end; i += LANES)
        store(logits, i, soft_cap(load(logits, i), launch->attributes.cap));
}
