// The op table: each op's name, operands, FLOPs and gradient rule.
#include "graph/op.h"

#include "base/size.h"

#include <stddef.h>

static double flops_linear(const OpAttributes *attributes, int64_t length) {
    (void)length;
    return 2.0 * (double)(op_copies(attributes) * attributes->width) *
           (double)attributes->out_width;
}

// Two matmuls make the scores and mix the values.
static double flops_attention(const OpAttributes *attributes, int64_t length) {
    double reach = (double)(attributes->window ? size_min(attributes->window, length) : length);
    double mean_keys = reach - reach * (reach - 1) / (2.0 * (double)length);
    return 4.0 * mean_keys * attributes->heads * attributes->head_size;
}

// Five matmuls make the scores again, and four gradients.
static double flops_attention_backward(const OpAttributes *attributes, int64_t length) {
    return 2.5 * flops_attention(attributes, length);
}

// One matmul makes the logits, and one more each gradient.
static double flops_head(const OpAttributes *attributes, int64_t length) {
    (void)length;
    return 2.0 * (double)attributes->width * (double)attributes->vocabulary;
}

// Three matmuls read the state by keys and by queries, and add to it.
static double flops_delta_rule(const OpAttributes *attributes, int64_t length) {
    (void)length;
    return 6.0 * attributes->heads * attributes->head_size * attributes->value_size;
}

// Two make the states again, and each of the three has two gradients.
static double flops_delta_rule_backward(const OpAttributes *attributes, int64_t length) {
    return 8.0 / 3 * flops_delta_rule(attributes, length);
}

static bool columns_lie_within(const OpAttributes *attributes, int64_t width) {
    return attributes->column >= 0 && attributes->column + attributes->out_width <= width;
}

static const char *fault_of_columns(const OpAttributes *attributes) {
    bool inside = columns_lie_within(attributes, attributes->width);
    return inside ? NULL : "its `out_width` columns from `column` on must lie within `width`";
}

static const char *fault_of_linear(const OpAttributes *attributes) {
    int64_t quantized_rows = 0;
    for (int32_t i = 0; i < NF4_MOST_PARTS; i++)
        quantized_rows += attributes->nf4_rows[i];
    bool is_lone = attributes->inputs_first || attributes->experts;
    if (op_is_quantized(attributes) &&
        (quantized_rows != attributes->out_width || (is_lone && attributes->nf4_rows[1])))
        return "its `nf4_rows` must add up to the `out_width` rows of its weight";
    if (attributes->experts > MAX_EXPERTS || op_copies(attributes) > op_matrices(attributes))
        return "its `copies` must each go to another of at most 4096 `experts`";
    if (attributes->fp32 && (attributes->total_width || is_lone || quantized_rows > 0))
        return "an output in fp32 must be a plain layer's";
    bool inside =
        !attributes->total_width || columns_lie_within(attributes, attributes->total_width);
    return inside ? NULL : "its `out_width` columns from `column` on must lie within `total_width`";
}

static const char *fault_of_rope(const OpAttributes *attributes) {
    const Rope *rope = &attributes->rope;
    int32_t rotated = attributes->head_size - rope->unrotated;
    if (rope->unrotated < 0 || rotated <= 0 || rotated % 2 != 0)
        return "the rotated part of `head_size` must be even";
    if (rope->query_growth != 0 && rope->unrotated > 0)
        return "queries that grow must be rotated whole";
    if ((rope->kind == ROPE_LONG || rope->query_growth != 0) && rope->original_length < 1)
        return "its RoPE needs `original_length`";
    return rope->kind != ROPE_LONG || rope->divisors ? NULL : "its RoPE needs `divisors`";
}

static const char *fault_of_grouping(const OpAttributes *attributes) {
    return attributes->kv_heads == attributes->heads ? NULL : "`kv_heads` must equal `heads`";
}

static const char *fault_of_attention(const OpAttributes *attributes) {
    bool divides = attributes->kv_heads > 0 && attributes->heads % attributes->kv_heads == 0;
    if (!divides)
        return "`kv_heads` must divide `heads`";
    return attributes->scale > 0 ? NULL : "`scale` must be positive";
}

static const char *fault_of_values(const OpAttributes *attributes) {
    return attributes->scores && attributes->cap != 0 ? "`scores` take no `cap`" : NULL;
}

static const char *fault_of_routing(const OpAttributes *attributes) {
    bool fits = attributes->choices > 0 && attributes->choices <= attributes->experts &&
                attributes->experts <= MAX_EXPERTS;
    return fits ? NULL : "its `choices` must be among at most 4096 `experts`";
}

static const char *fault_of_convolution(const OpAttributes *attributes) {
    return attributes->window <= MAX_CONVOLUTION ? NULL : "its `window` must be at most 8";
}

static const char *fault_of_delta_rule(const OpAttributes *attributes) {
    if (attributes->kv_heads == 0 || attributes->heads % attributes->kv_heads != 0)
        return "`kv_heads` must divide `heads`";
    bool fits = size_min(attributes->head_size, attributes->value_size) > 0 &&
                size_max(attributes->head_size, attributes->value_size) <= MAX_DELTA_HEAD;
    return fits ? NULL : "`head_size` and `value_size` must be from 1 to 256";
}

// clang-format off
// An operand is its name, its size and, unless it is always present, when it is.
#define ROWS(text, ...)      {.name = (text), .form = OPERAND_ACTIVATION, .size = __VA_ARGS__}
#define FP32(text, ...)      {.name = (text), .form = OPERAND_FP32, .size = __VA_ARGS__}
#define EITHER(text, ...)    {.name = (text), .form = OPERAND_EITHER, .size = __VA_ARGS__}
#define SAVED(text, ...)     {.name = (text), .form = OPERAND_SAVED, .size = __VA_ARGS__}
#define PARAMETER(text, ...) {.name = (text), .form = OPERAND_PARAMETER, .size = __VA_ARGS__}
#define GRADIENT(text, elements) {(text), OPERAND_GRADIENT, (elements), .presence = PRESENT_MAYBE}
#define ROUTES {"routes", OPERAND_INDICES, DIM_ROUTES, .presence = PRESENT_ALWAYS}
#define ENDS {"ends", OPERAND_FIXED_INDICES, DIM_EXPERTS, .presence = PRESENT_IF_SIZED}
#define TALLY(text, when) {(text), OPERAND_FIXED_FP32, DIM_TALLY, .presence = (when)}
#define STATE(elements) {"state", OPERAND_FP32_STATE, (elements), .presence = PRESENT_IF_SIZED}
#define SUMS(text) {(text), OPERAND_SUM, DIM_LOSS_SUMS, .presence = PRESENT_ALWAYS}

#define IN(slot) {FROM_INPUT, slot}
#define OUT(slot) {FROM_OUTPUT, slot}
#define D_OUT(slot) {FROM_OUTPUT_GRADIENT, slot}

static const OpDescription descriptions[] = {
    [OP_EMBED] = {
        .name = "embed",
        .inputs = {PARAMETER("table", DIM_TABLE),
                   PARAMETER("position_table", DIM_POSITION_TABLE, PRESENT_MAYBE),
                   PARAMETER("chosen", DIM_CHOSEN, PRESENT_IF_SIZED)},
        .outputs = {ROWS("out", DIM_WIDTH)},
        .backward = {{OP_EMBED_BACKWARD, {D_OUT(0)}, 3, {0, 1, 2}}}},
    [OP_EMBED_BACKWARD] = {
        .name = "embed_backward", .inputs = {ROWS("dy", DIM_WIDTH)},
        .outputs = {GRADIENT("dtable", DIM_TABLE),
                    GRADIENT("dposition_table", DIM_POSITION_TABLE),
                    GRADIENT("dchosen", DIM_CHOSEN)}},

    [OP_LINEAR] = {
        .name = "linear", .flops = flops_linear, .find_fault = fault_of_linear,
        .addend = {true, 3}, .in_place = {true, 0, 3},
        .inputs = {ROWS("x", DIM_WIDTH), PARAMETER("weight", DIM_MATRIX),
                   PARAMETER("bias", DIM_BIAS, PRESENT_MAYBE),
                   ROWS("addend", DIM_ADDEND, PRESENT_IF_SIZED), ENDS},
        .outputs = {EITHER("out", DIM_TOTAL)},
        .backward = {{OP_LINEAR_WEIGHT_BACKWARD, {D_OUT(0), IN(0), [4] = IN(4)}, 2, {1, 2}},
                     {OP_LINEAR_BACKWARD, {D_OUT(0), IN(1), [4] = IN(4)}, 1, {0}}}},
    [OP_LINEAR_BACKWARD] = {
        .name = "linear_backward", .flops = flops_linear, .find_fault = fault_of_linear,
        .addend = {true, 2}, .in_place = {true, 0, 2},
        .inputs = {EITHER("dy", DIM_TOTAL), PARAMETER("weight", DIM_MATRIX),
                   ROWS("addend", DIM_WIDTH, PRESENT_MAYBE), [4] = ENDS},
        .outputs = {ROWS("dx", DIM_WIDTH)}},
    [OP_LINEAR_WEIGHT_BACKWARD] = {
        .name = "linear_weight_backward", .flops = flops_linear, .find_fault = fault_of_linear,
        .inputs = {EITHER("dy", DIM_TOTAL), ROWS("x", DIM_WIDTH, PRESENT_WITH_FIRST_OUTPUT),
                   [4] = ENDS},
        .outputs = {GRADIENT("dweight", DIM_MATRIX), GRADIENT("dbias", DIM_BIAS)}},

    [OP_NORM] = {
        .name = "norm", .in_place = {true, 1, 1},
        .inputs = {ROWS("x", DIM_WIDTH, PRESENT_MAYBE), FP32("residual", DIM_WIDTH, PRESENT_MAYBE),
                   PARAMETER("weight", DIM_WIDTH), PARAMETER("bias", DIM_WIDTH, PRESENT_MAYBE)},
        .outputs = {ROWS("out", DIM_WIDTH), FP32("sum", DIM_WIDTH), SAVED("statistics", DIM_TWO)},
        .backward = {{OP_NORM_BACKWARD, {D_OUT(0), D_OUT(1), OUT(1), OUT(2), IN(2)},
                      4, {0, 1, 2, 3}}}},
    [OP_NORM_BACKWARD] = {
        .name = "norm_backward", .in_place = {true, 1, 1},
        .inputs = {ROWS("dy", DIM_WIDTH), FP32("dsum", DIM_WIDTH, PRESENT_MAYBE),
                   FP32("sum", DIM_WIDTH), SAVED("statistics", DIM_TWO),
                   PARAMETER("weight", DIM_WIDTH)},
        .outputs = {ROWS("dx", DIM_WIDTH, PRESENT_MAYBE),
                    FP32("dresidual", DIM_WIDTH, PRESENT_MAYBE),
                    GRADIENT("dweight", DIM_WIDTH), GRADIENT("dbias", DIM_WIDTH)}},

    [OP_ACTIVATION] = {
        .name = "activation", .in_place = {true, 0, 0},
        .inputs = {ROWS("x", DIM_WIDTH)}, .outputs = {ROWS("out", DIM_WIDTH)},
        .backward = {{OP_ACTIVATION_BACKWARD, {D_OUT(0), IN(0)}, 1, {0}}}},
    [OP_ACTIVATION_BACKWARD] = {
        .name = "activation_backward", .in_place = {true, 0, 0},
        .inputs = {ROWS("dy", DIM_WIDTH), ROWS("x", DIM_WIDTH)},
        .outputs = {ROWS("dx", DIM_WIDTH)}},

    [OP_GLU] = {
        .name = "glu",
        .inputs = {ROWS("x", DIM_TWO_WIDTHS)}, .outputs = {ROWS("gated", DIM_WIDTH)},
        .backward = {{OP_GLU_BACKWARD, {D_OUT(0), IN(0)}, 1, {0}}}},
    [OP_GLU_BACKWARD] = {
        .name = "glu_backward", .in_place = {true, 0, 1},
        .inputs = {ROWS("dy", DIM_WIDTH), ROWS("x", DIM_TWO_WIDTHS)},
        .outputs = {ROWS("dx", DIM_TWO_WIDTHS)}},

    [OP_QK_NORM] = {
        .name = "qk_norm",
        .inputs = {ROWS("x", DIM_QKV), PARAMETER("query_weight", DIM_HEAD, PRESENT_MAYBE),
                   PARAMETER("key_weight", DIM_HEAD, PRESENT_MAYBE)},
        .outputs = {ROWS("normed", DIM_QKV)},
        .backward = {{OP_QK_NORM_BACKWARD, {D_OUT(0), IN(0), IN(1), IN(2)}, 3, {0, 1, 2}}}},
    [OP_QK_NORM_BACKWARD] = {
        .name = "qk_norm_backward",
        .inputs = {ROWS("dy", DIM_QKV), ROWS("x", DIM_QKV),
                   PARAMETER("query_weight", DIM_HEAD, PRESENT_MAYBE),
                   PARAMETER("key_weight", DIM_HEAD, PRESENT_MAYBE)},
        .outputs = {ROWS("dx", DIM_QKV, PRESENT_MAYBE), GRADIENT("dquery_weight", DIM_HEAD),
                    GRADIENT("dkey_weight", DIM_HEAD)}},

    [OP_ROPE] = {
        .name = "rope", .in_place = {true, 0, 0}, .find_fault = fault_of_rope,
        .inputs = {ROWS("x", DIM_QKV)}, .outputs = {ROWS("rotated", DIM_QKV)},
        .backward = {{OP_ROPE_BACKWARD, {D_OUT(0)}, 1, {0}}}},
    [OP_ROPE_BACKWARD] = {
        .name = "rope_backward", .in_place = {true, 0, 0}, .find_fault = fault_of_rope,
        .inputs = {ROWS("dy", DIM_QKV)}, .outputs = {ROWS("dx", DIM_QKV)}},

    [OP_ATTENTION] = {
        .name = "attention", .flops = flops_attention, .find_fault = fault_of_attention,
        .inputs = {ROWS("q", DIM_Q), ROWS("k", DIM_KV), ROWS("v", DIM_KV),
                   PARAMETER("sinks", DIM_HEADS, PRESENT_MAYBE)},
        .outputs = {ROWS("mixed", DIM_ALL_HEADS), SAVED("log_sums", DIM_HEADS)},
        .backward = {{OP_ATTENTION_BACKWARD,
                      {D_OUT(0), IN(0), IN(1), IN(2), OUT(0), OUT(1), IN(3)}, 4, {0, 1, 2, 3}}}},
    [OP_ATTENTION_BACKWARD] = {
        .name = "attention_backward", .flops = flops_attention_backward,
        .find_fault = fault_of_attention,
        .inputs = {ROWS("dy", DIM_ALL_HEADS), ROWS("q", DIM_Q), ROWS("k", DIM_KV),
                   ROWS("v", DIM_KV), ROWS("y", DIM_ALL_HEADS), SAVED("log_sums", DIM_HEADS),
                   PARAMETER("sinks", DIM_HEADS, PRESENT_MAYBE)},
        .outputs = {ROWS("dq", DIM_Q), ROWS("dk", DIM_KV), ROWS("dv", DIM_KV),
                    GRADIENT("dsinks", DIM_HEADS)}},

    [OP_HEAD_LOSS] = {
        .name = "head_loss", .flops = flops_head, .makes_gradients = true,
        .inputs = {ROWS("x", DIM_WIDTH), PARAMETER("weight", DIM_TABLE),
                   PARAMETER("chosen", DIM_CHOSEN, PRESENT_IF_SIZED)},
        .outputs = {SUMS("loss"),
                    ROWS("dx", DIM_WIDTH, PRESENT_MAYBE), GRADIENT("dweight", DIM_TABLE),
                    GRADIENT("dchosen", DIM_CHOSEN)}},
    [OP_HEAD_LOGITS] = {
        .name = "head_logits",
        .inputs = {ROWS("x", DIM_WIDTH), PARAMETER("weight", DIM_TABLE),
                   PARAMETER("chosen", DIM_CHOSEN, PRESENT_IF_SIZED)},
        .outputs = {{"logits", OPERAND_FIXED_FP32, DIM_LOGITS, .presence = PRESENT_ALWAYS}}},

    [OP_ADD] = {
        .name = "add", .in_place = {true, 0, 0}, .find_fault = fault_of_columns,
        .inputs = {EITHER("a", DIM_WIDTH, PRESENT_MAYBE), EITHER("b", DIM_OUT_WIDTH)},
        .outputs = {EITHER("total", DIM_WIDTH)},
        .addend = {true, 0}, .backward = {{OP_SCALE, {D_OUT(0)}, 1, {1}}}},
    [OP_SCALE] = {
        .name = "scale", .find_fault = fault_of_columns,
        .inputs = {EITHER("x", DIM_WIDTH)}, .outputs = {EITHER("scaled", DIM_OUT_WIDTH)},
        .backward = {{OP_ADD, {{FROM_NOWHERE, 0}, D_OUT(0)}, 1, {0}}}},

    [OP_DROPOUT] = {
        .name = "dropout", .in_place = {true, 0, 0},
        .inputs = {ROWS("x", DIM_WIDTH)}, .outputs = {ROWS("kept", DIM_WIDTH)},
        .backward = {{OP_DROPOUT, {D_OUT(0)}, 1, {0}}}},

    [OP_HEAD_VALUES] = {
        .name = "head_values", .flops = flops_head, .find_fault = fault_of_values,
        .inputs = {ROWS("x", DIM_WIDTH), PARAMETER("weight", DIM_TABLE),
                   PARAMETER("chosen", DIM_CHOSEN, PRESENT_IF_SIZED)},
        .outputs = {FP32("values", DIM_ONE)},
        .backward = {{OP_HEAD_VALUES_BACKWARD, {D_OUT(0), IN(0), IN(1), IN(2)}, 3, {0, 1, 2}}}},
    [OP_HEAD_VALUES_BACKWARD] = {
        .name = "head_values_backward", .flops = flops_head,
        .inputs = {FP32("dvalues", DIM_ONE), ROWS("x", DIM_WIDTH), PARAMETER("weight", DIM_TABLE),
                   PARAMETER("chosen", DIM_CHOSEN, PRESENT_IF_SIZED)},
        .outputs = {ROWS("dx", DIM_WIDTH, PRESENT_MAYBE), GRADIENT("dweight", DIM_TABLE),
                    GRADIENT("dchosen", DIM_CHOSEN)}},
    [OP_PAIR_LOSS] = {
        .name = "pair_loss", .makes_gradients = true,
        .inputs = {FP32("values", DIM_ONE)},
        .outputs = {SUMS("loss"), FP32("dvalues", DIM_ONE, PRESENT_MAYBE)}},

    [OP_CACHED_ATTENTION] = {
        .name = "cached_attention", .flops = flops_attention, .find_fault = fault_of_attention,
        .inputs = {ROWS("q", DIM_Q), ROWS("k", DIM_KV), ROWS("v", DIM_KV),
                   PARAMETER("sinks", DIM_HEADS, PRESENT_MAYBE)},
        .outputs = {ROWS("mixed", DIM_ALL_HEADS),
                    {"cache", OPERAND_STATE, DIM_CACHE, .presence = PRESENT_ALWAYS}}},

    [OP_RESIDUAL] = {
        .name = "residual", .in_place = {true, 1, 1},
        .inputs = {ROWS("x", DIM_WIDTH), FP32("residual", DIM_WIDTH, PRESENT_MAYBE),
                   PARAMETER("factor", DIM_ONE, PRESENT_MAYBE)},
        .outputs = {ROWS("out", DIM_WIDTH), FP32("sum", DIM_WIDTH)},
        .backward = {{OP_RESIDUAL_BACKWARD, {D_OUT(0), D_OUT(1), IN(2)}, 2, {0, 1}}}},
    [OP_RESIDUAL_BACKWARD] = {
        .name = "residual_backward", .in_place = {true, 1, 1},
        .inputs = {ROWS("dy", DIM_WIDTH, PRESENT_MAYBE), FP32("dsum", DIM_WIDTH, PRESENT_MAYBE),
                   PARAMETER("factor", DIM_ONE, PRESENT_MAYBE)},
        .outputs = {ROWS("dx", DIM_WIDTH, PRESENT_MAYBE),
                    FP32("dresidual", DIM_WIDTH, PRESENT_MAYBE)}},

    [OP_GROUP_QKV] = {
        .name = "group_qkv", .find_fault = fault_of_grouping,
        .inputs = {ROWS("x", DIM_QKV)}, .outputs = {ROWS("grouped", DIM_QKV)},
        .backward = {{OP_GROUP_QKV_BACKWARD, {D_OUT(0)}, 1, {0}}}},
    [OP_GROUP_QKV_BACKWARD] = {
        .name = "group_qkv_backward", .find_fault = fault_of_grouping,
        .inputs = {ROWS("dy", DIM_QKV)}, .outputs = {ROWS("dx", DIM_QKV)}},

    [OP_ROUTE] = {
        .name = "route", .find_fault = fault_of_routing,
        .inputs = {FP32("logits", DIM_EXPERTS)},
        .outputs = {FP32("weights", DIM_CHOICES), ROUTES, ENDS,
                    {"load", OPERAND_FIXED_INDICES, DIM_EXPERTS, .is_report = true}},
        .backward = {{OP_ROUTE_BACKWARD, {D_OUT(0), IN(0), OUT(1)}, 1, {0}}}},
    [OP_ROUTE_BACKWARD] = {
        .name = "route_backward", .find_fault = fault_of_routing,
        .inputs = {FP32("dweights", DIM_CHOICES), FP32("logits", DIM_EXPERTS), ROUTES},
        .outputs = {FP32("dlogits", DIM_EXPERTS)}},
    [OP_DISPATCH] = {
        .name = "dispatch",
        .inputs = {ROWS("x", DIM_WIDTH), ROUTES}, .outputs = {ROWS("sorted", DIM_CHOICE_ROWS)},
        .backward = {{OP_COMBINE, {D_OUT(0), IN(1)}, 1, {0}}}},
    [OP_COMBINE] = {
        .name = "combine",
        .inputs = {ROWS("sorted", DIM_CHOICE_ROWS), ROUTES,
                   FP32("weights", DIM_CHOICES, PRESENT_MAYBE),
                   ROWS("shared", DIM_WIDTH, PRESENT_MAYBE), ROWS("gate", DIM_ONE, PRESENT_MAYBE)},
        .outputs = {ROWS("combined", DIM_WIDTH)},
        .backward = {{OP_COMBINE_BACKWARD, {IN(0), IN(1), IN(2), IN(3), IN(4), D_OUT(0)},
                      4, {0, 2, 3, 4}}}},
    [OP_COMBINE_BACKWARD] = {
        .name = "combine_backward", .in_place = {true, 0, 0},
        .inputs = {ROWS("sorted", DIM_CHOICE_ROWS), ROUTES,
                   FP32("weights", DIM_CHOICES, PRESENT_MAYBE),
                   ROWS("shared", DIM_WIDTH, PRESENT_MAYBE), ROWS("gate", DIM_ONE, PRESENT_MAYBE),
                   ROWS("dy", DIM_WIDTH)},
        .outputs = {ROWS("dsorted", DIM_CHOICE_ROWS, PRESENT_MAYBE),
                    FP32("dweights", DIM_CHOICES, PRESENT_MAYBE),
                    ROWS("dshared", DIM_WIDTH, PRESENT_MAYBE),
                    ROWS("dgate", DIM_ONE, PRESENT_MAYBE)}},

    [OP_TALLY] = {
        .name = "tally", .addend = {true, 2},
        .inputs = {FP32("logits", DIM_EXPERTS),
                   {"load", OPERAND_FIXED_INDICES, .size = DIM_EXPERTS},
                   TALLY("earlier", PRESENT_MAYBE)},
        .outputs = {TALLY("tally", PRESENT_ALWAYS)},
        .backward = {{OP_TALLY_BACKWARD, {D_OUT(0), IN(0)}, 1, {0}}}},
    [OP_TALLY_BACKWARD] = {
        .name = "tally_backward",
        .inputs = {TALLY("dtally", PRESENT_ALWAYS), FP32("logits", DIM_EXPERTS)},
        .outputs = {FP32("dlogits", DIM_EXPERTS)}},
    [OP_BALANCE] = {
        .name = "balance", .makes_gradients = true, .find_fault = fault_of_routing,
        .inputs = {TALLY("tally", PRESENT_ALWAYS)},
        .outputs = {{"aux_loss", OPERAND_FIXED_FP32, DIM_ONE, .is_report = true},
                    TALLY("dtally", PRESENT_MAYBE)}},

    [OP_SPLIT_GATES] = {
        .name = "split_gates",
        .inputs = {ROWS("x", DIM_GATED_QKV)},
        .outputs = {ROWS("qkv", DIM_QKV), ROWS("gates", DIM_ALL_HEADS)},
        .backward = {{OP_SPLIT_GATES_BACKWARD, {D_OUT(0), D_OUT(1)}, 1, {0}}}},
    [OP_SPLIT_GATES_BACKWARD] = {
        .name = "split_gates_backward",
        .inputs = {ROWS("dqkv", DIM_QKV), ROWS("dgates", DIM_ALL_HEADS)},
        .outputs = {ROWS("dx", DIM_GATED_QKV)}},
    [OP_GATE] = {
        .name = "gate", .in_place = {true, 0, 0},
        .inputs = {ROWS("x", DIM_WIDTH), ROWS("gate", DIM_WIDTH)},
        .outputs = {ROWS("gated", DIM_WIDTH)},
        .backward = {{OP_GATE_BACKWARD, {IN(0), IN(1), D_OUT(0)}, 2, {0, 1}}}},
    [OP_GATE_BACKWARD] = {
        .name = "gate_backward", .in_place = {true, 0, 2},
        .inputs = {ROWS("x", DIM_WIDTH), ROWS("gate", DIM_WIDTH), ROWS("dy", DIM_WIDTH)},
        .outputs = {ROWS("dx", DIM_WIDTH, PRESENT_MAYBE), ROWS("dgate", DIM_WIDTH, PRESENT_MAYBE)}},

    [OP_CONVOLVE] = {
        .name = "convolve", .find_fault = fault_of_convolution,
        .inputs = {ROWS("x", DIM_WIDTH), PARAMETER("filters", DIM_FILTERS)},
        .outputs = {ROWS("convolved", DIM_WIDTH), STATE(DIM_HISTORY)},
        .backward = {{OP_CONVOLVE_BACKWARD, {IN(0), IN(1), D_OUT(0)}, 2, {0, 1}}}},
    [OP_CONVOLVE_BACKWARD] = {
        .name = "convolve_backward", .find_fault = fault_of_convolution,
        .inputs = {ROWS("x", DIM_WIDTH), PARAMETER("filters", DIM_FILTERS), ROWS("dy", DIM_WIDTH)},
        .outputs = {ROWS("dx", DIM_WIDTH), GRADIENT("dfilters", DIM_FILTERS)}},
    [OP_DELTA_RULE] = {
        .name = "delta_rule", .flops = flops_delta_rule, .find_fault = fault_of_delta_rule,
        .inputs = {ROWS("x", DIM_DELTA_QKV), ROWS("gates", DIM_DELTA_GATES),
                   PARAMETER("log_rates", DIM_HEADS), PARAMETER("biases", DIM_HEADS)},
        .outputs = {ROWS("mixed", DIM_DELTA_VALUES), STATE(DIM_DELTA_STATE)},
        .backward = {{OP_DELTA_RULE_BACKWARD, {IN(0), IN(1), IN(2), IN(3), D_OUT(0)},
                      4, {0, 1, 2, 3}}}},
    [OP_DELTA_RULE_BACKWARD] = {
        .name = "delta_rule_backward", .flops = flops_delta_rule_backward,
        .find_fault = fault_of_delta_rule,
        .inputs = {ROWS("x", DIM_DELTA_QKV), ROWS("gates", DIM_DELTA_GATES),
                   PARAMETER("log_rates", DIM_HEADS), PARAMETER("biases", DIM_HEADS),
                   ROWS("dy", DIM_DELTA_VALUES)},
        .outputs = {ROWS("dx", DIM_DELTA_QKV), ROWS("dgates", DIM_DELTA_GATES),
                    GRADIENT("dlog_rates", DIM_HEADS), GRADIENT("dbiases", DIM_HEADS)}},
};
// clang-format on

_Static_assert(COUNT_OF(descriptions) == OP_KIND_COUNT, "every op has a row");

const OpDescription *op_describe(OpKind kind) {
    return &descriptions[kind];
}

static TensorShape quantized_shape(const OpAttributes *attributes) {
    TensorShape shape = {0, ELEMENT_NF4, false};
    for (int32_t i = 0; i < NF4_MOST_PARTS; i++)
        shape.elements +=
            nf4_block_count(op_matrices(attributes) * attributes->nf4_rows[i] * attributes->width);
    return shape;
}

TensorShape operand_shape(const OperandRule *rule, const OpAttributes *attributes) {
    if (rule->form == OPERAND_PARAMETER && rule->size == DIM_MATRIX && op_is_quantized(attributes))
        return quantized_shape(attributes);
    int64_t width = attributes->width, head = attributes->head_size;
    int64_t stack = op_matrices(attributes), sequences = attributes->sequences;
    int64_t values = (int64_t)attributes->heads * attributes->value_size;
    bool separate = attributes->separate_qkv;
    const int64_t sizes[] = {
        [DIM_ONE] = 1,
        [DIM_TWO] = 2,
        [DIM_LOSS_SUMS] = LOSS_SUM_COUNT,
        [DIM_WIDTH] = width,
        [DIM_TWO_WIDTHS] = 2 * width,
        [DIM_OUT_WIDTH] = attributes->out_width,
        [DIM_BIAS] = attributes->total_width ? 0 : stack * attributes->out_width,
        [DIM_ADDEND] = attributes->total_width,
        [DIM_TOTAL] = op_total_width(attributes),
        [DIM_MATRIX] = stack * width * attributes->out_width,
        [DIM_LOGITS] = op_logit_rows(attributes) * attributes->vocabulary,
        [DIM_TABLE] = attributes->vocabulary * width,
        [DIM_POSITION_TABLE] = attributes->positions * width,
        [DIM_CHOSEN] = attributes->chosen_count * width,
        [DIM_HEADS] = attributes->heads,
        [DIM_HEAD] = head,
        [DIM_ALL_HEADS] = attributes->heads * head,
        [DIM_QKV] = op_qkv_width(attributes),
        [DIM_Q] = separate ? attributes->heads * head : op_qkv_width(attributes),
        [DIM_KV] = separate ? attributes->kv_heads * head : 0,
        [DIM_CACHE] = sequences * attributes->positions * 2 * attributes->kv_heads * head,
        [DIM_EXPERTS] = attributes->experts,
        [DIM_TALLY] = 2 * (int64_t)attributes->experts,
        [DIM_CHOICES] = attributes->choices,
        [DIM_ROUTES] = attributes->choices * (int64_t)(sizeof(Route) / sizeof(int32_t)),
        [DIM_CHOICE_ROWS] = attributes->choices * width,
        [DIM_GATED_QKV] = op_qkv_width(attributes) + attributes->heads * head,
        [DIM_FILTERS] = width * attributes->window,
        [DIM_HISTORY] = sequences * attributes->window * width,
        [DIM_DELTA_QKV] = op_delta_width(attributes),
        [DIM_DELTA_GATES] = 2 * (int64_t)attributes->heads,
        [DIM_DELTA_VALUES] = values,
        [DIM_DELTA_STATE] = sequences * head * values,
    };
    int64_t elements = sizes[rule->size], copied = op_copies(attributes) * elements;
    const TensorShape shapes[] = {
        [OPERAND_ACTIVATION] = {copied, ELEMENT_RUN, true},
        [OPERAND_FP32] = {elements, ELEMENT_FP32, true},
        [OPERAND_EITHER] = {copied, attributes->fp32 ? ELEMENT_FP32 : ELEMENT_RUN, true},
        [OPERAND_SAVED] = {elements, ELEMENT_FP32, true},
        [OPERAND_PARAMETER] = {elements, ELEMENT_RUN, false},
        [OPERAND_GRADIENT] = {elements, ELEMENT_FP32, false},
        [OPERAND_FIXED_FP32] = {elements, ELEMENT_FP32, false},
        [OPERAND_SUM] = {elements, ELEMENT_SUM, false},
        [OPERAND_STATE] = {elements, ELEMENT_RUN, false},
        [OPERAND_FP32_STATE] = {elements, ELEMENT_FP32, false},
        [OPERAND_INDICES] = {elements, ELEMENT_INT32, true},
        [OPERAND_FIXED_INDICES] = {elements, ELEMENT_INT32, false},
    };
    return shapes[rule->form];
}
