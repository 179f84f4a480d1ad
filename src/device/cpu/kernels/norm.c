// LayerNorm and RMSNorm of the residual stream, fused with dropout and the addition before it, and
// RMSNorm of query and key heads. They sum over columns and tokens, so each device has its own.
#include "device/cpu/kernels/kernels.h"

#include "device/ops/heads.h"

typedef struct {
    float mean; // 0 in RMSNorm
    float rstd;
} Statistics;

INLINE Statistics statistics_of(Row x, NormKind kind, float epsilon) {
    Vector total = splat(0), squares = splat(0);
    if (kind == NORM_LAYER)
        for (int64_t i = 0; i < x.width; i += LANES)
            total += load(x, i);
    float mean = lane_sum(total) / (float)x.width;
    for (int64_t i = 0; i < x.width; i += LANES) {
        Vector centred = first_lanes(load(x, i) - mean, x.width - i, 0);
        squares = multiply_add(centred, centred, squares);
    }
    return (Statistics){mean, 1 / sqrtf(lane_sum(squares) / (float)x.width + epsilon)};
}

INLINE Vector normalized(Row x, int64_t column, Statistics statistics) {
    return (load(x, column) - statistics.mean) * statistics.rstd;
}

// The means over a row of g = dy·weight (0 in RMSNorm) and of g·normalized(x).
typedef struct {
    float plain, weighted;
} GradientMeans;

// This also adds the row's terms to dweight.
INLINE GradientMeans gradient_means(Row dy, Row x, Row weight, float offset, Statistics statistics,
                                    NormKind kind, Row dweight) {
    Vector plain = splat(0), weighted = splat(0);
    for (int64_t i = 0; i < x.width; i += LANES) {
        Vector unit = normalized(x, i, statistics), g = load(dy, i) * (load(weight, i) + offset);
        plain += g;
        weighted = multiply_add(g, unit, weighted);
        store(dweight, i, multiply_add(load(dy, i), unit, load(dweight, i)));
    }
    return (GradientMeans){kind == NORM_LAYER ? lane_sum(plain) / (float)x.width : 0,
                           lane_sum(weighted) / (float)x.width};
}

// Adds up the workers' own sums, at `own` in each one's scratch, into a parameter's gradient.
static void gather_gradient(const OpLaunch *launch, int output, Row own, const Worker *worker) {
    if (!launch->outputs[output])
        return;
    Range part = own_part(worker, own.width, MOST_LANES);
    Row total =
        row_part(float_row(launch->outputs[output], own.width), part.begin, range_size(part));
    if (!launch->accumulate[output])
        row_clear(total);
    for (int64_t other = 0; other < worker->count; other++) {
        Row theirs =
            float_row(own.data + (other - worker->index) * worker->scratch_bytes, own.width);
        row_add(total, row_part(theirs, part.begin, range_size(part)));
    }
}

void ISA(norm)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t width = attributes->width;
    Row unwanted_sum = float_row(worker->scratch, width);
    Row weight = row_of(launch->inputs[2], launch->type, width, 0);
    Row bias = row_of(launch->inputs[3], launch->type, width, 0);
    float scale = op_scale(attributes), offset = op_weight_offset(attributes, weight.data);
    Range tokens = own_tokens(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row x = row_of(launch->inputs[0], launch->type, width, t);
        Row residual = row_of(launch->inputs[1], TYPE_FP32, width, t);
        Row y = row_of(launch->outputs[0], launch->type, width, t);
        Row sum =
            launch->outputs[1] ? row_of(launch->outputs[1], TYPE_FP32, width, t) : unwanted_sum;
        RowMask mask = row_mask(launch, t);
        for (int64_t i = 0; i < width; i += LANES)
            store(sum, i, apply_mask(&mask, i, load(x, i) * scale) + load(residual, i));
        Statistics statistics = statistics_of(sum, attributes->norm, attributes->epsilon);
        if (launch->outputs[2])
            ((Statistics *)launch->outputs[2])[t] = statistics;
        for (int64_t i = 0; i < y.width; i += LANES)
            store(y, i,
                  multiply_add(normalized(sum, i, statistics), load(weight, i) + offset,
                               load(bias, i)));
    }
}

void ISA(norm_backward)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width;
    float *rest = worker->scratch;
    Row dweight = float_row(carve(&rest, padded(width)), launch->outputs[2] ? width : 0);
    Row dbias = float_row(carve(&rest, padded(width)), launch->outputs[3] ? width : 0);
    row_clear(dweight);
    row_clear(dbias);
    Row weight = row_of(launch->inputs[4], launch->type, width, 0);
    float scale = op_scale(&launch->attributes);
    float offset = op_weight_offset(&launch->attributes, weight.data);
    Range tokens = own_tokens(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row dy = row_of(launch->inputs[0], launch->type, width, t);
        Row dsum = row_of(launch->inputs[1], TYPE_FP32, width, t);
        Row sum = row_of(launch->inputs[2], TYPE_FP32, width, t);
        Statistics statistics = ((const Statistics *)launch->inputs[3])[t];
        Row dx = row_of(launch->outputs[0], launch->type, width, t);
        Row dresidual = row_of(launch->outputs[1], TYPE_FP32, width, t);
        GradientMeans means =
            gradient_means(dy, sum, weight, offset, statistics, launch->attributes.norm, dweight);
        row_add(dbias, dy);
        RowMask mask = row_mask(launch, t);
        for (int64_t i = 0; i < width; i += LANES) {
            Vector g = load(dy, i) * (load(weight, i) + offset);
            Vector unit = normalized(sum, i, statistics);
            Vector total =
                (g - means.plain - unit * means.weighted) * statistics.rstd + load(dsum, i);
            store(dresidual, i, total);
            store(dx, i, apply_mask(&mask, i, total * scale));
        }
    }
    await_team();
    gather_gradient(launch, 2, dweight, worker);
    gather_gradient(launch, 3, dbias, worker);
}

void ISA(qk_norm)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    Range tokens = own_tokens(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Span span = {launch, launch->type, t, {0, attributes->head_size}};
        for (int64_t head = 0; head < attributes->heads + 2 * attributes->kv_heads; head++) {
            Row x = head_of(span, launch->inputs[0], head);
            Statistics statistics = {0};
            if (!is_value_head(span, head))
                statistics = statistics_of(x, NORM_RMS, attributes->epsilon);
            qk_norm_head(span, head, statistics.rstd);
        }
    }
}

void ISA(qk_norm_backward)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t size = attributes->head_size;
    float *rest = worker->scratch;
    Row dweights[2];
    for (int is_key = 0; is_key < 2; is_key++) {
        dweights[is_key] = float_row(carve(&rest, padded(size)), size);
        row_clear(dweights[is_key]);
    }
    Range tokens = own_tokens(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Span span = {launch, launch->type, t, {0, size}};
        for (int64_t head = 0; head < attributes->heads + 2 * attributes->kv_heads; head++) {
            Row dy = head_of(span, launch->inputs[0], head);
            Row x = head_of(span, launch->inputs[1], head);
            Statistics statistics = {0};
            GradientMeans means = {0};
            if (!is_value_head(span, head)) {
                statistics = statistics_of(x, NORM_RMS, attributes->epsilon);
                Row weight = norm_weight_of(span, 2, head);
                means = gradient_means(dy, x, weight, op_weight_offset(attributes, weight.data),
                                       statistics, NORM_RMS, dweights[head >= attributes->heads]);
            }
            qk_norm_backward_head(span, head, statistics.rstd, means.weighted);
        }
    }
    await_team();
    gather_gradient(launch, 1, dweights[0], worker);
    gather_gradient(launch, 2, dweights[1], worker);
}
