// The output layer, its cross entropy and both its gradients, a chunk of tokens at a time. Tokens
// without a target are left out of the chunks.
#include "device/cpu/kernels/functions.h"
#include "device/cpu/kernels/kernels.h"

typedef struct {
    Range tokens;   // of the pass
    int64_t count;  // of those tokens that have targets; each has a row in the matrices
    Matrix logits;  // [count, vocabulary]
    Matrix dlogits; // each row lies on its logits
    Matrix x, dx;   // [count, width]
} Chunk;

static void advance_chunk(const OpLaunch *launch, int64_t capacity, Chunk *chunk) {
    int64_t end = chunk->tokens.end;
    for (chunk->count = 0; end < token_count(launch) && chunk->count < capacity; end++)
        chunk->count += launch->slots[end].target != NO_TARGET;
    chunk->tokens = (Range){chunk->tokens.end, end};
}

// The token of the chunk's row `index`.
static int64_t token_of_row(const OpLaunch *launch, const Chunk *chunk, int64_t index) {
    int64_t token = chunk->tokens.begin;
    while (launch->slots[token].target == NO_TARGET || index-- > 0)
        token++;
    return token;
}

static Row chunk_row(Matrix matrix, int64_t index, int64_t width) {
    return row_part(row_of(matrix.data, matrix.type, matrix.stride, index), 0, width);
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

// Replaces each value by e^(value - shift). Short runs are summed in fp32, and those in double.
static double exponentiate(float *values, int64_t count, float shift) {
    enum { RUN = 32 * LANES };
    double total = 0;
    for (int64_t first = 0; first < count; first += RUN) {
        Vector sum = splat(0);
        for (int64_t i = first; i < size_min(first + RUN, count); i += LANES) {
            Vector power = exponential(vector_at(values + i) - shift);
            vector_put(values + i, power);
            sum += power;
        }
        total += lane_sum(sum);
    }
    return total;
}

// Returns one token's loss, and writes dlogits = scale·(softmax - one-hot), which may be absent.
static float cross_entropy(float *logits, int64_t vocabulary, int32_t target, float scale,
                           Row dlogits) {
    int64_t count = padded(vocabulary);
    for (int64_t i = vocabulary; i < count; i++)
        logits[i] = -INFINITY;
    float greatest = greatest_of(logits, count);
    double shortfall = (double)greatest - logits[target];
    double total = exponentiate(logits, count, greatest);
    logits[target] = (float)(logits[target] - total);
    float factor = (float)(scale / total);
    for (int64_t i = 0; i < dlogits.width; i += LANES)
        store(dlogits, i, vector_at(logits + i) * factor);
    return (float)(log(total) + shortfall);
}

static void chunk_forward(const OpLaunch *launch, const Chunk *chunk, ExactSum *loss,
                          Worker *worker) {
    int64_t width = launch->attributes.width, vocabulary = launch->attributes.vocabulary;
    Range own = share_of(worker, chunk->count, 1);
    for (int64_t i = own.begin; i < own.end; i++)
        row_copy(chunk_row(chunk->x, i, width),
                 row_of(launch->inputs[0], launch->type, width, token_of_row(launch, chunk, i)));
    await_team();
    Matrix weight = {(void *)launch->inputs[1], launch->type, width, true};
    ISA(multiply)
    ((Matmul){chunk->count, vocabulary, width, chunk->x, weight, chunk->logits, false}, (Row){0},
     worker);
    await_team();
    bool trains = launch->outputs[1] || launch->outputs[2];
    for (int64_t i = own.begin; i < own.end; i++) {
        float *logits = (float *)chunk->logits.data + i * chunk->logits.stride;
        int32_t target = launch->slots[token_of_row(launch, chunk, i)].target;
        exact_sum_add(loss, cross_entropy(logits, vocabulary, target,
                                          trains ? launch->settings->gradient_scale : 0,
                                          chunk_row(chunk->dlogits, i, trains ? vocabulary : 0)));
    }
    await_team();
}

// dx = dlogits·weight and dweight = dlogitsᵀ·x
static void chunk_backward(const OpLaunch *launch, const Chunk *chunk, bool accumulate,
                           Worker *worker) {
    int64_t width = launch->attributes.width, vocabulary = launch->attributes.vocabulary;
    if (launch->outputs[1]) {
        Matrix weight = {(void *)launch->inputs[1], launch->type, width, false};
        Matmul dx = {chunk->count, width, vocabulary, chunk->dlogits, weight, chunk->dx, false};
        ISA(multiply)(dx, (Row){0}, worker);
    }
    if (launch->outputs[2]) {
        Matrix total = {launch->outputs[2], TYPE_FP32, width, false};
        Matmul dweight = {vocabulary, width, chunk->count, chunk->dlogits,
                          chunk->x,   total, accumulate};
        dweight.a.transposed = true;
        ISA(multiply)(dweight, (Row){0}, worker);
    }
    await_team();
    Range own = share_of(worker, chunk->count, 1);
    for (int64_t i = own.begin; i < own.end; i++)
        row_copy(row_of(launch->outputs[1], launch->type, width, token_of_row(launch, chunk, i)),
                 chunk_row(chunk->dx, i, width));
}

static Chunk lay_out_chunk(const OpLaunch *launch, int64_t capacity, const Worker *worker) {
    int64_t width = padded(launch->attributes.width);
    int64_t vocabulary = padded(launch->attributes.vocabulary);
    DataType type = launch->type == TYPE_BF16 && worker->multiplies_bf16 ? TYPE_BF16 : TYPE_FP32;
    float *rest = worker->shared;
    Chunk chunk = {0};
    chunk.logits = (Matrix){carve(&rest, capacity * vocabulary), TYPE_FP32, vocabulary, false};
    chunk.dlogits = (Matrix){chunk.logits.data, type, vocabulary * 4 / type_size(type), false};
    chunk.x = (Matrix){carve(&rest, capacity * width), type, width, false};
    chunk.dx = (Matrix){carve(&rest, capacity * width), TYPE_FP32, width, false};
    return chunk;
}

void ISA(head_loss)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width;
    int64_t capacity = head_chunk_tokens(&launch->attributes, token_count(launch));
    Chunk chunk = lay_out_chunk(launch, capacity, worker);
    ExactSum loss = {{0}};
    bool accumulate = launch->accumulate[2];
    for (advance_chunk(launch, capacity, &chunk); chunk.count > 0;
         advance_chunk(launch, capacity, &chunk)) {
        chunk_forward(launch, &chunk, &loss, worker);
        chunk_backward(launch, &chunk, accumulate, worker);
        accumulate = true;
    }
    if (launch->outputs[0])
        join_from_worker(launch->outputs[0], &loss);

    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++)
        if (launch->slots[t].target == NO_TARGET)
            row_clear(row_of(launch->outputs[1], launch->type, width, t));
    if (!accumulate) { // no token had a target
        Range own = share_of(worker, launch->attributes.vocabulary, 1);
        for (int64_t word = own.begin; word < own.end; word++)
            row_clear(row_of(launch->outputs[2], TYPE_FP32, width, word));
    }
}

void ISA(head_logits)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width, vocabulary = launch->attributes.vocabulary;
    Row last = row_of(launch->inputs[0], launch->type, width, token_count(launch) - 1);
    Matmul matmul = {.rows = 1,
                     .columns = vocabulary,
                     .depth = width,
                     .a = {last.data, launch->type, width, false},
                     .b = {(void *)launch->inputs[1], launch->type, width, true},
                     .c = {launch->outputs[0], TYPE_FP32, vocabulary, false}};
    ISA(multiply)(matmul, (Row){0}, worker);
}
