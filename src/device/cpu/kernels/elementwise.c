// Ops on single elements: activations, SwiGLU, add and scale.
#include "device/cpu/kernels/functions.h"
#include "device/cpu/kernels/kernels.h"

// Each activation is x·gate(x).
typedef struct {
    Vector value, slope;
} Gate;

INLINE Gate gate_of(Vector x, ActivationKind kind) {
    switch (kind) {
    case ACTIVATION_GELU_TANH: { // (1 + tanh u) / 2 = sigmoid(2u), u = √(2/π)·(x + 0.044715·x³)
        const float linear = 1.5957691216057308F, cubic = 0.07135481627260025F;
        Vector value = sigmoid(x * multiply_add(x * x, splat(cubic), splat(linear)));
        Vector inner_slope = multiply_add(x * x, splat(3 * cubic), splat(linear));
        return (Gate){value, value * (1.0F - value) * inner_slope};
    }
    case ACTIVATION_GELU_ERF: {
        Vector bell = exponential(-0.5F * x * x);
        return (Gate){normal_distribution(x, bell), bell * 0.3989422804014327F}; // 1/√(2π)
    }
    case ACTIVATION_RELU:
        return (Gate){choose(x > 0.0F, splat(1), splat(0)), splat(0)};
    default: {
        Vector value = sigmoid(x);
        return (Gate){value, value * (1.0F - value)};
    }
    }
}

INLINE Vector derivative(Vector x, Gate gate) {
    return multiply_add(x, gate.slope, gate.value);
}

void ISA(activation)(const OpLaunch *launch, Worker *worker) {
    int64_t count = token_count(launch) * launch->attributes.width;
    ActivationKind kind = launch->attributes.activation;
    Row x = row_of(launch->inputs[0], launch->type, count, 0);
    Row y = row_of(launch->outputs[0], launch->type, count, 0);
    Range own = share_of(worker, count, MOST_LANES);
    for (int64_t i = own.begin; i < own.end; i += LANES) {
        Vector input = load(x, i);
        store(y, i, input * gate_of(input, kind).value);
    }
}

void ISA(activation_backward)(const OpLaunch *launch, Worker *worker) {
    int64_t count = token_count(launch) * launch->attributes.width;
    ActivationKind kind = launch->attributes.activation;
    Row dy = row_of(launch->inputs[0], launch->type, count, 0);
    Row x = row_of(launch->inputs[1], launch->type, count, 0);
    Row dx = row_of(launch->outputs[0], launch->type, count, 0);
    Range own = share_of(worker, count, MOST_LANES);
    for (int64_t i = own.begin; i < own.end; i += LANES) {
        Vector input = load(x, i);
        store(dx, i, load(dy, i) * derivative(input, gate_of(input, kind)));
    }
}

void ISA(swiglu)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width;
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row gates = row_of(launch->inputs[0], launch->type, width, 2 * t);
        Row ups = row_of(launch->inputs[0], launch->type, width, 2 * t + 1);
        Row y = row_of(launch->outputs[0], launch->type, width, t);
        for (int64_t i = 0; i < width; i += LANES) {
            Vector x = load(gates, i);
            store(y, i, x * sigmoid(x) * load(ups, i));
        }
    }
}

void ISA(swiglu_backward)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width;
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row dy = row_of(launch->inputs[0], launch->type, width, t);
        Row gates = row_of(launch->inputs[1], launch->type, width, 2 * t);
        Row ups = row_of(launch->inputs[1], launch->type, width, 2 * t + 1);
        Row dgates = row_of(launch->outputs[0], launch->type, width, 2 * t);
        Row dups = row_of(launch->outputs[0], launch->type, width, 2 * t + 1);
        for (int64_t i = 0; i < width; i += LANES) {
            Vector x = load(gates, i), up = load(ups, i), gradient = load(dy, i);
            Gate gate = gate_of(x, ACTIVATION_SILU);
            store(dgates, i, gradient * up * derivative(x, gate));
            store(dups, i, gradient * x * gate.value);
        }
    }
}

void ISA(add)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    DataType type = attributes->fp32 ? TYPE_FP32 : launch->type;
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row a = row_of(launch->inputs[0], type, attributes->width, t);
        Row b = row_of(launch->inputs[1], type, attributes->out_width, t);
        Row y = row_of(launch->outputs[0], type, attributes->width, t);
        if (y.data != a.data)
            row_copy(y, a);
        Row part = row_part(y, attributes->column, b.width);
        for (int64_t i = 0; i < b.width; i += LANES)
            store(part, i, multiply_add(load(b, i), splat(attributes->scale), load(part, i)));
    }
}

void ISA(scale)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    DataType type = attributes->fp32 ? TYPE_FP32 : launch->type;
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row x = row_of(launch->inputs[0], type, attributes->width, t);
        Row y = row_of(launch->outputs[0], type, attributes->out_width, t);
        Row part = row_part(x, attributes->column, y.width);
        for (int64_t i = 0; i < y.width; i += LANES)
            store(y, i, load(part, i) * attributes->scale);
    }
}
