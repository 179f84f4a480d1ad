// Reads a chunk of the delta rule's operands, and takes a state through it.
#include "device/cpu/kernels/delta_chunk.h"

// A head's rows lie too far apart for the processor to guess them. Queries and keys are fetched so
// many tokens ahead.
enum { TOKENS_AHEAD = 8 };

// Returns the factor that it applied.
static float normalise(float *to, Row from, int64_t size, float scale) {
    copy_scaled(float_row(to, size), from, 1);
    float factor = scale / sqrtf(dot(to, to, size) + 1e-6F);
    scale_floats(to, factor, size);
    return factor;
}

void ISA(delta_read_keys)(DeltaTask *task, Range tokens) {
    const void *x = task->launch->inputs[0];
    float scale = 1 / sqrtf((float)task->launch->attributes.head_size);
    task->tokens = tokens;
    for (int64_t i = 0; i < range_size(tokens); i++) {
        if (i + TOKENS_AHEAD < range_size(tokens)) {
            row_prefetch(part_row(task, x, PART_QUERIES, 0, tokens.begin + i + TOKENS_AHEAD));
            row_prefetch(part_row(task, x, PART_KEYS, 0, tokens.begin + i + TOKENS_AHEAD));
        }
        Row query = part_row(task, x, PART_QUERIES, 0, tokens.begin + i);
        Row key = part_row(task, x, PART_KEYS, 0, tokens.begin + i);
        task->query_factors[i] = normalise(floats_at(task->queries, i), query, task->size, scale);
        task->key_factors[i] = normalise(floats_at(task->keys, i), key, task->size, 1);
    }
}

void ISA(delta_read_gates)(DeltaTask *task, int64_t head) {
    float rate = expf(input_element(task, 2, head)), bias = input_element(task, 3, head);
    for (int64_t i = 0; i < range_size(task->tokens); i++) {
        int64_t index = gate_index(task, head, task->tokens.begin + i);
        float a = input_element(task, 1, index + task->launch->attributes.heads) + bias;
        task->betas[i] = logistic(input_element(task, 1, index));
        // Above 20, softplus is its argument to within rounding.
        task->log_decays[i] = -rate * (a > 20 ? a : log1pf(expf(a)));
    }
}

void ISA(delta_begin_chunk)(DeltaTask *task, Range tokens, bool is_fresh, bool with_queries) {
    ISA(delta_read_keys)(task, tokens);
    task->rows = round_up(range_size(tokens), DELTA_BLOCK);
    task->is_fresh = is_fresh;
    for (int64_t i = range_size(tokens); i < task->rows; i++) {
        row_clear(stored_row(task->queries, i, task->size));
        row_clear(stored_row(task->keys, i, task->size));
        task->betas[i] = task->log_decays[i] = 0;
    }
    transpose_into(task->key_columns, task->keys, task->size, task->rows);
    multiply_into_triangle(task, task->key_products, task->keys, task->key_columns, task->size);
    if (with_queries)
        multiply_into_triangle(task, task->query_products, task->queries, task->key_columns,
                               task->size);
}

// The next matmuls fetch the head's operand, and then the places of its results.
static void want_rows(const DeltaTask *task, int64_t head, bool with_queries) {
    const OpLaunch *launch = task->launch;
    bool backward = launch->kind == OP_DELTA_RULE_BACKWARD;
    Row *row = task->wanted->rows;
    for (int64_t t = task->tokens.end; with_queries && --t >= task->tokens.begin;)
        *row++ = backward ? part_row(task, launch->outputs[0], PART_VALUES, head, t)
                          : mixed_row(task, launch->outputs[0], head, t);
    for (int64_t t = task->tokens.end; --t >= task->tokens.begin;)
        *row++ = backward && with_queries ? mixed_row(task, launch->inputs[4], head, t)
                                          : part_row(task, launch->inputs[0], PART_VALUES, head, t);
    task->wanted->count = (int32_t)(row - task->wanted->rows);
}

// Each exponent is summed from its own first token. A difference of two running sums would lose a
// mild decay that follows strong ones.
void ISA(delta_begin_head)(DeltaTask *task, int64_t head, bool with_queries) {
    want_rows(task, head, with_queries);
    ISA(delta_read_gates)(task, head);
    float running = 0;
    for (int64_t i = 0; i < task->rows; i++)
        task->from_start[i] = running += task->log_decays[i];
    for (int64_t j = 0; j < task->rows; j += LANES) {
        vector_put(task->from_start + j, exponential(vector_at(task->from_start + j)));
        Mask columns = lane_numbers() + (int32_t)j;
        Vector exponent = splat(0);
        for (int64_t i = j / DELTA_BLOCK * DELTA_BLOCK; i < task->rows; i++) {
            Mask earlier = columns < (int32_t)i;
            exponent += choose(earlier, splat(task->log_decays[i]), splat(0));
            Vector decay = choose(columns <= (int32_t)i, exponential(exponent), splat(0));
            Vector product = vector_at(floats_at(task->key_products, i) + j);
            vector_put(floats_at(task->decays, i) + j, decay);
            vector_put(floats_at(task->feedback, i) + j, -task->betas[i] * decay * product);
            if (with_queries)
                vector_put(floats_at(task->scores, i) + j,
                           decay * vector_at(floats_at(task->query_products, i) + j));
        }
    }
}

void ISA(delta_find_updates)(const DeltaTask *task, int64_t head, Matrix updates) {
    if (!task->is_fresh)
        multiply_into(task, updates, task->keys, state_of(task, head), task->rows, task->width,
                      task->size, false);
    for (int64_t i = 0; i < task->rows; i++) {
        const void *x = i < range_size(task->tokens) ? task->launch->inputs[0] : NULL;
        Row value = part_row(task, x, PART_VALUES, head, task->tokens.begin + i);
        float *update = floats_at(updates, i), beta = task->betas[i], decay = task->from_start[i];
        for (int64_t j = 0; j < task->width; j += LANES) {
            Vector recalled = task->is_fresh ? splat(0) : vector_at(update + j);
            vector_put(update + j, beta * (load(value, j) - decay * recalled));
        }
    }
    substitute(task, updates, false);
}

void ISA(delta_advance)(const DeltaTask *task, int64_t head, Matrix updates) {
    Matrix state = state_of(task, head);
    for (int64_t i = 0; i < task->rows; i++)
        copy_scaled(stored_row(task->mixed, i, task->width), stored_row(updates, i, task->width),
                    decays_to_end(task)[i]);
    if (!task->is_fresh)
        decay_state(task, state);
    multiply_into(task, state, task->key_columns, task->mixed, task->size, task->width, task->rows,
                  !task->is_fresh);
}
