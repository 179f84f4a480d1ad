// The gated delta rule's forward op, and how both its ops are cut into tasks. Chunks count from an
// example's start, so packing changes no bit.
#include "base/pulse.h"
#include "device/cpu/kernels/delta_chunk.h"

// In generation, a shorter run goes token by token.
enum { LEAST_CHUNKED_RUN = 4 };

static void mix_chunk(const DeltaTask *task, int64_t head) {
    if (!task->is_fresh) {
        multiply_into(task, task->mixed, task->queries, state_of(task, head), task->rows,
                      task->width, task->size, false);
        scale_tokens(task, task->mixed, task->from_start);
    }
    multiply_by_triangle(task, task->mixed, task->scores, task->updates, task->width,
                         !task->is_fresh);
    for (int64_t i = 0; i < range_size(task->tokens); i++)
        row_copy(mixed_row(task, task->launch->outputs[0], head, task->tokens.begin + i),
                 stored_row(task->mixed, i, task->width));
}

static void forward_by_chunks(DeltaTask *task, Range run, bool is_fresh) {
    bool keeps_state = task->launch->attributes.sequences > 0;
    for (int64_t first = run.begin; first < run.end; first += DELTA_CHUNK) {
        Range tokens = {first, size_min(first + DELTA_CHUNK, run.end)};
        ISA(delta_begin_chunk)(task, tokens, is_fresh && first == run.begin, true);
        for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
            ISA(delta_begin_head)(task, head, true);
            ISA(delta_find_updates)(task, head, task->updates);
            mix_chunk(task, head);
            if (tokens.end < run.end || keeps_state)
                ISA(delta_advance)(task, head, task->updates);
        }
    }
}

// An example of one slot, as padding is, needs no state: out = beta·(q·k)·v.
static void forward_lone(DeltaTask *task, Range slots) {
    const OpLaunch *launch = task->launch;
    ISA(delta_read_keys)(task, slots);
    for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
        ISA(delta_read_gates)(task, head);
        for (int64_t i = 0, t = slots.begin; t < slots.end; i++, t++) {
            float product = dot(floats_at(task->queries, i), floats_at(task->keys, i), task->size);
            copy_scaled(mixed_row(task, launch->outputs[0], head, t),
                        part_row(task, launch->inputs[0], PART_VALUES, head, t),
                        task->betas[i] * product);
        }
    }
}

// Gives a row of the state that generation keeps for a sequence.
INLINE Row kept_row(const DeltaTask *task, int64_t sequence, int64_t head, int64_t row) {
    const OpAttributes *attributes = &task->launch->attributes;
    return row_of(task->launch->outputs[1], TYPE_FP32, attributes->value_size,
                  (sequence * attributes->heads + head) * attributes->head_size + row);
}

// The recurrence for token i of those that were read, on the kept state where it lies.
static void step_token(const DeltaTask *task, int64_t sequence, int64_t head, int64_t i) {
    const OpLaunch *launch = task->launch;
    int64_t size = launch->attributes.head_size, width = task->width, t = task->tokens.begin + i;
    const float *query = floats_at(task->queries, i), *key = floats_at(task->keys, i);
    float *update = floats_at(task->updates, 0), *mixed = floats_at(task->mixed, 0);
    float decay = expf(task->log_decays[i]);
    row_clear(float_row(update, width));
    row_clear(float_row(mixed, width));
    for (int64_t row = 0; row < size; row++) {
        Row state = kept_row(task, sequence, head, row);
        Vector factor = splat(key[row]);
        for (int64_t j = 0; j < width; j += LANES)
            vector_put(update + j, multiply_add(factor, load(state, j), vector_at(update + j)));
    }
    Row value = part_row(task, launch->inputs[0], PART_VALUES, head, t);
    for (int64_t j = 0; j < width; j += LANES)
        vector_put(update + j, task->betas[i] * (load(value, j) - decay * vector_at(update + j)));
    for (int64_t row = 0; row < size; row++) {
        Row state = kept_row(task, sequence, head, row);
        Vector key_factor = splat(key[row]), query_factor = splat(query[row]);
        for (int64_t j = 0; j < width; j += LANES) {
            Vector next = multiply_add(key_factor, vector_at(update + j), decay * load(state, j));
            store(state, j, next);
            vector_put(mixed + j, multiply_add(query_factor, next, vector_at(mixed + j)));
        }
    }
    row_copy(mixed_row(task, launch->outputs[0], head, t), float_row(mixed, width));
}

static void generate_by_tokens(DeltaTask *task, Range run, Slot first) {
    ISA(delta_read_keys)(task, run);
    for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
        ISA(delta_read_gates)(task, head);
        for (int64_t row = 0; first.position == 0 && row < task->launch->attributes.head_size;
             row++)
            row_clear(kept_row(task, first.example, head, row));
        for (int64_t i = 0; i < range_size(run); i++)
            step_token(task, first.example, head, i);
    }
}

static void generate_by_chunks(DeltaTask *task, Range run, Slot first) {
    int64_t size = task->launch->attributes.head_size;
    for (int64_t head = task->heads.begin; first.position > 0 && head < task->heads.end; head++)
        for (int64_t row = 0; row < task->size; row++)
            row_copy(stored_row(state_of(task, head), row, task->width),
                     row < size ? kept_row(task, first.example, head, row) : float_row(NULL, 0));
    forward_by_chunks(task, run, first.position == 0);
    for (int64_t head = task->heads.begin; head < task->heads.end; head++)
        for (int64_t row = 0; row < size; row++)
            row_copy(kept_row(task, first.example, head, row),
                     stored_row(state_of(task, head), row, task->width));
}

static void carve_task(DeltaTask *task) {
    float **rest = &task->rest;
    task->queries = carve_matrix(rest, DELTA_CHUNK, task->size);
    task->keys = carve_matrix(rest, DELTA_CHUNK, task->size);
    task->key_columns = carve_matrix(rest, task->size, DELTA_CHUNK);
    task->key_products = carve_matrix(rest, DELTA_CHUNK, DELTA_CHUNK);
    task->query_products = carve_matrix(rest, DELTA_CHUNK, DELTA_CHUNK);
    task->decays = carve_matrix(rest, DELTA_CHUNK, DELTA_CHUNK);
    task->feedback = carve_matrix(rest, DELTA_CHUNK, DELTA_CHUNK);
    task->scores = carve_matrix(rest, DELTA_CHUNK, DELTA_CHUNK);
    task->updates = carve_matrix(rest, DELTA_CHUNK, task->width);
    task->mixed = carve_matrix(rest, DELTA_CHUNK, task->width);
    task->states =
        carve(rest, range_size(task->heads) * delta_matrix_floats(task->size, task->width));
}

static void run_task(const OpLaunch *launch, const Worker *worker, int64_t key_head, Range run,
                     bool are_lone) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t sharers = attributes->heads / attributes->kv_heads;
    Wanted wanted;
    wanted.count = 0;
    DeltaTask task = {.launch = launch,
                      .key_head = key_head,
                      .heads = {key_head * sharers, (key_head + 1) * sharers},
                      .size = padded(attributes->head_size),
                      .width = padded(attributes->value_size),
                      .rest = worker->scratch,
                      .wanted = &wanted};
    carve_task(&task);
    if (launch->kind == OP_DELTA_RULE_BACKWARD)
        (are_lone ? ISA(delta_backward_lone) : ISA(delta_backward))(&task, worker->shared, run);
    else if (are_lone)
        forward_lone(&task, run);
    else if (!attributes->sequences)
        forward_by_chunks(&task, run, true);
    else if (range_size(run) < LEAST_CHUNKED_RUN)
        generate_by_tokens(&task, run, launch->slots[run.begin]);
    else
        generate_by_chunks(&task, run, launch->slots[run.begin]);
    pulse_beat();
}

// Says whether a slot is the last of its example, or in generation of its sequence's run.
static bool ends_run(const OpLaunch *launch, int64_t token) {
    const Slot *slot = launch->slots + token;
    return (token + 1) % launch->length == 0 || slot[1].position == 0 ||
           (launch->attributes.sequences && slot[1].example != slot->example);
}

void ISA(delta_rule)(const OpLaunch *launch, Worker *worker) {
    for (Range run = {0, 0}; run.end < token_count(launch);) {
        run = (Range){run.end, run.end + 1};
        // Examples of one slot go together, since a task for each would cost more than its work.
        bool are_lone = !launch->attributes.sequences && ends_run(launch, run.begin);
        int64_t limit = size_min(run.begin + DELTA_CHUNK, token_count(launch));
        while (are_lone ? run.end < limit && ends_run(launch, run.end)
                        : !ends_run(launch, run.end - 1))
            run.end++;
        for (int64_t key_head = 0; key_head < launch->attributes.kv_heads; key_head++)
            if (claim_task(worker))
                run_task(launch, worker, key_head, run, are_lone);
    }
    if (launch->kind == OP_DELTA_RULE_BACKWARD) {
        await_team();
        ISA(delta_sum_terms)(launch, worker);
    }
}
