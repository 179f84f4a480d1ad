// Linear ops: one matmul, or one for each piece of NF4 and for each expert.
#include "device/cpu/kernels/kernels.h"

// A worker owns some of the columns, and adds to them in the order of the tokens.
static void bias_backward(const OpLaunch *launch, const Worker *worker) {
    int64_t out_width = launch->attributes.out_width;
    Range own = own_part(worker, out_width, MOST_LANES);
    Row dbias = row_part(float_row(launch->outputs[1], out_width), own.begin, range_size(own));
    if (!launch->accumulate[1])
        row_clear(dbias);
    for (int64_t t = 0; t < token_count(launch); t++) {
        Row dy = row_of(launch->inputs[0], result_type(launch), out_width, t);
        row_add(dbias, row_part(dy, own.begin, range_size(own)));
    }
}

static void run_layer(const OpLaunch *launch, Worker *worker) {
    if (launch->kind == OP_LINEAR_WEIGHT_BACKWARD && launch->outputs[1])
        bias_backward(launch, worker);
    void (*multiply)(Matmul, Worker *) =
        launch->attributes.sequences ? ISA(multiply_for_generation) : ISA(multiply);
    if (!linear_widens(launch->kind, &launch->attributes)) {
        multiply(linear_matmul(launch), worker);
        return;
    }
    int64_t columns = widened_columns(launch->kind, &launch->attributes, token_count(launch));
    for (QuantizedPiece piece = {0};
         quantized_next_piece(launch, columns, worker->shared, &piece);) {
        for (int32_t i = 0; i < piece.part_count; i++)
            ISA(widen_nf4)(&piece.parts[i], worker);
        await_team();
        multiply(piece.matmul, worker);
        await_team();
    }
}

static void run_idle_expert(const OpLaunch *launch) {
    for (int32_t slot = 0; slot < 2; slot++)
        if (idle_expert_bytes(launch, slot) > 0)
            memset(launch->outputs[slot], 0, (size_t)idle_expert_bytes(launch, slot));
}

// An expert's matmul is too small to divide well, so it goes whole to the first free worker. Only
// one with more than half of a worker's share of the rows is cut into parts. The whole team still
// works on each expert if it must widen NF4, or has only a few to read, as in generation.
static void run_experts(const OpLaunch *launch, Worker *worker) {
    bool together =
        linear_widens(launch->kind, &launch->attributes) || launch->attributes.sequences;
    for (int32_t expert = 0; expert < launch->attributes.experts; expert++) {
        OpLaunch own = expert_launch(launch, launch->inputs[4], expert);
        if (own.length == 0 && claim_task(worker))
            run_idle_expert(&own);
        if (own.length > 0 && together) {
            run_layer(&own, worker);
            continue;
        }
        Worker part = *worker;
        part.count = (int32_t)size_min(
            worker->count, divide_up(2 * token_count(&own) * worker->count, row_count(launch)));
        for (part.index = 0; part.index < part.count; part.index++)
            if (claim_task(worker))
                run_layer(&own, &part);
        worker->failed = part.failed;
    }
}

void ISA(linear)(const OpLaunch *launch, Worker *worker) {
    AddendCopy copy = linear_addend_copy(launch);
    if (copy.to.data) {
        Range rows = own_part(worker, row_count(launch), 1);
        for (int64_t i = rows.begin; i < rows.end; i++)
            row_copy(stored_row(copy.to, i, copy.width), stored_row(copy.from, i, copy.width));
        await_team();
    }
    (launch->attributes.experts ? run_experts : run_layer)(launch, worker);
}
