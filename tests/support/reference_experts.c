// The ops of routed experts as their formulas, and gates, which came with them.
#include "support/reference_ops.h"

#include <math.h>

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static bool is_padding(const ReferenceOp *op, int64_t t) {
    bool goes_on = t + 1 < op->tokens && op->slots[t + 1].position > 0;
    return op->slots[t].position == 0 && op->slots[t].target == NO_TARGET && !goes_on;
}

static double softmax(const double *logits, int64_t count, int64_t index) {
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += exp(logits[i] - logits[index]);
    return 1 / total;
}

// The sum of the probabilities that a token's weights are divided by.
static double chosen_share(const OpAttributes *attributes, const double *logits,
                           const double *routes) {
    double share = 0;
    for (int64_t i = 0; i < attributes->choices; i++)
        share += softmax(logits, attributes->experts, (int64_t)routes[2 * i]);
    return attributes->renormalises ? share : 1;
}

static bool precedes(const double *logits, int64_t a, int64_t b) {
    if (isnan(logits[a]) || isnan(logits[b]))
        return isnan(logits[a]) && (!isnan(logits[b]) || a < b);
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
}

static void route(const ReferenceOp *op) {
    int64_t experts = op->attributes.experts, choices = op->attributes.choices;
    for (int64_t t = 0; t < op->tokens; t++) {
        const double *logits = op->inputs[0] + t * experts;
        double *routes = op->outputs[1] + 2 * t * choices;
        for (int64_t expert = 0; expert < experts; expert++) {
            int64_t place = 0;
            for (int64_t other = 0; other < experts; other++)
                place += precedes(logits, other, expert);
            if (place < choices)
                routes[2 * place] = (double)expert;
        }
        for (int64_t i = 0; i < choices; i++)
            op->outputs[0][t * choices + i] = softmax(logits, experts, (int64_t)routes[2 * i]) /
                                              chosen_share(&op->attributes, logits, routes);
    }
    for (int64_t expert = 0, row = 0; expert < experts; expert++) {
        for (int64_t i = 0; i < op->tokens * choices; i++) {
            if (op->outputs[1][2 * i] != (double)expert)
                continue;
            op->outputs[1][2 * i + 1] = (double)row++;
            op->outputs[3][expert] += !is_padding(op, i / choices);
        }
        op->outputs[2][expert] = (double)row;
    }
}

// Adds the gradient of `factor` times one probability.
static void add_softmax_gradient(const double *logits, int64_t count, int64_t index, double factor,
                                 double *dlogits) {
    for (int64_t i = 0; i < count; i++)
        dlogits[i] +=
            factor * softmax(logits, count, index) * ((i == index) - softmax(logits, count, i));
}

static void route_backward(const ReferenceOp *op, int64_t t) {
    int64_t experts = op->attributes.experts, choices = op->attributes.choices;
    const double *dweights = op->inputs[0] + t * choices, *logits = op->inputs[1] + t * experts;
    const double *routes = op->inputs[2] + 2 * t * choices;
    double share = chosen_share(&op->attributes, logits, routes), dshare = 0;
    for (int64_t i = 0; op->attributes.renormalises && i < choices; i++)
        dshare -= dweights[i] * softmax(logits, experts, (int64_t)routes[2 * i]) / (share * share);
    for (int64_t i = 0; i < choices; i++)
        add_softmax_gradient(logits, experts, (int64_t)routes[2 * i], dweights[i] / share + dshare,
                             op->outputs[0] + t * experts);
}

static void move_rows(const ReferenceOp *op, int64_t t) {
    int64_t width = op->attributes.width, choices = op->attributes.choices;
    const double *const *in = op->inputs;
    double *const *out = op->outputs;
    double gate = in[4] ? sigmoid(in[4][t]) : 1;
    for (int64_t own = t * width; own < (t + 1) * width; own++) {
        for (int64_t i = t * choices; i < (t + 1) * choices; i++) {
            int64_t sorted = (int64_t)in[1][2 * i + 1] * width + own % width;
            double weight = in[2] ? in[2][i] : 1;
            if (op->kind == OP_DISPATCH) {
                out[0][sorted] = in[0][own];
            } else if (op->kind == OP_COMBINE) {
                out[0][own] += weight * in[0][sorted];
            } else {
                out[0][sorted] = weight * in[5][own];
                out[1][i] += in[0][sorted] * in[5][own];
            }
        }
        double shared = in[3] ? in[3][own] : 0;
        if (op->kind == OP_COMBINE)
            out[0][own] += gate * shared;
        if (op->kind == OP_COMBINE_BACKWARD) {
            out[2][own] = gate * in[5][own];
            out[3][t] += gate * (1 - gate) * shared * in[5][own];
        }
    }
}

static void tally(const ReferenceOp *op) {
    int64_t experts = op->attributes.experts;
    for (int64_t i = 0; i < 2 * experts; i++)
        op->outputs[0][i] =
            (op->inputs[2] ? op->inputs[2][i] : 0) + (i < experts ? op->inputs[1][i] : 0);
    for (int64_t t = 0; t < op->tokens; t++)
        for (int64_t i = 0; i < experts && !is_padding(op, t); i++)
            op->outputs[0][experts + i] += softmax(op->inputs[0] + t * experts, experts, i);
}

static void tally_backward(const ReferenceOp *op, int64_t t) {
    int64_t experts = op->attributes.experts;
    for (int64_t i = 0; i < experts && !is_padding(op, t); i++)
        add_softmax_gradient(op->inputs[1] + t * experts, experts, i, op->inputs[0][experts + i],
                             op->outputs[0] + t * experts);
}

static void balance(const ReferenceOp *op) {
    int32_t experts = op->attributes.experts;
    double rows = 0, targets = 0;
    for (int32_t i = 0; i < experts; i++)
        rows += op->inputs[0][i] / op->attributes.choices;
    for (int64_t t = 0; t < op->tokens; t++)
        targets += op->slots[t].target != NO_TARGET;
    for (int32_t i = 0; i < experts; i++) {
        double slope = experts * (op->inputs[0][i] / rows) / rows;
        op->outputs[0][0] += slope * op->inputs[0][experts + i];
        op->outputs[1][experts + i] =
            slope * targets * op->attributes.scale * op->settings.balance_scale;
    }
}

static void gate(const ReferenceOp *op, int64_t t) {
    bool is_silu = op->attributes.activation == ACTIVATION_SILU;
    for (int64_t i = t * op->attributes.width; i < (t + 1) * op->attributes.width; i++) {
        double x = op->inputs[0][i], z = op->inputs[1][i], s = sigmoid(z);
        double value = is_silu ? z * s : s, slope = is_silu ? s + z * s * (1 - s) : s * (1 - s);
        op->outputs[0][i] = value * (op->kind == OP_GATE ? x : op->inputs[2][i]);
        if (op->kind == OP_GATE_BACKWARD)
            op->outputs[1][i] = slope * x * op->inputs[2][i];
    }
}

static void split_gates(const ReferenceOp *op, int64_t t) {
    int64_t size = op->attributes.head_size, queries = op->attributes.heads * size;
    int64_t next[] = {t * op_qkv_width(&op->attributes), t * queries};
    int64_t width = op_qkv_width(&op->attributes) + queries;
    for (int64_t i = 0; i < width; i++) {
        int slot = i < 2 * queries && i % (2 * size) >= size;
        if (op->kind == OP_SPLIT_GATES)
            op->outputs[slot][next[slot]++] = op->inputs[0][t * width + i];
        else
            op->outputs[0][t * width + i] = op->inputs[slot][next[slot]++];
    }
}

bool reference_experts(const ReferenceOp *op) {
    static void (*const for_token[OP_KIND_COUNT])(const ReferenceOp *, int64_t) = {
        [OP_ROUTE_BACKWARD] = route_backward,
        [OP_DISPATCH] = move_rows,
        [OP_COMBINE] = move_rows,
        [OP_COMBINE_BACKWARD] = move_rows,
        [OP_TALLY_BACKWARD] = tally_backward,
        [OP_GATE] = gate,
        [OP_GATE_BACKWARD] = gate,
        [OP_SPLIT_GATES] = split_gates,
        [OP_SPLIT_GATES_BACKWARD] = split_gates,
    };
    static void (*const for_all[OP_KIND_COUNT])(const ReferenceOp *) = {
        [OP_ROUTE] = route, [OP_TALLY] = tally, [OP_BALANCE] = balance};
    if (for_all[op->kind])
        for_all[op->kind](op);
    for (int64_t t = 0; for_token[op->kind] && t < op->tokens; t++)
        for_token[op->kind](op, t);
    return for_all[op->kind] || for_token[op->kind];
}
