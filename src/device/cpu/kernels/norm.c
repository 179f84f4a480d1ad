// LayerNorm and RMSNorm: of the residual stream, fused with dropout and the addition before it,
// and of query and key heads. Also that dropout alone.
#include "device/cpu/kernels/kernels.h"
#include "device/cpu/kernels/masks.h"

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

// The means over a row of g = dy·gain (0 in RMSNorm) and of g·normalized(x).
typedef struct {
    float plain, weighted;
} GradientMeans;

// Also adds the row's terms to dgain.
INLINE GradientMeans gradient_means(Row dy, Row x, Row gain, Statistics statistics, NormKind kind,
                                    Row dweight) {
    Vector plain = splat(0), weighted = splat(0);
    for (int64_t i = 0; i < x.width; i += LANES) {
        Vector unit = normalized(x, i, statistics), g = load(dy, i) * load(gain, i);
        plain += g;
        weighted = multiply_add(g, unit, weighted);
        store(dweight, i, multiply_add(load(dy, i), unit, load(dweight, i)));
    }
    return (GradientMeans){kind == NORM_LAYER ? lane_sum(plain) / (float)x.width : 0,
                           lane_sum(weighted) / (float)x.width};
}

INLINE Vector input_gradient(Vector g, Vector unit, Statistics statistics, GradientMeans means) {
    return (g - means.plain - unit * means.weighted) * statistics.rstd;
}

// Adds up the workers' own sums, at `own` in each one's scratch, into a weight gradient.
static void gather_gradient(const OpLaunch *launch, int output, Row own, const Worker *worker) {
    if (!launch->outputs[output])
        return;
    Range share = share_of(worker, own.width, MOST_LANES);
    Row total =
        row_part(float_row(launch->outputs[output], own.width), share.begin, range_size(share));
    if (!launch->accumulate[output])
        row_clear(total);
    for (int64_t other = 0; other < worker->count; other++) {
        Row theirs =
            float_row(own.data + (other - worker->index) * worker->scratch_bytes, own.width);
        row_add(total, row_part(theirs, share.begin, range_size(share)));
    }
}

static void draw_factors(const Dropout *dropout, Slot slot, Row factors) {
    for (int64_t first = 0; first < factors.width; first += (int64_t)8 * LANES) {
        RandomLanes random = dropout_lanes(dropout, lane_numbers() + (int32_t)(first / 8),
                                           (Mask){0} + slot.position, slot.example);
        uint32_t words[LANES][4];
        for (int lane = 0; lane < LANES; lane++)
            for (int word = 0; word < 4; word++)
                words[lane][word] = random.words[word][lane];
        Halves bits[8];
        memcpy(bits, words, sizeof bits);
        for (int64_t i = 0; i < 8; i++)
            store(factors, first + i * LANES,
                  dropout_factors(dropout, __builtin_convertvector(bits[i], Words)));
    }
}

void ISA(dropout)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width;
    Row factors = float_row(worker->scratch, width);
    Dropout dropout = dropout_of(launch, 0);
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row x = row_of(launch->inputs[0], launch->type, width, t);
        Row y = row_of(launch->outputs[0], launch->type, width, t);
        if (dropout.active)
            draw_factors(&dropout, launch->slots[t], factors);
        for (int64_t i = 0; i < width; i += LANES)
            store(y, i, dropout.active ? load(x, i) * load(factors, i) : load(x, i));
    }
}

void ISA(norm)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t width = attributes->width;
    float *rest = worker->scratch;
    Row unwanted_sum = float_row(carve(&rest, padded(width)), width);
    Row factors = float_row(carve(&rest, padded(width)), width);
    Row gain = row_of(launch->inputs[2], launch->type, width, 0);
    Row bias = row_of(launch->inputs[3], launch->type, width, 0);
    Dropout dropout = dropout_of(launch, 0);
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row x = row_of(launch->inputs[0], launch->type, width, t);
        Row residual = row_of(launch->inputs[1], TYPE_FP32, width, t);
        Row y = row_of(launch->outputs[0], launch->type, width, t);
        Row sum =
            launch->outputs[1] ? row_of(launch->outputs[1], TYPE_FP32, width, t) : unwanted_sum;
        if (dropout.active)
            draw_factors(&dropout, launch->slots[t], factors);
        for (int64_t i = 0; i < width; i += LANES) {
            Vector kept = dropout.active ? load(x, i) * load(factors, i) : load(x, i);
            store(sum, i, kept + load(residual, i));
        }
        Statistics statistics = statistics_of(sum, attributes->norm, attributes->epsilon);
        if (launch->outputs[2])
            ((Statistics *)launch->outputs[2])[t] = statistics;
        for (int64_t i = 0; i < y.width; i += LANES)
            store(y, i, multiply_add(normalized(sum, i, statistics), load(gain, i), load(bias, i)));
    }
}

void ISA(norm_backward)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width;
    float *rest = worker->scratch;
    Row dweight = float_row(carve(&rest, padded(width)), launch->outputs[2] ? width : 0);
    Row dbias = float_row(carve(&rest, padded(width)), launch->outputs[3] ? width : 0);
    Row factors = float_row(carve(&rest, padded(width)), width);
    row_clear(dweight);
    row_clear(dbias);
    Row gain = row_of(launch->inputs[4], launch->type, width, 0);
    Dropout dropout = dropout_of(launch, 0);
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row dy = row_of(launch->inputs[0], launch->type, width, t);
        Row dsum = row_of(launch->inputs[1], TYPE_FP32, width, t);
        Row sum = row_of(launch->inputs[2], TYPE_FP32, width, t);
        Statistics statistics = ((const Statistics *)launch->inputs[3])[t];
        Row dx = row_of(launch->outputs[0], launch->type, width, t);
        Row dresidual = row_of(launch->outputs[1], TYPE_FP32, width, t);
        GradientMeans means =
            gradient_means(dy, sum, gain, statistics, launch->attributes.norm, dweight);
        row_add(dbias, dy);
        if (dropout.active)
            draw_factors(&dropout, launch->slots[t], factors);
        for (int64_t i = 0; i < width; i += LANES) {
            Vector g = load(dy, i) * load(gain, i);
            Vector total = input_gradient(g, normalized(sum, i, statistics), statistics, means) +
                           load(dsum, i);
            store(dresidual, i, total);
            store(dx, i, dropout.active ? total * load(factors, i) : total);
        }
    }
    await_team();
    gather_gradient(launch, 2, dweight, worker);
    gather_gradient(launch, 3, dbias, worker);
}

// Heads are numbered through queries, keys and values.
INLINE Row head_of(const OpLaunch *launch, const void *qkv, int64_t token, int64_t head) {
    int64_t size = launch->attributes.head_size;
    return row_part(row_of(qkv, launch->type, op_qkv_width(&launch->attributes), token),
                    head * size, size);
}

void ISA(qk_norm)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t size = attributes->head_size, normed = attributes->heads + attributes->kv_heads;
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        for (int64_t head = 0; head < normed + attributes->kv_heads; head++) {
            Row x = head_of(launch, launch->inputs[0], t, head);
            Row y = head_of(launch, launch->outputs[0], t, head);
            if (head >= normed) {
                row_copy(y, x);
                continue;
            }
            bool is_key = head >= attributes->heads;
            Row gain = row_of(launch->inputs[1 + is_key], launch->type, size, 0);
            Statistics statistics = statistics_of(x, NORM_RMS, attributes->epsilon);
            for (int64_t i = 0; i < size; i += LANES)
                store(y, i, normalized(x, i, statistics) * load(gain, i));
        }
    }
}

void ISA(qk_norm_backward)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t size = attributes->head_size, normed = attributes->heads + attributes->kv_heads;
    float *rest = worker->scratch;
    Row dweights[2];
    for (int is_key = 0; is_key < 2; is_key++) {
        dweights[is_key] = float_row(carve(&rest, padded(size)), size);
        row_clear(dweights[is_key]);
    }
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        for (int64_t head = 0; head < normed + attributes->kv_heads; head++) {
            Row dy = head_of(launch, launch->inputs[0], t, head);
            Row x = head_of(launch, launch->inputs[1], t, head);
            Row dx = head_of(launch, launch->outputs[0], t, head);
            if (head >= normed) {
                row_copy(dx, dy);
                continue;
            }
            bool is_key = head >= attributes->heads;
            Row gain = row_of(launch->inputs[2 + is_key], launch->type, size, 0);
            Statistics statistics = statistics_of(x, NORM_RMS, attributes->epsilon);
            GradientMeans means =
                gradient_means(dy, x, gain, statistics, NORM_RMS, dweights[is_key]);
            for (int64_t i = 0; i < dx.width; i += LANES) {
                Vector g = load(dy, i) * load(gain, i);
                store(dx, i, input_gradient(g, normalized(x, i, statistics), statistics, means));
            }
        }
    }
    await_team();
    gather_gradient(launch, 1, dweights[0], worker);
    gather_gradient(launch, 2, dweights[1], worker);
}
