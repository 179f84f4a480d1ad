// The gated delta rule's backward op. It goes through an example's chunks once to record their
// states and updates, and then back through them with the state's gradient in the state's place.
#include "base/pulse.h"
#include "device/cpu/kernels/delta_chunk.h"

// The gradients of one chunk.
typedef struct {
    // These are sums over the value heads, in their order.
    Matrix queries, keys;                // [rows, size]
    Matrix query_products, key_products; // [rows, rows]
    // These are the present head's.
    float log_betas[DELTA_CHUNK], log_decays[DELTA_CHUNK];
    Matrix spare;          // [rows, size]
    Matrix update_columns; // [width, rows]
    Matrix state_columns;  // [width, size]
    bool is_last;          // the state after the chunk has no gradient, and that is never read
    float *terms;          // [heads, of dlog_rates or dbiases, tokens]
} Gradients;

typedef struct {
    Matrix state_columns; // [width, size]
    Matrix updates;       // [rows, width]
} Record;

static Gradients carve_gradients(DeltaTask *task, float *shared) {
    Gradients d = {.terms = shared};
    d.queries = carve_matrix(&task->rest, DELTA_CHUNK, task->size);
    d.keys = carve_matrix(&task->rest, DELTA_CHUNK, task->size);
    d.query_products = carve_matrix(&task->rest, DELTA_CHUNK, DELTA_CHUNK);
    d.key_products = carve_matrix(&task->rest, DELTA_CHUNK, DELTA_CHUNK);
    d.spare = carve_matrix(&task->rest, DELTA_CHUNK, task->size);
    d.update_columns = carve_matrix(&task->rest, task->width, DELTA_CHUNK);
    d.state_columns = carve_matrix(&task->rest, task->width, task->size);
    return d;
}

// The records follow the gradients.
static Record record_of(const DeltaTask *task, int64_t chunk, int64_t head) {
    int64_t index = chunk * range_size(task->heads) + head - task->heads.begin;
    float *place = task->rest + index * delta_record_floats(&task->launch->attributes);
    Matrix state_columns = carve_matrix(&place, task->width, task->size);
    return (Record){state_columns, carve_matrix(&place, DELTA_CHUNK, task->width)};
}

static Range chunk_tokens(Range example, int64_t chunk) {
    int64_t first = example.begin + chunk * DELTA_CHUNK;
    return (Range){first, size_min(first + DELTA_CHUNK, example.end)};
}

static void clear_rows(Matrix matrix, int64_t rows) {
    row_clear(float_row(matrix.data, rows * matrix.stride));
}

static void record_chunks(DeltaTask *task, Range example, int64_t chunks) {
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        ISA(delta_begin_chunk)(task, chunk_tokens(example, chunk), chunk == 0, false);
        for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
            Record record = record_of(task, chunk, head);
            ISA(delta_begin_head)(task, head, false);
            if (chunk > 0)
                transpose_into(record.state_columns, state_of(task, head), task->width, task->size);
            ISA(delta_find_updates)(task, head, record.updates);
            if (chunk + 1 < chunks)
                ISA(delta_advance)(task, head, record.updates);
        }
    }
}

// Leaves dy in `mixed` and dv in `updates`. It begins the log_decays' gradients: a token's decay
// shrinks each earlier update on its way to the chunk's end.
static void updates_backward(const DeltaTask *task, Gradients *d, int64_t head, Matrix updates) {
    const OpLaunch *launch = task->launch;
    int64_t count = range_size(task->tokens), width = task->width;
    Matrix dy = task->mixed, dupdates = task->updates;
    if (!d->is_last) {
        multiply_into(task, dupdates, task->keys, state_of(task, head), task->rows, width,
                      task->size, false);
        scale_tokens(task, dupdates, decays_to_end(task));
    }
    float earlier = 0;
    for (int64_t i = 0; i < task->rows; i++) {
        row_copy(stored_row(dy, i, width), mixed_row(task, i < count ? launch->inputs[4] : NULL,
                                                     head, task->tokens.begin + i));
        d->log_decays[i] = earlier;
        if (!d->is_last)
            earlier += dot(floats_at(dupdates, i), floats_at(updates, i), width);
    }
    multiply_by_triangle(task, dupdates, transpose_of(task->scores), dy, width, !d->is_last);
    substitute(task, dupdates, true);
    for (int64_t i = 0; i < count; i++)
        d->log_betas[i] = dot(floats_at(dupdates, i), floats_at(updates, i), width);
    scale_tokens(task, dupdates, task->betas);
    for (int64_t i = 0; i < count; i++)
        row_copy(part_row(task, launch->outputs[0], PART_VALUES, head, task->tokens.begin + i),
                 stored_row(dupdates, i, width));
}

// Token t's decay is a factor of decays[i, j] for j < t ≤ i. Only those terms are summed, because
// the usual sums of rows less sums of columns leave rounding errors that a strong rate magnifies.
static void products_backward(const DeltaTask *task, Gradients *d, Matrix updates) {
    Matrix by_queries = task->scores, by_keys = task->feedback; // both have served
    transpose_into(d->update_columns, updates, task->width, task->rows);
    multiply_into_triangle(task, by_queries, task->mixed, d->update_columns, task->width);
    multiply_into_triangle(task, by_keys, task->updates, d->update_columns, task->width);
    float later[DELTA_CHUNK] = {0}; // each column's terms from row i on
    for (int64_t i = task->rows - 1; i >= 0; i--) {
        Vector total = splat(0);
        for (int64_t j = 0; j <= i; j += LANES) {
            int64_t at = i * task->decays.stride + j;
            Mask earlier = lane_numbers() < (int32_t)(i - j);
            Vector decay = vector_at(floats_at(task->decays, 0) + at);
            Vector dquery = decay * vector_at(floats_at(by_queries, 0) + at);
            Vector dkey = choose(earlier, -decay * vector_at(floats_at(by_keys, 0) + at), splat(0));
            float *dqueries = floats_at(d->query_products, 0) + at;
            float *dkeys = floats_at(d->key_products, 0) + at;
            vector_put(dqueries, vector_at(dqueries) + dquery);
            vector_put(dkeys, vector_at(dkeys) + dkey);
            Vector terms = vector_at(later + j) +
                           dquery * vector_at(floats_at(task->query_products, 0) + at) +
                           dkey * vector_at(floats_at(task->key_products, 0) + at);
            vector_put(later + j, terms);
            total += choose(earlier, terms, splat(0));
        }
        d->log_decays[i] += lane_sum(total);
    }
}

// For what the keys wrote to the state after the chunk. Returns the gradient of the logarithm of
// the whole chunk's decay. It overwrites the record's updates.
static float writing_backward(const DeltaTask *task, Gradients *d, int64_t head, Record record) {
    transpose_into(d->state_columns, state_of(task, head), task->width, task->size);
    scale_tokens(task, record.updates, decays_to_end(task));
    multiply_into(task, d->keys, record.updates, d->state_columns, task->rows, task->size,
                  task->width, true);
    double sum = 0;
    for (int64_t i = 0; !task->is_fresh && i < task->width; i++)
        sum += dot(floats_at(d->state_columns, i), floats_at(record.state_columns, i), task->size);
    return (float)sum * task->from_start[task->rows - 1];
}

// For what the queries and the keys read from the state before the chunk, whose gradient it makes.
static void reading_backward(const DeltaTask *task, Gradients *d, int64_t head, Record record,
                             float of_whole_decay) {
    Matrix dstate = state_of(task, head);
    if (!d->is_last)
        decay_state(task, dstate);
    for (AttentionPart part = PART_QUERIES; part <= PART_KEYS; part++) {
        bool by_keys = part == PART_KEYS;
        Matrix readers = by_keys ? task->keys : task->queries;
        Matrix dread = by_keys ? task->updates : task->mixed;
        for (int64_t i = 0; i < task->rows; i++)
            scale_floats(floats_at(dread, i), by_keys ? -task->from_start[i] : task->from_start[i],
                         task->width);
        multiply_into(task, d->spare, dread, record.state_columns, task->rows, task->size,
                      task->width, false);
        float later = by_keys ? 0 : of_whole_decay;
        for (int64_t i = task->rows - 1; i >= 0; i--) {
            later += dot(floats_at(d->spare, i), floats_at(readers, i), task->size);
            d->log_decays[i] += later;
            add_scaled(floats_at(by_keys ? d->keys : d->queries, i), floats_at(d->spare, i), 1,
                       task->size);
        }
        multiply_into(task, dstate, transpose_of(readers), dread, task->size, task->width,
                      task->rows, by_keys || !d->is_last);
    }
}

static void write_gates(const DeltaTask *task, const Gradients *d, int64_t head) {
    const OpLaunch *launch = task->launch;
    int64_t heads = launch->attributes.heads, tokens = token_count(launch);
    float rate = expf(input_element(task, 2, head)), bias = input_element(task, 3, head);
    for (int64_t i = 0, t = task->tokens.begin; t < task->tokens.end; i++, t++) {
        int64_t index = gate_index(task, head, t);
        float db = d->log_betas[i] * logistic(-input_element(task, 1, index));
        float da =
            d->log_decays[i] * -rate * logistic(input_element(task, 1, index + heads) + bias);
        store(row_of(launch->outputs[1], launch->type, 1, index), 0, splat(db));
        store(row_of(launch->outputs[1], launch->type, 1, index + heads), 0, splat(da));
        d->terms[2 * head * tokens + t] = d->log_decays[i] * task->log_decays[i];
        d->terms[(2 * head + 1) * tokens + t] = da;
    }
}

// Normalising made a vector of this squared length, by this factor.
static void normalise_backward(Row dx, const float *dnormal, const float *normal, int64_t size,
                               float squared_length, float factor) {
    float along = dot(dnormal, normal, size) / squared_length;
    for (int64_t j = 0; j < size; j += LANES)
        store(dx, j, factor * (vector_at(dnormal + j) - along * vector_at(normal + j)));
}

static void write_keys(const DeltaTask *task, const Gradients *d) {
    void *dx = task->launch->outputs[0];
    float squared_length = 1 / (float)task->launch->attributes.head_size;
    for (int64_t i = 0, t = task->tokens.begin; t < task->tokens.end; i++, t++) {
        normalise_backward(part_row(task, dx, PART_QUERIES, 0, t), floats_at(d->queries, i),
                           floats_at(task->queries, i), task->size, squared_length,
                           task->query_factors[i]);
        normalise_backward(part_row(task, dx, PART_KEYS, 0, t), floats_at(d->keys, i),
                           floats_at(task->keys, i), task->size, 1, task->key_factors[i]);
    }
}

static void chunk_backward(DeltaTask *task, Gradients *d, Range example, int64_t chunk) {
    ISA(delta_begin_chunk)(task, chunk_tokens(example, chunk), chunk == 0, true);
    d->is_last = task->tokens.end == example.end;
    clear_rows(d->queries, task->rows);
    clear_rows(d->keys, task->rows);
    clear_rows(d->query_products, task->rows);
    clear_rows(d->key_products, task->rows);
    for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
        Record record = record_of(task, chunk, head);
        ISA(delta_begin_head)(task, head, true);
        updates_backward(task, d, head, record.updates);
        products_backward(task, d, record.updates);
        float of_whole_decay = d->is_last ? 0 : writing_backward(task, d, head, record);
        if (!task->is_fresh)
            reading_backward(task, d, head, record, of_whole_decay);
        write_gates(task, d, head);
    }
    int64_t size = task->size;
    multiply_by_triangle(task, d->queries, d->query_products, task->keys, size, true);
    multiply_by_triangle(task, d->keys, transpose_of(d->query_products), task->queries, size, true);
    multiply_by_triangle(task, d->keys, d->key_products, task->keys, size, true);
    multiply_by_triangle(task, d->keys, transpose_of(d->key_products), task->keys, size, true);
    write_keys(task, d);
}

void ISA(delta_backward)(DeltaTask *task, float *shared, Range example) {
    Gradients d = carve_gradients(task, shared);
    int64_t chunks = divide_up(range_size(example), DELTA_CHUNK);
    record_chunks(task, example, chunks);
    for (int64_t chunk = chunks - 1; chunk >= 0; chunk--)
        chunk_backward(task, &d, example, chunk);
}

// Here out = beta·(q·k)·v, and the decay has no gradient.
void ISA(delta_backward_lone)(DeltaTask *task, float *shared, Range slots) {
    const OpLaunch *launch = task->launch;
    Gradients d = carve_gradients(task, shared);
    ISA(delta_read_keys)(task, slots);
    clear_rows(d.queries, range_size(slots));
    clear_rows(d.keys, range_size(slots));
    for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
        ISA(delta_read_gates)(task, head);
        for (int64_t i = 0, t = slots.begin; t < slots.end; i++, t++) {
            const float *query = floats_at(task->queries, i), *key = floats_at(task->keys, i);
            Row dy = mixed_row(task, launch->inputs[4], head, t);
            Row value = part_row(task, launch->inputs[0], PART_VALUES, head, t);
            float product = dot(query, key, task->size);
            float dproduct = task->betas[i] * row_dot(dy, value);
            copy_scaled(part_row(task, launch->outputs[0], PART_VALUES, head, t), dy,
                        task->betas[i] * product);
            add_scaled(floats_at(d.queries, i), key, dproduct, task->size);
            add_scaled(floats_at(d.keys, i), query, dproduct, task->size);
            d.log_betas[i] = dproduct * product;
        }
        write_gates(task, &d, head);
    }
    write_keys(task, &d);
}

void ISA(delta_sum_terms)(const OpLaunch *launch, const Worker *worker) {
    int64_t tokens = token_count(launch);
    Range own = own_part(worker, 2 * (int64_t)launch->attributes.heads, 1);
    for (int64_t index = own.begin; index < own.end; index++) {
        int64_t slot = 2 + index % 2;
        float *gradient = launch->outputs[slot];
        if (!gradient)
            continue;
        const float *terms = (const float *)worker->shared + index * tokens;
        double sum = launch->accumulate[slot] ? gradient[index / 2] : 0;
        for (int64_t t = 0; t < tokens; t++)
            sum += terms[t];
        gradient[index / 2] = (float)sum;
        pulse_beat();
    }
}
