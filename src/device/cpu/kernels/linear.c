// Linear layers, with the weight in either layout.
#include "device/cpu/kernels/kernels.h"

static Matrix input_matrix(const OpLaunch *launch, int slot, int64_t width, bool transposed) {
    return (Matrix){(void *)launch->inputs[slot], launch->type, width, transposed};
}

// As [width, out_width].
static Matrix weight_matrix(const OpLaunch *launch) {
    const OpAttributes *attributes = &launch->attributes;
    return attributes->inputs_first ? input_matrix(launch, 1, attributes->out_width, false)
                                    : input_matrix(launch, 1, attributes->width, true);
}

// y = x·weight + bias
void ISA(linear)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width, out_width = launch->attributes.out_width;
    Matmul matmul = {.rows = token_count(launch),
                     .columns = out_width,
                     .depth = width,
                     .a = input_matrix(launch, 0, width, false),
                     .b = weight_matrix(launch),
                     .c = {launch->outputs[0], launch->type, out_width, false}};
    ISA(multiply)(matmul, row_of(launch->inputs[2], launch->type, out_width, 0), worker);
}

// dx = dy·weightᵀ
void ISA(linear_backward)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width, out_width = launch->attributes.out_width;
    Matmul matmul = {.rows = token_count(launch),
                     .columns = width,
                     .depth = out_width,
                     .a = input_matrix(launch, 0, out_width, false),
                     .b = weight_matrix(launch),
                     .c = {launch->outputs[0], launch->type, width, false}};
    matmul.b.transposed = !matmul.b.transposed;
    ISA(multiply)(matmul, (Row){0}, worker);
}

static void bias_backward(const OpLaunch *launch, const Worker *worker) {
    int64_t out_width = launch->attributes.out_width;
    Range own = share_of(worker, out_width, MOST_LANES);
    Row dbias = row_part(float_row(launch->outputs[1], out_width), own.begin, range_size(own));
    if (!launch->accumulate[1])
        row_clear(dbias);
    for (int64_t t = 0; t < token_count(launch); t++) {
        Row dy = row_of(launch->inputs[0], launch->type, out_width, t);
        row_add(dbias, row_part(dy, own.begin, range_size(own)));
    }
}

// dweight = xᵀ·dy, or its transpose dyᵀ·x
void ISA(linear_weight_backward)(const OpLaunch *launch, Worker *worker) {
    if (launch->outputs[1])
        bias_backward(launch, worker);
    if (!launch->outputs[0])
        return;
    int64_t widths[] = {launch->attributes.out_width, launch->attributes.width}; // of dy and x
    int left = launch->attributes.inputs_first, right = !left;
    Matmul matmul = {.rows = widths[left],
                     .columns = widths[right],
                     .depth = token_count(launch),
                     .a = input_matrix(launch, left, widths[left], true),
                     .b = input_matrix(launch, right, widths[right], false),
                     .c = {launch->outputs[0], TYPE_FP32, widths[right], false},
                     .accumulate = launch->accumulate[0]};
    ISA(multiply)(matmul, (Row){0}, worker);
}
