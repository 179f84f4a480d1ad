// One line for each op's operands.
#include "support/op_operands.h"

static Operand stored(int64_t count) {
    return (Operand){count, OPERAND_STORED, false};
}

static Operand floats(int64_t count) {
    return (Operand){count, OPERAND_FLOAT, false};
}

static Operand gradient(int64_t count) {
    return (Operand){count, OPERAND_GRADIENT, true};
}

static Operand maybe(Operand operand) {
    operand.optional = true;
    return operand;
}

Operands operands_of(OpKind kind, const OpAttributes *attributes, int64_t tokens) {
    int64_t width = attributes->width, out_width = attributes->out_width;
    int64_t table = attributes->vocabulary * width, positions = attributes->positions * width;
    int64_t size = attributes->head_size;
    Operand x = (attributes->fp32 ? floats : stored)(tokens * width);
    Operand y = (attributes->fp32 ? floats : stored)(tokens * out_width);
    Operand sum = floats(x.count), statistics = floats(2 * tokens);
    Operand weight = stored(width * out_width), gain = stored(width), both = stored(2 * x.count);
    Operand qkv = stored(tokens * op_qkv_width(attributes));
    Operand mixed = stored(tokens * attributes->heads * size);
    Operand log_sums = {tokens * attributes->heads, OPERAND_PRIVATE, false};
    Operand loss = {1, OPERAND_LOSS, false};
    const Operands operands[OP_KIND_COUNT] = {
        [OP_EMBED] = {{stored(table), maybe(stored(positions))}, {x}},
        [OP_EMBED_BACKWARD] = {{x}, {gradient(table), gradient(positions)}},
        [OP_LINEAR] = {{x, weight, maybe(stored(out_width))}, {y}},
        [OP_LINEAR_BACKWARD] = {{y, weight}, {x}},
        [OP_LINEAR_WEIGHT_BACKWARD] = {{y, x}, {gradient(weight.count), gradient(out_width)}},
        [OP_NORM] = {{x, maybe(sum), gain, maybe(gain)}, {x, sum, statistics}},
        [OP_NORM_BACKWARD] = {{x, maybe(sum), sum, statistics, gain},
                              {maybe(x), maybe(sum), gradient(width), gradient(width)}},
        [OP_ACTIVATION] = {{x}, {x}},
        [OP_ACTIVATION_BACKWARD] = {{x, x}, {x}},
        [OP_SWIGLU] = {{both}, {x}},
        [OP_SWIGLU_BACKWARD] = {{x, both}, {both}},
        [OP_QK_NORM] = {{qkv, stored(size), stored(size)}, {qkv}},
        [OP_QK_NORM_BACKWARD] = {{qkv, qkv, stored(size), stored(size)},
                                 {maybe(qkv), gradient(size), gradient(size)}},
        [OP_ROPE] = {{qkv}, {qkv}},
        [OP_ROPE_BACKWARD] = {{qkv}, {qkv}},
        [OP_ATTENTION] = {{qkv}, {mixed, log_sums}},
        [OP_ATTENTION_BACKWARD] = {{mixed, qkv, mixed, log_sums}, {qkv}},
        [OP_HEAD_LOSS] = {{x, stored(table)}, {loss, maybe(x), gradient(table)}},
        [OP_HEAD_LOGITS] = {{x, stored(table)}, {floats(attributes->vocabulary)}},
        [OP_ADD] = {{maybe(x), y}, {x}},
        [OP_SCALE] = {{x}, {y}},
        [OP_DROPOUT] = {{x}, {x}},
    };
    return operands[kind];
}
