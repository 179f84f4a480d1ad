// The causal convolution as its formula, one element at a time.
#include "support/reference_ops.h"

#include <math.h>

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

// Each sequence's state is a queue of inputs, which the filter covers exactly.
static void generate(const ReferenceOp *op, int64_t t, int64_t column) {
    int64_t width = op->attributes.width, window = op->attributes.window;
    double *queue = op->outputs[1] + op->slots[t].example * window * width + column;
    for (int64_t i = 0; i + 1 < window; i++)
        queue[i * width] = window - 1 - i <= op->slots[t].position ? queue[(i + 1) * width] : 0;
    queue[(window - 1) * width] = op->inputs[0][t * width + column];
    double sum = 0;
    for (int64_t i = 0; i < window; i++)
        sum += op->inputs[1][column * window + i] * queue[i * width];
    op->outputs[0][t * width + column] = sum * sigmoid(sum);
}

static void train(const ReferenceOp *op, int64_t t, int64_t column) {
    int64_t width = op->attributes.width, window = op->attributes.window;
    int64_t own = t * width + column, last = column * window + window - 1;
    const double *x = op->inputs[0], *filters = op->inputs[1];
    double sum = 0;
    for (int64_t back = 0; back < window && back <= op->slots[t].position; back++)
        sum += filters[last - back] * x[own - back * width];
    if (op->kind == OP_CONVOLVE) {
        op->outputs[0][own] = sum * sigmoid(sum);
        return;
    }
    double dsum = op->inputs[2][own] * sigmoid(sum) * (1 + sum * sigmoid(-sum));
    for (int64_t back = 0; back < window && back <= op->slots[t].position; back++) {
        op->outputs[0][own - back * width] += dsum * filters[last - back];
        op->outputs[1][last - back] += dsum * x[own - back * width];
    }
}

void reference_convolution(const ReferenceOp *op) {
    for (int64_t t = 0; t < op->tokens; t++)
        for (int64_t column = 0; column < op->attributes.width; column++)
            (op->attributes.sequences > 0 ? generate : train)(op, t, column);
}
