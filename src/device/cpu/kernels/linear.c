// The ops that are one matmul, and the gradient of a linear layer's bias.
#include "device/cpu/kernels/kernels.h"

// A worker owns some of the columns, and adds to them in the order of the tokens.
static void bias_backward(const OpLaunch *launch, const Worker *worker) {
    int64_t out_width = launch->attributes.out_width;
    Range own = own_part(worker, out_width, MOST_LANES);
    Row dbias = row_part(float_row(launch->outputs[1], out_width), own.begin, range_size(own));
    if (!launch->accumulate[1])
        row_clear(dbias);
    for (int64_t t = 0; t < token_count(launch); t++) {
        Row dy = row_of(launch->inputs[0], launch->type, out_width, t);
        row_add(dbias, row_part(dy, own.begin, range_size(own)));
    }
}

void ISA(linear)(const OpLaunch *launch, Worker *worker) {
    if (launch->kind == OP_LINEAR_WEIGHT_BACKWARD && launch->outputs[1])
        bias_backward(launch, worker);
    AddendCopy copy = linear_addend_copy(launch);
    if (copy.to.data) {
        Range tokens = own_tokens(launch, worker);
        for (int64_t t = tokens.begin; t < tokens.end; t++)
            row_copy(stored_row(copy.to, t, copy.width), stored_row(copy.from, t, copy.width));
        await_team();
    }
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
