// The gated delta rule as its recurrence, one head and one token at a time.
#include "support/reference_ops.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// What one head reads at one token.
typedef struct {
    int64_t query_at, key_at, value_at;                // in x and dx
    int64_t b_at, a_at;                                // in gates and dgates
    int64_t mixed_at;                                  // in the output and dy
    double query[MAX_DELTA_HEAD], key[MAX_DELTA_HEAD]; // normalised
    double query_norm, key_norm;
    double beta, log_decay;
    double slope; // of log_decay by a
} Token;

static double normalise(double *to, const double *from, int64_t size) {
    double squares = 1e-6;
    for (int64_t i = 0; i < size; i++)
        squares += from[i] * from[i];
    for (int64_t i = 0; i < size; i++)
        to[i] = from[i] / sqrt(squares);
    return sqrt(squares);
}

static void add_normalise_backward(double *dx, const double *dunit, const double *unit, double norm,
                                   int64_t size) {
    double along = 0;
    for (int64_t i = 0; i < size; i++)
        along += dunit[i] * unit[i];
    for (int64_t i = 0; i < size; i++)
        dx[i] += (dunit[i] - along * unit[i]) / norm;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static Token read_token(const ReferenceOp *op, int64_t head, int64_t t) {
    const OpAttributes *attributes = &op->attributes;
    int64_t heads = attributes->heads, size = attributes->head_size;
    int64_t keys = attributes->kv_heads * size, row = t * op_delta_width(attributes);
    Token token = {.query_at = row + head / (heads / attributes->kv_heads) * size,
                   .value_at = row + 2 * keys + head * attributes->value_size,
                   .b_at = 2 * t * heads + head,
                   .mixed_at = (t * heads + head) * attributes->value_size};
    token.key_at = token.query_at + keys;
    token.a_at = token.b_at + heads;
    token.query_norm = normalise(token.query, op->inputs[0] + token.query_at, size);
    token.key_norm = normalise(token.key, op->inputs[0] + token.key_at, size);
    double rate = exp(op->inputs[2][head]), a = op->inputs[1][token.a_at] + op->inputs[3][head];
    token.beta = sigmoid(op->inputs[1][token.b_at]);
    token.log_decay = -rate * (fmax(a, 0) + log1p(exp(-fabs(a))));
    token.slope = -rate * sigmoid(a);
    return token;
}

// Takes the state past a token. `miss` is v - Sᵀk, for the decayed S.
static void advance(const ReferenceOp *op, const Token *token, double *state, double *miss) {
    int64_t size = op->attributes.head_size, width = op->attributes.value_size;
    double decay = exp(token->log_decay);
    memcpy(miss, op->inputs[0] + token->value_at, (size_t)width * sizeof *miss);
    for (int64_t i = 0; i < size; i++)
        for (int64_t j = 0; j < width; j++)
            miss[j] -= decay * state[i * width + j] * token->key[i];
    for (int64_t i = 0; i < size; i++)
        for (int64_t j = 0; j < width; j++)
            state[i * width + j] =
                decay * state[i * width + j] + token->beta * token->key[i] * miss[j];
}

static double *zeros(int64_t count) {
    double *memory = calloc((size_t)count + 1, sizeof *memory);
    if (!memory)
        abort();
    return memory;
}

static void forward(const ReferenceOp *op, int64_t head) {
    int64_t size = op->attributes.head_size, width = op->attributes.value_size;
    double *own = zeros(size * width), miss[MAX_DELTA_HEAD];
    for (int64_t t = 0; t < op->tokens; t++) {
        int64_t kept = (int64_t)op->slots[t].example * op->attributes.heads + head;
        double *state = op->attributes.sequences ? op->outputs[1] + kept * size * width : own;
        if (op->slots[t].position == 0)
            memset(state, 0, (size_t)(size * width) * sizeof *state);
        Token token = read_token(op, head, t);
        advance(op, &token, state, miss);
        for (int64_t i = 0; i < size; i++) {
            double query = token.query[i] / sqrt((double)size);
            for (int64_t j = 0; j < width; j++)
                op->outputs[0][token.mixed_at + j] += state[i * width + j] * query;
        }
    }
    free(own);
}

// Takes the state's gradient from after a token to before it.
static void retreat(const ReferenceOp *op, int64_t head, int64_t t, const double *before,
                    const double *after, const double *miss, double *dstate) {
    int64_t size = op->attributes.head_size, width = op->attributes.value_size;
    Token token = read_token(op, head, t);
    const double *dy = op->inputs[4] + token.mixed_at;
    double decay = exp(token.log_decay), scale = 1 / sqrt((double)size);
    double dquery[MAX_DELTA_HEAD] = {0}, dkey[MAX_DELTA_HEAD] = {0};
    double dupdate[MAX_DELTA_HEAD] = {0}; // of beta·miss
    for (int64_t i = 0; i < size; i++) {
        for (int64_t j = 0; j < width; j++) {
            dquery[i] += scale * after[i * width + j] * dy[j];
            dstate[i * width + j] += scale * token.query[i] * dy[j];
            dupdate[j] += dstate[i * width + j] * token.key[i];
        }
    }
    double dbeta = 0, dlog_decay = 0;
    for (int64_t j = 0; j < width; j++) {
        op->outputs[0][token.value_at + j] = token.beta * dupdate[j];
        dbeta += dupdate[j] * miss[j];
    }
    for (int64_t i = 0; i < size; i++) {
        for (int64_t j = 0; j < width; j++) {
            double decayed = decay * before[i * width + j];
            dkey[i] += token.beta * (dstate[i * width + j] * miss[j] - decayed * dupdate[j]);
            double ddecayed = dstate[i * width + j] - token.beta * token.key[i] * dupdate[j];
            dlog_decay += ddecayed * decayed;
            dstate[i * width + j] = decay * ddecayed;
        }
    }
    if (op->slots[t].position == 0) // nothing depends on this decay, not even by way of a NaN
        dlog_decay = 0;
    add_normalise_backward(op->outputs[0] + token.query_at, dquery, token.query, token.query_norm,
                           size);
    add_normalise_backward(op->outputs[0] + token.key_at, dkey, token.key, token.key_norm, size);
    op->outputs[1][token.b_at] = dbeta * token.beta * (1 - token.beta);
    op->outputs[1][token.a_at] = dlog_decay * token.slope;
    op->outputs[2][head] += dlog_decay * token.log_decay;
    op->outputs[3][head] += dlog_decay * token.slope;
}

static void backward(const ReferenceOp *op, int64_t head, int64_t first, int64_t length) {
    int64_t width = op->attributes.value_size, area = op->attributes.head_size * width;
    double *states = zeros((length + 1) * area), *misses = zeros(length * width);
    double *dstate = zeros(area);
    for (int64_t i = 0; i < length; i++) {
        Token token = read_token(op, head, first + i);
        memcpy(states + (i + 1) * area, states + i * area, (size_t)area * sizeof *states);
        advance(op, &token, states + (i + 1) * area, misses + i * width);
    }
    for (int64_t i = length - 1; i >= 0; i--)
        retreat(op, head, first + i, states + i * area, states + (i + 1) * area, misses + i * width,
                dstate);
    free(states);
    free(misses);
    free(dstate);
}

void reference_delta_rule(const ReferenceOp *op) {
    for (int64_t head = 0; head < op->attributes.heads; head++) {
        if (op->kind == OP_DELTA_RULE) {
            forward(op, head);
            continue;
        }
        for (int64_t first = 0, end = 1; first < op->tokens; first = end++) {
            while (end < op->tokens && op->slots[end].position != 0)
                end++;
            backward(op, head, first, end - first);
        }
    }
}
