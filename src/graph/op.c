// The op table: each op's name, shape rule, FLOPs and gradient rule.
#include "graph/op.h"

#include "base/size.h"

static TensorShape shape_width(const OpAttributes *attributes, int32_t slot) {
    (void)slot;
    return (TensorShape){attributes->width, attributes->fp32};
}

static TensorShape shape_out_width(const OpAttributes *attributes, int32_t slot) {
    (void)slot;
    return (TensorShape){attributes->out_width, attributes->fp32};
}

static TensorShape shape_norm(const OpAttributes *attributes, int32_t slot) {
    return (TensorShape){slot == 2 ? 2 : attributes->width, slot > 0};
}

static TensorShape shape_qkv(const OpAttributes *attributes, int32_t slot) {
    (void)slot;
    return (TensorShape){op_qkv_width(attributes), false};
}

static TensorShape shape_attention(const OpAttributes *attributes, int32_t slot) {
    int64_t per_head = slot == 0 ? attributes->head_size : 1;
    return (TensorShape){attributes->heads * per_head, slot == 1};
}

static double flops_linear(const OpAttributes *attributes, int64_t length, int32_t outputs) {
    (void)length;
    (void)outputs;
    return 2.0 * (double)attributes->width * (double)attributes->out_width;
}

// Two products: scores, and their mix of the values.
static double flops_attention(const OpAttributes *attributes, int64_t length, int32_t outputs) {
    (void)outputs;
    double reach = (double)(attributes->window ? size_min(attributes->window, length) : length);
    double mean_keys = reach - reach * (reach - 1) / (2.0 * (double)length);
    return 4.0 * mean_keys * attributes->heads * attributes->head_size;
}

// Five products: the scores again, and four gradients.
static double flops_attention_backward(const OpAttributes *attributes, int64_t length,
                                       int32_t outputs) {
    return 2.5 * flops_attention(attributes, length, outputs);
}

// One product for the loss, and one for each gradient.
static double flops_head(const OpAttributes *attributes, int64_t length, int32_t outputs) {
    (void)length;
    return 2.0 * (double)attributes->width * (double)attributes->vocabulary * outputs;
}

// clang-format off
#define IN(slot) {FROM_INPUT, slot, false}
#define OUT(slot) {FROM_OUTPUT, slot, false}
#define D_OUT(slot) {FROM_OUTPUT_GRADIENT, slot, false}

static const OpDescription descriptions[] = {
    [OP_EMBED] = {
        .name = "embed", .output_count = 1, .output_names = {"out"}, .output_shape = shape_width,
        .backward = {{OP_EMBED_BACKWARD, {D_OUT(0)}, 2, {0, 1}}}},
    [OP_EMBED_BACKWARD] = {.name = "embed_backward"},

    [OP_LINEAR] = {
        .name = "linear", .output_count = 1, .output_names = {"out"},
        .output_shape = shape_out_width, .flops = flops_linear,
        .backward = {{OP_LINEAR_WEIGHT_BACKWARD, {D_OUT(0), {FROM_INPUT, 0, true}}, 2, {1, 2}},
                     {OP_LINEAR_BACKWARD, {D_OUT(0), IN(1)}, 1, {0}}}},
    [OP_LINEAR_BACKWARD] = {.name = "linear_backward", .flops = flops_linear},
    [OP_LINEAR_WEIGHT_BACKWARD] = {.name = "linear_weight_backward", .flops = flops_linear},

    [OP_NORM] = {
        .name = "norm", .output_count = 3, .output_names = {"out", "sum", "statistics"},
        .output_shape = shape_norm, .in_place = {true, 1, 1},
        .backward = {{OP_NORM_BACKWARD, {D_OUT(0), D_OUT(1), OUT(1), OUT(2), IN(2)},
                      4, {0, 1, 2, 3}}}},
    [OP_NORM_BACKWARD] = {.name = "norm_backward", .in_place = {true, 1, 1}},

    [OP_ACTIVATION] = {
        .name = "activation", .output_count = 1, .output_names = {"out"},
        .output_shape = shape_width, .in_place = {true, 0, 0},
        .backward = {{OP_ACTIVATION_BACKWARD, {D_OUT(0), IN(0)}, 1, {0}}}},
    [OP_ACTIVATION_BACKWARD] = {.name = "activation_backward", .in_place = {true, 0, 0}},

    [OP_SWIGLU] = {
        .name = "swiglu", .output_count = 1, .output_names = {"gated"}, .output_shape = shape_width,
        .backward = {{OP_SWIGLU_BACKWARD, {D_OUT(0), IN(0)}, 1, {0}}}},
    [OP_SWIGLU_BACKWARD] = {.name = "swiglu_backward", .in_place = {true, 0, 1}},

    [OP_QK_NORM] = {
        .name = "qk_norm", .output_count = 1, .output_names = {"normed"}, .output_shape = shape_qkv,
        .backward = {{OP_QK_NORM_BACKWARD, {D_OUT(0), IN(0), IN(1), IN(2)}, 3, {0, 1, 2}}}},
    [OP_QK_NORM_BACKWARD] = {.name = "qk_norm_backward"},

    [OP_ROPE] = {
        .name = "rope", .output_count = 1, .output_names = {"rotated"}, .output_shape = shape_qkv,
        .in_place = {true, 0, 0},
        .backward = {{OP_ROPE_BACKWARD, {D_OUT(0)}, 1, {0}}}},
    [OP_ROPE_BACKWARD] = {.name = "rope_backward", .in_place = {true, 0, 0}},

    [OP_ATTENTION] = {
        .name = "attention", .output_count = 2, .output_names = {"mixed", "log_sums"},
        .output_shape = shape_attention, .flops = flops_attention,
        .backward = {{OP_ATTENTION_BACKWARD, {D_OUT(0), IN(0), OUT(0), OUT(1)}, 1, {0}}}},
    [OP_ATTENTION_BACKWARD] = {.name = "attention_backward", .flops = flops_attention_backward},

    [OP_HEAD_LOSS] = {
        .name = "head_loss", .output_count = 1, .output_names = {"loss"},
        .output_shape = shape_width, .flops = flops_head, .ends_graph = true},
    [OP_HEAD_LOGITS] = {.name = "head_logits"},

    [OP_ADD] = {
        .name = "add", .output_count = 1, .output_names = {"total"}, .output_shape = shape_width,
        .in_place = {true, 0, 0}, .passes_gradient = true,
        .backward = {{OP_SCALE, {D_OUT(0)}, 1, {1}}}},
    [OP_SCALE] = {.name = "scale"},

    [OP_DROPOUT] = {
        .name = "dropout", .output_count = 1, .output_names = {"kept"}, .output_shape = shape_width,
        .in_place = {true, 0, 0}, .backward = {{OP_DROPOUT, {D_OUT(0)}, 1, {0}}}},
};
// clang-format on

_Static_assert(COUNT_OF(descriptions) == OP_KIND_COUNT, "every op has a row");

const OpDescription *op_describe(OpKind kind) {
    return &descriptions[kind];
}
