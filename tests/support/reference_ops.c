// Each op as its formula, one token at a time.
#include "support/reference_ops.h"

#include "device/dropout.h"
#include "device/rope.h"

#include <math.h>

static double at(const double *values, int64_t index) {
    return values ? values[index] : 0;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void add_scaled(double *to, double scale, const double *from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += scale * from[i];
}

static double scale_or_one(const ReferenceOp *op) {
    return op->attributes.scale != 0 ? op->attributes.scale : 1;
}

static double capped(const ReferenceOp *op, double x) {
    double cap = op->attributes.cap;
    return cap > 0 ? cap * tanh(x / cap) : x;
}

static double cap_slope(const ReferenceOp *op, double x) {
    return op->attributes.cap > 0 ? pow(cosh(x / op->attributes.cap), -2) : 1;
}

static double dropout(const ReferenceOp *op, int64_t token, int64_t head, int64_t column) {
    float rate = op->attributes.dropout;
    RandomBlock block = dropout_block(op->settings.dropout_key, op->attributes.dropout_site,
                                      (uint32_t)head, op->slots[token], (uint32_t)column);
    return dropout_keeps(block, (uint32_t)column, dropout_threshold(rate)) ? dropout_scale(rate)
                                                                           : 0;
}

// Gives a vocabulary entry's row: of the chosen rows if it is one of those, or else of the table.
static double *entry_row(const ReferenceOp *op, const double *table, const double *chosen,
                         int64_t entry) {
    for (int32_t i = 0; i < op->attributes.chosen_count; i++)
        if (op->attributes.chosen_ids[i] == entry)
            return (double *)chosen + i * op->attributes.width;
    return (double *)table + entry * op->attributes.width;
}

static void embed(const ReferenceOp *op, int64_t t) {
    int64_t width = op->attributes.width;
    int64_t token = op->slots[t].token, position = op->slots[t].position;
    if (op->kind == OP_EMBED) {
        double *out = op->outputs[0] + t * width;
        add_scaled(out, 1, entry_row(op, op->inputs[0], op->inputs[2], token), width);
        if (op->inputs[1])
            add_scaled(out, 1, op->inputs[1] + position * width, width);
        return;
    }
    const double *dy = op->inputs[0] + t * width;
    if (!op->attributes.has_padding_token || token != op->attributes.padding_token)
        add_scaled(entry_row(op, op->outputs[0], op->outputs[2], token), 1, dy, width);
    add_scaled(op->outputs[1] + position * width, 1, dy, width);
}

static void linear(const ReferenceOp *op, int64_t t) {
    int64_t width = op->attributes.width, out_width = op->attributes.out_width;
    int64_t total = op->attributes.total_width;
    int64_t first = total ? t * total + op->attributes.column : t * out_width;
    double scale = total ? op->attributes.scale : 1;
    int64_t expert = 0;
    while (op->attributes.experts && (double)t >= op->inputs[4][expert])
        expert++;
    for (int64_t y = t * total; op->kind == OP_LINEAR && y < (t + 1) * total; y++)
        op->outputs[0][y] = op->inputs[3][y];
    for (int64_t x = t * width; op->kind == OP_LINEAR_BACKWARD && x < (t + 1) * width; x++)
        op->outputs[0][x] = at(op->inputs[2], x);
    for (int64_t j = 0; j < out_width; j++) {
        int64_t y = first + j;
        if (op->kind == OP_LINEAR)
            op->outputs[0][y] += at(op->inputs[2], expert * out_width + j);
        if (op->kind == OP_LINEAR_WEIGHT_BACKWARD && !total)
            op->outputs[1][expert * out_width + j] += op->inputs[0][y];
        for (int64_t i = 0; i < width; i++) {
            int64_t x = t * width + i;
            int64_t weight = expert * width * out_width +
                             (op->attributes.inputs_first ? i * out_width + j : j * width + i);
            if (op->kind == OP_LINEAR)
                op->outputs[0][y] += scale * op->inputs[0][x] * op->inputs[1][weight];
            else if (op->kind == OP_LINEAR_BACKWARD)
                op->outputs[0][x] += scale * op->inputs[0][y] * op->inputs[1][weight];
            else
                op->outputs[0][weight] += scale * op->inputs[0][y] * at(op->inputs[1], x);
        }
    }
}

typedef struct {
    NormKind kind;
    int64_t width;
    double mean, reciprocal;
} Norm;

static Norm norm_of(const double *x, int64_t width, NormKind kind, double epsilon) {
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < width && kind == NORM_LAYER; i++)
        mean += x[i] / (double)width;
    for (int64_t i = 0; i < width; i++)
        variance += (x[i] - mean) * (x[i] - mean) / (double)width;
    return (Norm){kind, width, mean, 1 / sqrt(variance + epsilon)};
}

static double unit(Norm norm, double x) {
    return (x - norm.mean) * norm.reciprocal;
}

static double norm_weight(const ReferenceOp *op, const double *weight, int64_t i) {
    return weight ? weight[i] + op->attributes.adds_one : 1;
}

// Multiplies dy by the whole Jacobian.
static void add_norm_gradients(const ReferenceOp *op, Norm norm, const double *dy, const double *x,
                               const double *weight, double *dx, double *dweight) {
    for (int64_t i = 0; i < norm.width; i++) {
        dweight[i] += dy[i] * unit(norm, x[i]);
        for (int64_t j = 0; j < norm.width; j++) {
            double shared = (norm.kind == NORM_LAYER) + unit(norm, x[i]) * unit(norm, x[j]);
            dx[j] += dy[i] * norm_weight(op, weight, i) * norm.reciprocal *
                     ((i == j) - shared / (double)norm.width);
        }
    }
}

static double residual_sum(const ReferenceOp *op, int64_t t, int64_t i) {
    int64_t index = t * op->attributes.width + i;
    return scale_or_one(op) * at(op->inputs[0], index) * dropout(op, t, 0, i) +
           at(op->inputs[1], index);
}

static void residual(const ReferenceOp *op, int64_t t) {
    double factor = op->inputs[2] ? op->inputs[2][0] : 1;
    for (int64_t i = 0; i < op->attributes.width; i++) {
        int64_t index = t * op->attributes.width + i;
        if (op->kind == OP_RESIDUAL) {
            op->outputs[0][index] = op->outputs[1][index] = factor * residual_sum(op, t, i);
            continue;
        }
        op->outputs[1][index] = factor * (at(op->inputs[0], index) + at(op->inputs[1], index));
        op->outputs[0][index] = op->outputs[1][index] * scale_or_one(op) * dropout(op, t, 0, i);
    }
}

static void norm_forward(const ReferenceOp *op, int64_t t) {
    int64_t width = op->attributes.width, first = t * width;
    double *y = op->outputs[0] + first, *sum = op->outputs[1] + first;
    for (int64_t i = 0; i < width; i++)
        sum[i] = residual_sum(op, t, i);
    Norm norm = norm_of(sum, width, op->attributes.norm, op->attributes.epsilon);
    for (int64_t i = 0; i < width; i++)
        y[i] = unit(norm, sum[i]) * norm_weight(op, op->inputs[2], i) + at(op->inputs[3], i);
    op->outputs[2][2 * t] = norm.mean;
    op->outputs[2][2 * t + 1] = norm.reciprocal;
}

static void norm_backward(const ReferenceOp *op, int64_t t) {
    int64_t width = op->attributes.width, first = t * width;
    const double *dy = op->inputs[0] + first;
    double *dresidual = op->outputs[1] + first;
    Norm norm = {op->attributes.norm, width, op->inputs[3][2 * t], op->inputs[3][2 * t + 1]};
    add_norm_gradients(op, norm, dy, op->inputs[2] + first, op->inputs[4], dresidual,
                       op->outputs[2]);
    add_scaled(op->outputs[3], 1, dy, width);
    for (int64_t i = 0; i < width; i++) {
        dresidual[i] += at(op->inputs[1], first + i);
        op->outputs[0][first + i] = dresidual[i] * scale_or_one(op) * dropout(op, t, 0, i);
    }
}

static void qk_norm(const ReferenceOp *op, int64_t t) {
    const OpAttributes *attributes = &op->attributes;
    bool backward = op->kind == OP_QK_NORM_BACKWARD;
    int64_t size = attributes->head_size;
    for (int64_t head = 0; head < attributes->heads + 2 * attributes->kv_heads; head++) {
        int64_t first = t * op_qkv_width(attributes) + head * size;
        if (head >= attributes->heads + attributes->kv_heads) {
            add_scaled(op->outputs[0] + first, 1, op->inputs[0] + first, size);
            continue;
        }
        int which = head < attributes->heads ? 1 : 2;
        const double *x = op->inputs[backward] + first, *weight = op->inputs[backward + which];
        Norm norm = norm_of(x, size, NORM_RMS, attributes->epsilon);
        if (backward)
            add_norm_gradients(op, norm, op->inputs[0] + first, x, weight, op->outputs[0] + first,
                               op->outputs[which]);
        for (int64_t i = 0; i < size && !backward; i++)
            op->outputs[0][first + i] = unit(norm, x[i]) * norm_weight(op, weight, i);
    }
}

static double activate(ActivationKind kind, double x) {
    switch (kind) {
    case ACTIVATION_GELU_TANH:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU_ERF:
        return x / 2 * (1 + erf(x / sqrt(2)));
    case ACTIVATION_RELU:
        return x <= 0 ? 0 : x;
    default:
        return x / (1 + exp(-x));
    }
}

// By a central difference, so that no derivation is shared with a kernel.
static double slope(ActivationKind kind, double x) {
    if (kind == ACTIVATION_RELU)
        return x > 0;
    return (activate(kind, x + 1e-5) - activate(kind, x - 1e-5)) / 2e-5;
}

static void activation(const ReferenceOp *op, int64_t t) {
    ActivationKind kind = op->attributes.activation;
    for (int64_t i = t * op->attributes.width; i < (t + 1) * op->attributes.width; i++)
        op->outputs[0][i] = op->kind == OP_ACTIVATION
                                ? activate(kind, op->inputs[0][i])
                                : op->inputs[0][i] * slope(kind, op->inputs[1][i]);
}

static void clamped_glu(const ReferenceOp *op, int64_t t) {
    const double *x = op->inputs[op->kind == OP_GLU_BACKWARD];
    for (int64_t y = t * op->attributes.width; y < (t + 1) * op->attributes.width; y++) {
        double gate = x[2 * y] > 7 ? 7 : x[2 * y], raw = x[2 * y + 1];
        double up = fabs(raw) > 7 ? copysign(7, raw) : raw, s = 1 / (1 + exp(-1.702 * gate));
        if (op->kind == OP_GLU) {
            op->outputs[0][y] = gate * s * (up + 1);
            continue;
        }
        double dy = op->inputs[0][y];
        op->outputs[0][2 * y] = dy * (up + 1) * s * (1 + 1.702 * gate * (1 - s)) * (x[2 * y] <= 7);
        op->outputs[0][2 * y + 1] = dy * gate * s * (fabs(raw) <= 7);
    }
}

static void glu(const ReferenceOp *op, int64_t t) {
    if (op->attributes.activation == ACTIVATION_CLAMPED) {
        clamped_glu(op, t);
        return;
    }
    ActivationKind kind = op->attributes.activation;
    int64_t width = op->attributes.width;
    const double *x = op->inputs[op->kind == OP_GLU_BACKWARD];
    for (int64_t i = 0; i < width; i++) {
        int64_t y = t * width + i, gate = 2 * t * width + i, up = gate + width;
        if (op->kind == OP_GLU) {
            op->outputs[0][y] = activate(kind, x[gate]) * x[up];
        } else {
            op->outputs[0][gate] = op->inputs[0][y] * slope(kind, x[gate]) * x[up];
            op->outputs[0][up] = op->inputs[0][y] * activate(kind, x[gate]);
        }
    }
}

static bool is_long(const ReferenceOp *op, int64_t t) {
    int64_t last = t;
    while (last + 1 < op->tokens && op->slots[last + 1].position > 0)
        last++;
    float length =
        op->attributes.sequences ? op->slots[t].reference : (float)op->slots[last].position + 1;
    return length > op->attributes.rope.original_length;
}

static void rope(const ReferenceOp *op, int64_t t) {
    const OpAttributes *attributes = &op->attributes;
    const Rope *rope = &attributes->rope;
    int64_t width = op_qkv_width(attributes), size = attributes->head_size;
    int64_t pairs = (size - rope->unrotated) / 2;
    int32_t position = op->slots[t].position;
    const double *x = op->inputs[0] + t * width;
    double *y = op->outputs[0] + t * width;
    add_scaled(y, 1, x, width);
    for (int64_t head = 0; head < attributes->heads + attributes->kv_heads; head++) {
        double gain = rope->amplitude != 0 ? rope->amplitude : 1;
        if (rope->query_growth != 0 && head < attributes->heads)
            gain *= 1 + rope->query_growth * log1p(floor(position / (double)rope->original_length));
        for (int32_t pair = 0; pair < pairs; pair++) {
            double angle = (float)position * rope_frequency(attributes, pair, is_long(op, t));
            angle = op->kind == OP_ROPE ? angle : -angle;
            int64_t a = head * size + (rope->interleaved ? 2 * pair : pair);
            int64_t b = a + (rope->interleaved ? 1 : pairs);
            y[a] = gain * (x[a] * cos(angle) - x[b] * sin(angle));
            y[b] = gain * (x[b] * cos(angle) + x[a] * sin(angle));
        }
    }
}

static void group_qkv(const ReferenceOp *op, int64_t t) {
    int64_t width = op_qkv_width(&op->attributes), size = op->attributes.head_size;
    for (int64_t column = 0; column < width; column++) {
        int64_t head = column / (3 * size), part = column / size % 3;
        int64_t grouped = t * width + part * (width / 3) + head * size + column % size;
        if (op->kind == OP_GROUP_QKV)
            op->outputs[0][grouped] = op->inputs[0][t * width + column];
        else
            op->outputs[0][t * width + column] = op->inputs[0][grouped];
    }
}

// Where one head of a token's queries (part 0), keys (1) or values (2) lies among q, k and v.
typedef struct {
    int slot;
    int64_t first;
} HeadPlace;

static HeadPlace head_place(const OpAttributes *attributes, int part, int64_t t, int64_t head) {
    int64_t heads = attributes->heads, kv_heads = attributes->kv_heads;
    int64_t index = part == 0 ? head : head / (heads / kv_heads);
    if (attributes->separate_qkv)
        return (HeadPlace){part,
                           (t * (part == 0 ? heads : kv_heads) + index) * attributes->head_size};
    index += part == 0 ? 0 : heads + (part - 1) * kv_heads;
    return (HeadPlace){0, t * op_qkv_width(attributes) + index * attributes->head_size};
}

static const double *head_of(const ReferenceOp *op, int part, int64_t t, int64_t head) {
    HeadPlace place = head_place(&op->attributes, part, t, head);
    return op->inputs[(op->kind == OP_ATTENTION_BACKWARD) + place.slot] + place.first;
}

static double *head_gradient(const ReferenceOp *op, int part, int64_t t, int64_t head) {
    HeadPlace place = head_place(&op->attributes, part, t, head);
    return op->outputs[place.slot] + place.first;
}

// Says whether a number is dy·y, but for two roundings of y to bf16.
static bool is_dot(double number, const double *dy, const double *y, int64_t count) {
    double bound = 1e-6;
    for (int64_t i = 0; i < count; i++)
        bound += 0x1p-7 * fabs(dy[i] * y[i]);
    return fabs(number - dot(dy, y, count)) <= bound;
}

static void attend(const ReferenceOp *op, int64_t t, int64_t head) {
    const OpAttributes *attributes = &op->attributes;
    bool backward = op->kind == OP_ATTENTION_BACKWARD;
    int64_t size = attributes->head_size, mixed = (t * attributes->heads + head) * size;
    int64_t seen = op->slots[t].position + 1;
    if (attributes->window && seen > attributes->window)
        seen = attributes->window;
    const double *query = head_of(op, 0, t, head);
    const double *sinks = op->inputs[backward ? 6 : 3];
    double sink = sinks ? exp(sinks[head]) : 0, total = sink, expected = 0;
    for (int64_t k = t - seen + 1; k <= t; k++)
        total += exp(capped(op, attributes->scale * dot(query, head_of(op, 1, k, head), size)));
    double *log_sum = op->log_sums ? op->log_sums + t * attributes->heads + head : NULL;
    if (log_sum && !backward)
        *log_sum = log(total);
    if (log_sum && backward && (float)*log_sum != (float)log(total))
        total = exp(*log_sum);
    for (int sweep = 0; sweep <= backward; sweep++) { // the second needs all of `expected`
        if (sweep == 1 && log_sum &&
            !is_dot(expected, op->inputs[0] + mixed, op->inputs[4] + mixed, size))
            expected = NAN;
        for (int64_t k = t - seen + 1; k <= t; k++) {
            const double *key = head_of(op, 1, k, head), *value = head_of(op, 2, k, head);
            double score = attributes->scale * dot(query, key, size);
            double probability = exp(capped(op, score)) / total;
            double factor = dropout(op, t, head, op->slots[k].position);
            if (!backward) {
                add_scaled(op->outputs[0] + mixed, probability * factor, value, size);
                continue;
            }
            const double *dy = op->inputs[0] + mixed;
            double dprobability = factor * dot(dy, value, size);
            if (sweep == 0) {
                expected += probability * dprobability;
                continue;
            }
            double dscore =
                attributes->scale * cap_slope(op, score) * probability * (dprobability - expected);
            add_scaled(head_gradient(op, 2, k, head), probability * factor, dy, size);
            add_scaled(head_gradient(op, 1, k, head), dscore, query, size);
            add_scaled(head_gradient(op, 0, t, head), dscore, key, size);
        }
    }
    if (backward && sinks)
        op->outputs[3][head] -= sink / total * expected;
}

static void attention(const ReferenceOp *op, int64_t t) {
    for (int64_t head = 0; head < op->attributes.heads; head++)
        attend(op, t, head);
}

static const double *head_row(const ReferenceOp *op, int64_t entry) {
    return entry_row(op, op->inputs[1], op->inputs[2], entry);
}

static double uncapped_logit(const ReferenceOp *op, int64_t t, int64_t entry) {
    int64_t width = op->attributes.width;
    return scale_or_one(op) * dot(op->inputs[0] + t * width, head_row(op, entry), width);
}

static double logit_of(const ReferenceOp *op, int64_t t, int64_t entry) {
    return capped(op, uncapped_logit(op, t, entry));
}

// Adds the gradients of a target's value, times `dvalue`, to the three from `gradients` on.
static void head_gradients(const ReferenceOp *op, int64_t t, double dvalue, double of_softmax,
                           double *const *gradients) {
    int64_t width = op->attributes.width;
    const double *x = op->inputs[0] + t * width;
    for (int64_t entry = 0; entry < op->attributes.vocabulary; entry++) {
        double dlogit =
            dvalue * ((entry == op->slots[t].target) - of_softmax * exp(logit_of(op, t, entry)));
        dlogit *= scale_or_one(op) * cap_slope(op, uncapped_logit(op, t, entry));
        add_scaled(gradients[0] + t * width, dlogit, head_row(op, entry), width);
        add_scaled(entry_row(op, gradients[1], gradients[2], entry), dlogit, x, width);
    }
}

static void head(const ReferenceOp *op, int64_t t) {
    int64_t target = op->slots[t].target;
    if (target == NO_TARGET)
        return;
    double total = 0, wanted = logit_of(op, t, target);
    bool is_best = true, scores = op->attributes.scores;
    for (int64_t entry = 0; entry < op->attributes.vocabulary; entry++) {
        double logit = logit_of(op, t, entry);
        total += exp(logit);
        is_best &= logit <= wanted;
    }
    double z = log(total), z_loss = op->settings.z_loss, weight = op->slots[t].weight;
    if (op->kind == OP_HEAD_VALUES) {
        op->outputs[0][t] = scores ? wanted : wanted - z;
    } else if (op->kind == OP_HEAD_VALUES_BACKWARD) {
        head_gradients(op, t, op->inputs[3][t], scores ? 0 : 1 / total, op->outputs);
    } else {
        op->outputs[0][LOSS_TOTAL] += weight * (z - wanted + z_loss * z * z);
        op->outputs[0][LOSS_CROSS_ENTROPY] += z - wanted;
        op->outputs[0][LOSS_CORRECT] += is_best;
        head_gradients(op, t, -weight * op->settings.gradient_scale, (1 + 2 * z_loss * z) / total,
                       op->outputs + 1);
    }
}

static void head_backward(const ReferenceOp *op, int64_t t) {
    ReferenceOp dvalues_last = *op;
    for (int slot = 0; slot < 4; slot++)
        dvalues_last.inputs[slot] = op->inputs[(slot + 1) % 4];
    head(&dvalues_last, t);
}

// A pair is an example with a positive weight, and those with negative ones that follow it.
static void pair_loss(const ReferenceOp *op, int64_t t) {
    const Slot *slots = op->slots;
    if (t > 0 && (slots[t].position > 0 || slots[t].weight < 0))
        return;
    int64_t end = t + 1, targets = 0;
    while (end < op->tokens && (slots[end].position > 0 || slots[end].weight < 0))
        end++;
    double beta = op->attributes.scale, margin = -slots[t].reference;
    for (int64_t i = t; i < end; i++) {
        targets += slots[i].target != NO_TARGET;
        margin += slots[i].target == NO_TARGET ? 0 : slots[i].weight * op->inputs[0][i];
    }
    if (targets == 0)
        return;
    double preferred = 1 / (1 + exp(-beta * margin));
    op->outputs[0][LOSS_TOTAL] -= log(preferred);
    op->outputs[0][LOSS_CROSS_ENTROPY] -= log(preferred);
    op->outputs[0][LOSS_CORRECT] += margin > 0;
    for (int64_t i = t; i < end; i++)
        if (slots[i].target != NO_TARGET)
            op->outputs[1][i] =
                op->settings.gradient_scale * (preferred - 1) * beta * slots[i].weight;
}

static void head_logits(const ReferenceOp *op, int64_t t) {
    int64_t vocabulary = op->attributes.vocabulary, row = 0;
    for (int64_t earlier = 0; earlier < t; earlier++)
        row += op->slots[earlier].target != NO_TARGET;
    if (op->slots[t].target == NO_TARGET || row >= op_logit_rows(&op->attributes))
        return;
    for (int64_t entry = 0; entry < vocabulary; entry++)
        op->outputs[0][row * vocabulary + entry] = logit_of(op, t, entry);
}

// Gives the token's head `index`, counted through its queries, keys and values.
static const double *qkv_head(const ReferenceOp *op, int64_t t, int64_t index) {
    int64_t heads = op->attributes.heads, kv_heads = op->attributes.kv_heads;
    int64_t size = op->attributes.head_size;
    if (!op->attributes.separate_qkv)
        return op->inputs[0] + (t * (heads + 2 * kv_heads) + index) * size;
    if (index < heads)
        return op->inputs[0] + (t * heads + index) * size;
    return op->inputs[1 + (index - heads) / kv_heads] +
           (t * kv_heads + (index - heads) % kv_heads) * size;
}

static void cached_attention(const ReferenceOp *op, int64_t t) {
    const OpAttributes *attributes = &op->attributes;
    int64_t heads = attributes->heads, kv_heads = attributes->kv_heads,
            size = attributes->head_size;
    int64_t position = op->slots[t].position, matrix = attributes->positions * size;
    double *cache = op->outputs[1] + 2 * kv_heads * matrix * op->slots[t].example;
    for (int64_t i = 0; i < 2 * kv_heads; i++)
        memcpy(cache + i * matrix + position * size, qkv_head(op, t, heads + i),
               (size_t)size * sizeof *cache);
    for (int64_t head = 0; head < heads; head++) {
        const double *keys = cache + head / (heads / kv_heads) * matrix;
        double *mixed = op->outputs[0] + (t * heads + head) * size;
        double total = op->inputs[3] ? exp(op->inputs[3][head]) : 0;
        for (int64_t key = 0; key <= position; key++) {
            if (attributes->window && position - key >= attributes->window)
                continue;
            double weight = exp(capped(
                op, attributes->scale * dot(qkv_head(op, t, head), keys + key * size, size)));
            add_scaled(mixed, weight, keys + kv_heads * matrix + key * size, size);
            total += weight;
        }
        for (int64_t i = 0; i < size; i++)
            mixed[i] /= total;
    }
}

static void add_or_scale(const ReferenceOp *op, int64_t t) {
    const OpAttributes *attributes = &op->attributes;
    int64_t whole = t * attributes->width, part = t * attributes->out_width;
    if (op->kind == OP_SCALE) {
        add_scaled(op->outputs[0] + part, attributes->scale,
                   op->inputs[0] + whole + attributes->column, attributes->out_width);
        return;
    }
    if (op->inputs[0])
        add_scaled(op->outputs[0] + whole, 1, op->inputs[0] + whole, attributes->width);
    add_scaled(op->outputs[0] + whole + attributes->column, attributes->scale, op->inputs[1] + part,
               attributes->out_width);
}

static void dropout_alone(const ReferenceOp *op, int64_t t) {
    int64_t width = op->attributes.width;
    for (int64_t i = 0; i < width; i++)
        op->outputs[0][t * width + i] = op->inputs[0][t * width + i] * dropout(op, t, 0, i);
}

void reference_run(const ReferenceOp *op) {
    static void (*const for_token[OP_KIND_COUNT])(const ReferenceOp *, int64_t) = {
        [OP_EMBED] = embed,
        [OP_EMBED_BACKWARD] = embed,
        [OP_LINEAR] = linear,
        [OP_LINEAR_BACKWARD] = linear,
        [OP_LINEAR_WEIGHT_BACKWARD] = linear,
        [OP_NORM] = norm_forward,
        [OP_NORM_BACKWARD] = norm_backward,
        [OP_ACTIVATION] = activation,
        [OP_ACTIVATION_BACKWARD] = activation,
        [OP_GLU] = glu,
        [OP_GLU_BACKWARD] = glu,
        [OP_QK_NORM] = qk_norm,
        [OP_QK_NORM_BACKWARD] = qk_norm,
        [OP_ROPE] = rope,
        [OP_ROPE_BACKWARD] = rope,
        [OP_ATTENTION] = attention,
        [OP_ATTENTION_BACKWARD] = attention,
        [OP_HEAD_LOSS] = head,
        [OP_CACHED_ATTENTION] = cached_attention,
        [OP_HEAD_LOGITS] = head_logits,
        [OP_ADD] = add_or_scale,
        [OP_SCALE] = add_or_scale,
        [OP_DROPOUT] = dropout_alone,
        [OP_HEAD_VALUES] = head,
        [OP_HEAD_VALUES_BACKWARD] = head_backward,
        [OP_PAIR_LOSS] = pair_loss,
        [OP_RESIDUAL] = residual,
        [OP_RESIDUAL_BACKWARD] = residual,
        [OP_GROUP_QKV] = group_qkv,
        [OP_GROUP_QKV_BACKWARD] = group_qkv,
    };
    static void (*const for_all[OP_KIND_COUNT])(const ReferenceOp *) = {
        [OP_CONVOLVE] = reference_convolution,
        [OP_CONVOLVE_BACKWARD] = reference_convolution,
        [OP_DELTA_RULE] = reference_delta_rule,
        [OP_DELTA_RULE_BACKWARD] = reference_delta_rule,
    };
    if (reference_experts(op))
        return;
    if (for_all[op->kind])
        for_all[op->kind](op);
    for (int64_t t = 0; for_token[op->kind] && t < op->tokens * op_copies(&op->attributes); t++)
        for_token[op->kind](op, t);
}
