// The bodies of the light ops, which are those that sum over neither columns nor tokens. Like all
// bodies, they need the definitions that span.h lists.
#pragma once

#include "device/ops/experts.h"

INLINE void embed(Span span) {
    const OpLaunch *launch = span.launch;
    int64_t width = launch->attributes.width;
    int64_t entry = launch->slots[span.token].token - launch->attributes.first_token;
    if (entry < 0 || entry >= launch->attributes.vocabulary)
        return;
    Row token = row_of(launch->inputs[0], span.type, width, entry);
    Row position = row_of(launch->inputs[1], span.type, width, launch->slots[span.token].position);
    Row y = output_row(span, 0, width);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES)
        store(y, i, load(token, i) + load(position, i));
}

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
        return (Gate){unit_step(x), splat(0)};
    default: {
        Vector value = sigmoid(x);
        return (Gate){value, value * (1.0F - value)};
    }
    }
}

INLINE Vector derivative(Vector x, Gate gate) {
    return multiply_add(x, gate.slope, gate.value);
}

// x is the forward op's first input and the backward op's second.
INLINE void activate(Span span, ActivationKind kind, bool backward) {
    int64_t width = span.launch->attributes.width;
    Row dy = input_row(span, 0, width), x = input_row(span, backward, width);
    Row result = output_row(span, 0, width);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        Vector input = load(x, i), factor = backward ? load(dy, i) : input;
        Gate gate = gate_of(input, kind);
        store(result, i, factor * (backward ? derivative(input, gate) : gate.value));
    }
}

// Each activation gets a loop of its own, which can keep its constants in registers.
#define BY_ACTIVATION(loop, span, backward)                                                        \
    do {                                                                                           \
        switch ((span).launch->attributes.activation) {                                            \
        case ACTIVATION_GELU_TANH:                                                                 \
            loop(span, ACTIVATION_GELU_TANH, backward);                                            \
            break;                                                                                 \
        case ACTIVATION_GELU_ERF:                                                                  \
            loop(span, ACTIVATION_GELU_ERF, backward);                                             \
            break;                                                                                 \
        case ACTIVATION_RELU:                                                                      \
            loop(span, ACTIVATION_RELU, backward);                                                 \
            break;                                                                                 \
        default:                                                                                   \
            loop(span, ACTIVATION_SILU, backward);                                                 \
        }                                                                                          \
    } while (0)

INLINE void activation(Span span) {
    BY_ACTIVATION(activate, span, false);
}

INLINE void activation_backward(Span span) {
    BY_ACTIVATION(activate, span, true);
}

INLINE void gate_ups(Span span, ActivationKind kind, bool backward) {
    int64_t width = span.launch->attributes.width;
    Row dy = input_row(span, 0, width), x = input_row(span, backward, 2 * width);
    Row result = output_row(span, 0, backward ? 2 * width : width);
    Row gates = row_part(x, 0, width), ups = row_part(x, width, width);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        Vector input = load(gates, i), up = load(ups, i);
        Gate gate = gate_of(input, kind);
        if (!backward) {
            store(result, i, input * gate.value * up);
            continue;
        }
        Vector gradient = load(dy, i);
        store(row_part(result, 0, width), i, gradient * up * derivative(input, gate));
        store(row_part(result, width, width), i, gradient * input * gate.value);
    }
}

// Gates and ups alternate. As in PyTorch, an element at its limit still has a gradient.
INLINE void gate_clamped_ups(Span span, bool backward) {
    const float limit = GLU_LIMIT, sharpness = 1.702F;
    int64_t width = span.launch->attributes.width;
    Row dy = input_row(span, 0, width), x = input_row(span, backward, 2 * width);
    Row result = output_row(span, 0, backward ? 2 * width : width);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        Vector input = load(x, 2 * i), up = load(x, 2 * i + LANES);
        unzip(&input, &up);
        Vector over = unit_step(input - limit), input_passes = 1.0F - over;
        Vector above = unit_step(up - limit), below = unit_step(-limit - up);
        Vector up_passes = 1.0F - above - below;
        input = input * input_passes + over * limit;
        up = up * up_passes + (above - below) * limit + 1.0F;
        Gate gate = gate_of(input * sharpness, ACTIVATION_SILU);
        if (!backward) {
            store(result, i, input * gate.value * up);
            continue;
        }
        Vector gradient = load(dy, i);
        Vector dinput = gradient * up * derivative(input * sharpness, gate) * input_passes;
        Vector dup = gradient * input * gate.value * up_passes;
        zip(&dinput, &dup);
        store(result, 2 * i, dinput);
        store(result, 2 * i + LANES, dup);
    }
}

INLINE void glu(Span span) {
    if (span.launch->attributes.activation == ACTIVATION_CLAMPED)
        gate_clamped_ups(span, false);
    else
        BY_ACTIVATION(gate_ups, span, false);
}

INLINE void glu_backward(Span span) {
    if (span.launch->attributes.activation == ACTIVATION_CLAMPED)
        gate_clamped_ups(span, true);
    else
        BY_ACTIVATION(gate_ups, span, true);
}

INLINE void apply_gate(Span span, bool backward) {
    int64_t width = span.launch->attributes.width;
    bool is_silu = span.launch->attributes.activation == ACTIVATION_SILU;
    Row x = input_row(span, 0, width), gates = input_row(span, 1, width);
    Row dy = input_row(span, 2, width);
    Row result = output_row(span, 0, width), dgates = output_row(span, 1, width);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        Vector value = load(x, i), input = load(gates, i), factor = backward ? load(dy, i) : value;
        Gate gate = gate_of(input, ACTIVATION_SILU);
        store(result, i, factor * (is_silu ? input * gate.value : gate.value));
        if (backward)
            store(dgates, i, factor * value * (is_silu ? derivative(input, gate) : gate.slope));
    }
}

INLINE void gate_forward(Span span) {
    apply_gate(span, false);
}

INLINE void gate_backward(Span span) {
    apply_gate(span, true);
}

// Both directions have a row in the run's precision and one in fp32 on either side.
INLINE void join_residual(Span span, bool backward) {
    const OpLaunch *launch = span.launch;
    int64_t width = launch->attributes.width;
    Row x = input_row(span, 0, width), y = output_row(span, 0, width);
    Row before = row_of(launch->inputs[1], TYPE_FP32, width, span.token);
    Row after = row_of(launch->outputs[1], TYPE_FP32, width, span.token);
    float scale = op_scale(&launch->attributes);
    float factor =
        launch->inputs[2] ? first_element(row_of(launch->inputs[2], span.type, 1, 0)) : 1;
    RowMask mask = row_mask(launch, span.token);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        Vector term = backward ? load(x, i) : apply_mask(&mask, i, load(x, i) * scale);
        Vector sum = (term + load(before, i)) * factor;
        store(after, i, sum);
        store(y, i, backward ? apply_mask(&mask, i, sum * scale) : sum);
    }
}

INLINE void add_residual(Span span) {
    join_residual(span, false);
}

INLINE void add_residual_backward(Span span) {
    join_residual(span, true);
}

// The span's columns are those of each head. The backward op copies the other way.
INLINE void group_qkv(Span span) {
    int64_t heads = span.launch->attributes.heads, size = span.launch->attributes.head_size;
    bool backward = span.launch->kind == OP_GROUP_QKV_BACKWARD;
    Row x = input_row(span, 0, 3 * heads * size), y = output_row(span, 0, 3 * heads * size);
    for (int64_t head = 0; head < heads; head++) {
        for (int64_t part = 0; part < 3; part++) {
            int64_t by_head = (3 * head + part) * size, by_part = (part * heads + head) * size;
            copy_columns(row_part(y, backward ? by_head : by_part, size),
                         row_part(x, backward ? by_part : by_head, size), span.columns);
        }
    }
}

// The span's columns are those of each head. The backward op copies the other way.
INLINE void split_gates(Span span) {
    const OpLaunch *launch = span.launch;
    int64_t heads = launch->attributes.heads, size = launch->attributes.head_size;
    int64_t width = op_qkv_width(&launch->attributes), gate_width = heads * size;
    bool backward = launch->kind == OP_SPLIT_GATES_BACKWARD;
    Row whole =
        backward ? output_row(span, 0, width + gate_width) : input_row(span, 0, width + gate_width);
    Row qkv = backward ? input_row(span, 0, width) : output_row(span, 0, width);
    Row gates = backward ? input_row(span, 1, gate_width) : output_row(span, 1, gate_width);
    for (int64_t head = 0; head * size < whole.width; head++) {
        bool is_paired = head < 2 * heads;
        Row joined = row_part(whole, head * size, size);
        Row apart = row_part(is_paired && head % 2 ? gates : qkv,
                             (is_paired ? head / 2 : head - heads) * size, size);
        copy_columns(backward ? joined : apart, backward ? apart : joined, span.columns);
    }
}

// The columns before b, under it and after it are three rows, each counted from its own start.
INLINE void add(Span span) {
    const OpAttributes *attributes = &span.launch->attributes;
    int64_t width = attributes->width, count = attributes->out_width;
    int64_t first = attributes->column, end = first + count;
    Row a = input_row(span, 0, width), b = input_row(span, 1, count);
    Row y = output_row(span, 0, width);
    Row base = row_part(a, first, count), total = row_part(y, first, count);
    Vector factor = splat(attributes->scale);
    for (int64_t i = span.columns.begin; i < span.columns.end && i < count; i += LANES)
        store(total, i, multiply_add(load(b, i), factor, load(base, i)));
    if (y.data == a.data)
        return;
    copy_columns(row_part(y, 0, first), row_part(a, 0, first), span.columns);
    copy_columns(row_part(y, end, width - end), row_part(a, end, width - end), span.columns);
}

INLINE void scale_columns(Span span) {
    const OpAttributes *attributes = &span.launch->attributes;
    Row y = output_row(span, 0, attributes->out_width);
    Row x = row_part(input_row(span, 0, attributes->width), attributes->column, y.width);
    float factor = attributes->scale;
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES)
        store(y, i, load(x, i) * factor);
}

INLINE void drop_out(Span span) {
    int64_t width = span.launch->attributes.width;
    Row x = input_row(span, 0, width), y = output_row(span, 0, width);
    RowMask mask = row_mask(span.launch, span.token);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES)
        store(y, i, apply_mask(&mask, i, load(x, i)));
}

// Each light op and its body. Both devices make their loops from this list.
#define LIGHT_OPS(X)                                                                               \
    X(OP_EMBED, embed)                                                                             \
    X(OP_ACTIVATION, activation)                                                                   \
    X(OP_ACTIVATION_BACKWARD, activation_backward)                                                 \
    X(OP_GLU, glu)                                                                                 \
    X(OP_GLU_BACKWARD, glu_backward)                                                               \
    X(OP_RESIDUAL, add_residual)                                                                   \
    X(OP_RESIDUAL_BACKWARD, add_residual_backward)                                                 \
    X(OP_GROUP_QKV, group_qkv)                                                                     \
    X(OP_GROUP_QKV_BACKWARD, group_qkv)                                                            \
    X(OP_SPLIT_GATES, split_gates)                                                                 \
    X(OP_SPLIT_GATES_BACKWARD, split_gates)                                                        \
    X(OP_GATE, gate_forward)                                                                       \
    X(OP_GATE_BACKWARD, gate_backward)                                                             \
    X(OP_DISPATCH, dispatch)                                                                       \
    X(OP_COMBINE, combine)                                                                         \
    X(OP_ADD, add)                                                                                 \
    X(OP_SCALE, scale_columns)                                                                     \
    X(OP_DROPOUT, drop_out)
