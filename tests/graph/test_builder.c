// The builder refuses an op whose operands are not those of the op table, and says which is wrong.
#include "base/size.h"
#include "graph/builder.h"
#include "support/check.h"

#include <stdio.h>

static Error error;

// No two of the sizes that these give are equal.
static const OpAttributes ATTRIBUTES = {.width = 7,
                                        .out_width = 5,
                                        .vocabulary = 11,
                                        .positions = 13,
                                        .heads = 6,
                                        .kv_heads = 3,
                                        .head_size = 4,
                                        .scale = 1,
                                        .sequences = 2,
                                        .window = 3,
                                        .value_size = 9,
                                        .choices = 3,
                                        .separate_qkv = true};

typedef struct {
    const char *name;
    TensorShape shape;
    bool optional;
} Expected;

// clang-format off
#define ROWS(name, elements) {name, {elements, ELEMENT_RUN, true}, false}
#define FP32(name, elements) {name, {elements, ELEMENT_FP32, true}, false}
#define PARAMETER(name, elements) {name, {elements, ELEMENT_RUN, false}, false}
#define MAYBE_ROWS(name, elements) {name, {elements, ELEMENT_RUN, true}, true}
#define MAYBE_FP32(name, elements) {name, {elements, ELEMENT_FP32, true}, true}
#define MAYBE_PARAMETER(name, elements) {name, {elements, ELEMENT_RUN, false}, true}
#define INDICES(name, elements) {name, {elements, ELEMENT_INT32, true}, false}
#define COUNTS(name) {name, {17, ELEMENT_INT32, false}, false}
#define FIXED_FP32(name, elements) {name, {elements, ELEMENT_FP32, false}, false}
#define GRADIENT(name, elements) {name, {elements, ELEMENT_FP32, false}, true}

// What the kernels read and write, given ATTRIBUTES. It is written apart from the op table.
static const struct {
    Expected inputs[OP_MAX_INPUTS], outputs[OP_MAX_OUTPUTS];
} OPERANDS[] = {
    [OP_EMBED] = {{PARAMETER("table", 77), MAYBE_PARAMETER("position_table", 91)}, {ROWS("out", 7)}},
    [OP_EMBED_BACKWARD] = {{ROWS("dy", 7)}, {GRADIENT("dtable", 77), GRADIENT("dposition_table", 91)}},
    [OP_LINEAR] = {{ROWS("x", 7), PARAMETER("weight", 35), MAYBE_PARAMETER("bias", 5)},
                   {ROWS("out", 5)}},
    [OP_LINEAR_BACKWARD] = {{ROWS("dy", 5), PARAMETER("weight", 35), MAYBE_ROWS("addend", 7)}, {ROWS("dx", 7)}},
    [OP_LINEAR_WEIGHT_BACKWARD] = {{ROWS("dy", 5), MAYBE_ROWS("x", 7)},
                                   {GRADIENT("dweight", 35), GRADIENT("dbias", 5)}},
    [OP_NORM] = {{MAYBE_ROWS("x", 7), MAYBE_FP32("residual", 7), PARAMETER("weight", 7),
                  MAYBE_PARAMETER("bias", 7)},
                 {ROWS("out", 7), FP32("sum", 7), FP32("statistics", 2)}},
    [OP_NORM_BACKWARD] = {{ROWS("dy", 7), MAYBE_FP32("dsum", 7), FP32("sum", 7),
                           FP32("statistics", 2), PARAMETER("weight", 7)},
                          {MAYBE_ROWS("dx", 7), MAYBE_FP32("dresidual", 7), GRADIENT("dweight", 7),
                           GRADIENT("dbias", 7)}},
    [OP_ACTIVATION] = {{ROWS("x", 7)}, {ROWS("out", 7)}},
    [OP_ACTIVATION_BACKWARD] = {{ROWS("dy", 7), ROWS("x", 7)}, {ROWS("dx", 7)}},
    [OP_GLU] = {{ROWS("x", 14)}, {ROWS("gated", 7)}},
    [OP_GLU_BACKWARD] = {{ROWS("dy", 7), ROWS("x", 14)}, {ROWS("dx", 14)}},
    [OP_QK_NORM] = {{ROWS("x", 48), MAYBE_PARAMETER("query_weight", 4),
                     MAYBE_PARAMETER("key_weight", 4)},
                    {ROWS("normed", 48)}},
    [OP_QK_NORM_BACKWARD] = {{ROWS("dy", 48), ROWS("x", 48), MAYBE_PARAMETER("query_weight", 4),
                              MAYBE_PARAMETER("key_weight", 4)},
                             {MAYBE_ROWS("dx", 48), GRADIENT("dquery_weight", 4),
                              GRADIENT("dkey_weight", 4)}},
    [OP_ROPE] = {{ROWS("x", 48)}, {ROWS("rotated", 48)}},
    [OP_ROPE_BACKWARD] = {{ROWS("dy", 48)}, {ROWS("dx", 48)}},
    [OP_ATTENTION] = {{ROWS("q", 24), ROWS("k", 12), ROWS("v", 12), MAYBE_PARAMETER("sinks", 6)},
                      {ROWS("mixed", 24), FP32("log_sums", 6)}},
    [OP_ATTENTION_BACKWARD] = {{ROWS("dy", 24), ROWS("q", 24), ROWS("k", 12), ROWS("v", 12),
                                ROWS("y", 24), FP32("log_sums", 6), MAYBE_PARAMETER("sinks", 6)},
                               {ROWS("dq", 24), ROWS("dk", 12), ROWS("dv", 12),
                                GRADIENT("dsinks", 6)}},
    [OP_HEAD_LOSS] = {{ROWS("x", 7), PARAMETER("weight", 77)},
                      {{"loss", {3, ELEMENT_SUM, false}, false}, MAYBE_ROWS("dx", 7),
                       GRADIENT("dweight", 77)}},
    [OP_HEAD_LOGITS] = {{ROWS("x", 7), PARAMETER("weight", 77)},
                        {{"logits", {22, ELEMENT_FP32, false}, false}}},
    [OP_ADD] = {{MAYBE_ROWS("a", 7), ROWS("b", 5)}, {ROWS("total", 7)}},
    [OP_SCALE] = {{ROWS("x", 7)}, {ROWS("scaled", 5)}},
    [OP_DROPOUT] = {{ROWS("x", 7)}, {ROWS("kept", 7)}},
    [OP_HEAD_VALUES] = {{ROWS("x", 7), PARAMETER("weight", 77)}, {FP32("values", 1)}},
    [OP_HEAD_VALUES_BACKWARD] = {{FP32("dvalues", 1), ROWS("x", 7), PARAMETER("weight", 77)},
                                 {MAYBE_ROWS("dx", 7), GRADIENT("dweight", 77)}},
    [OP_PAIR_LOSS] = {{FP32("values", 1)},
                      {{"loss", {3, ELEMENT_SUM, false}, false}, MAYBE_FP32("dvalues", 1)}},
    [OP_CACHED_ATTENTION] = {{ROWS("q", 24), ROWS("k", 12), ROWS("v", 12),
                              MAYBE_PARAMETER("sinks", 6)},
                             {ROWS("mixed", 24), PARAMETER("cache", 624)}},
    [OP_RESIDUAL] = {{ROWS("x", 7), MAYBE_FP32("residual", 7), MAYBE_PARAMETER("factor", 1)},
                     {ROWS("out", 7), FP32("sum", 7)}},
    [OP_RESIDUAL_BACKWARD] = {{MAYBE_ROWS("dy", 7), MAYBE_FP32("dsum", 7),
                               MAYBE_PARAMETER("factor", 1)},
                              {MAYBE_ROWS("dx", 7), MAYBE_FP32("dresidual", 7)}},
    [OP_GROUP_QKV] = {{ROWS("x", 72)}, {ROWS("grouped", 72)}},
    [OP_GROUP_QKV_BACKWARD] = {{ROWS("dy", 72)}, {ROWS("dx", 72)}},
    [OP_ROUTE] = {{FP32("logits", 17)},
                  {FP32("weights", 3), INDICES("routes", 6), COUNTS("ends"), COUNTS("load")}},
    [OP_ROUTE_BACKWARD] = {{FP32("dweights", 3), FP32("logits", 17), INDICES("routes", 6)},
                           {FP32("dlogits", 17)}},
    [OP_DISPATCH] = {{ROWS("x", 7), INDICES("routes", 6)}, {ROWS("sorted", 21)}},
    [OP_COMBINE] = {{ROWS("sorted", 21), INDICES("routes", 6), MAYBE_FP32("weights", 3),
                     MAYBE_ROWS("shared", 7), MAYBE_ROWS("gate", 1)},
                    {ROWS("combined", 7)}},
    [OP_COMBINE_BACKWARD] = {{ROWS("sorted", 21), INDICES("routes", 6), MAYBE_FP32("weights", 3),
                              MAYBE_ROWS("shared", 7), MAYBE_ROWS("gate", 1), ROWS("dy", 7)},
                             {MAYBE_ROWS("dsorted", 21), MAYBE_FP32("dweights", 3),
                              MAYBE_ROWS("dshared", 7), MAYBE_ROWS("dgate", 1)}},
    [OP_TALLY] = {{FP32("logits", 17), COUNTS("load"), GRADIENT("earlier", 34)},
                  {FIXED_FP32("tally", 34)}},
    [OP_TALLY_BACKWARD] = {{FIXED_FP32("dtally", 34), FP32("logits", 17)}, {FP32("dlogits", 17)}},
    [OP_BALANCE] = {{FIXED_FP32("tally", 34)}, {FIXED_FP32("aux_loss", 1), GRADIENT("dtally", 34)}},
    [OP_SPLIT_GATES] = {{ROWS("x", 72)}, {ROWS("qkv", 48), ROWS("gates", 24)}},
    [OP_SPLIT_GATES_BACKWARD] = {{ROWS("dqkv", 48), ROWS("dgates", 24)}, {ROWS("dx", 72)}},
    [OP_GATE] = {{ROWS("x", 7), ROWS("gate", 7)}, {ROWS("gated", 7)}},
    [OP_GATE_BACKWARD] = {{ROWS("x", 7), ROWS("gate", 7), ROWS("dy", 7)},
                          {MAYBE_ROWS("dx", 7), MAYBE_ROWS("dgate", 7)}},
    [OP_CONVOLVE] = {{ROWS("x", 7), PARAMETER("filters", 21)},
                     {ROWS("convolved", 7), FIXED_FP32("state", 42)}},
    [OP_CONVOLVE_BACKWARD] = {{ROWS("x", 7), PARAMETER("filters", 21), ROWS("dy", 7)},
                              {ROWS("dx", 7), GRADIENT("dfilters", 21)}},
    [OP_DELTA_RULE] = {{ROWS("x", 78), ROWS("gates", 12), PARAMETER("log_rates", 6),
                        PARAMETER("biases", 6)},
                       {ROWS("mixed", 54), FIXED_FP32("state", 432)}},
    [OP_DELTA_RULE_BACKWARD] = {{ROWS("x", 78), ROWS("gates", 12), PARAMETER("log_rates", 6),
                                 PARAMETER("biases", 6), ROWS("dy", 54)},
                                {ROWS("dx", 78), ROWS("dgates", 12), GRADIENT("dlog_rates", 6),
                                 GRADIENT("dbiases", 6)}},
};
// clang-format on

_Static_assert(COUNT_OF(OPERANDS) == OP_KIND_COUNT, "every op is tested");

// One op in the module "model.layer". An input without elements is absent.
typedef struct {
    OpKind kind;
    OpAttributes attributes;
    TensorShape inputs[OP_MAX_INPUTS + 1];
    int32_t input_count;
} Attempt;

static Attempt right_attempt(OpKind kind) {
    Attempt attempt = {.kind = kind, .attributes = ATTRIBUTES};
    if (kind == OP_GROUP_QKV || kind == OP_GROUP_QKV_BACKWARD)
        attempt.attributes.kv_heads = ATTRIBUTES.heads;
    if (kind >= OP_ROUTE && kind <= OP_BALANCE)
        attempt.attributes.experts = 17;
    while (OPERANDS[kind].inputs[attempt.input_count].name) {
        attempt.inputs[attempt.input_count] = OPERANDS[kind].inputs[attempt.input_count].shape;
        attempt.input_count++;
    }
    return attempt;
}

static int32_t declare(Builder *builder, TensorShape shape) {
    if (shape.elements == 0)
        return NONE;
    if (shape.per_token || shape.type != ELEMENT_RUN)
        return builder_input(builder, "given", shape);
    return builder_parameter(builder, (ParameterSpec){.name = "given", .columns = shape.elements});
}

static Builder start(const Attempt *attempt, Graph *graph) {
    Builder builder = builder_start(graph, &error);
    builder_enter(&builder, MODULE_BLOCK, "model.layer");
    int32_t inputs[OP_MAX_INPUTS + 1];
    for (int32_t slot = 0; slot < attempt->input_count; slot++)
        inputs[slot] = declare(&builder, attempt->inputs[slot]);
    builder_op(&builder, attempt->kind, attempt->attributes, inputs, attempt->input_count);
    return builder;
}

static Status build(const Attempt *attempt) {
    Graph graph;
    Builder builder = start(attempt, &graph);
    TRY(builder_finish(&builder));
    graph_free(&graph);
    return STATUS_OK;
}

static void expect_refusal(Status status, OpKind kind, const char *format, ...) PRINTF_LIKE(3);

static void expect_refusal(Status status, OpKind kind, const char *format, ...) {
    char words[256];
    int used = snprintf(words, sizeof words, "the %s op in model.layer: ", op_describe(kind)->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(words + used, sizeof words - (size_t)used, format, arguments);
    va_end(arguments);
    assert_fails(status, STATUS_FAILED, words);
}

enum { WRONG_SHAPES = 6 };

// Too wide, too narrow, per token or not, and each of the three other types.
static TensorShape wrong_shape(TensorShape shape, int32_t way) {
    if (way < 2)
        shape.elements += way == 0 || shape.elements == 1 ? 1 : -1;
    else if (way == 2)
        shape.per_token = !shape.per_token;
    else
        shape.type = (ElementType)(((int32_t)shape.type + way - 2) % (ELEMENT_SUM + 1));
    return shape;
}

static void every_op_takes_its_inputs_and_makes_the_outputs_that_it_always_has(void **state) {
    (void)state;
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        Graph graph;
        Attempt attempt = right_attempt(kind);
        Builder builder = start(&attempt, &graph);
        assert_ok(builder_finish(&builder));
        for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
            const Expected *expected = &OPERANDS[kind].outputs[slot];
            int32_t output = graph.ops.items[0].outputs[slot];
            assert_int_equal(output != NONE, expected->name && !expected->optional);
            if (output == NONE)
                continue;
            TensorShape shape = graph.tensors.items[output].shape;
            assert_int_equal(shape.elements, expected->shape.elements);
            assert_int_equal(shape.type, expected->shape.type);
            assert_int_equal(shape.per_token, expected->shape.per_token);
        }
        graph_free(&graph);
    }
}

static void an_input_of_the_wrong_width_type_or_size_is_refused(void **state) {
    (void)state;
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        for (int32_t slot = 0; slot < right_attempt(kind).input_count; slot++) {
            for (int32_t way = 0; way < WRONG_SHAPES; way++) {
                Attempt attempt = right_attempt(kind);
                attempt.inputs[slot] = wrong_shape(attempt.inputs[slot], way);
                expect_refusal(build(&attempt), kind, "its input `%s` must have",
                               OPERANDS[kind].inputs[slot].name);
            }
        }
    }
}

static void a_refusal_gives_both_shapes(void **state) {
    (void)state;
    Attempt attempt = right_attempt(OP_LINEAR);
    attempt.inputs[1] = (TensorShape){36, ELEMENT_RUN, false};
    expect_refusal(build(&attempt), OP_LINEAR,
                   "its input `weight` must have 35 elements in all in the run's precision, but "
                   "model.layer.given has 36 elements in all in the run's precision");
    attempt.inputs[0].type = ELEMENT_INT32;
    expect_refusal(build(&attempt), OP_LINEAR,
                   "its input `x` must have 7 elements a token in the run's precision, but given "
                   "has 7 elements a token in int32");
}

static void only_optional_inputs_may_be_missing(void **state) {
    (void)state;
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        for (int32_t slot = 0; slot < right_attempt(kind).input_count; slot++) {
            const Expected *expected = &OPERANDS[kind].inputs[slot];
            Attempt attempt = right_attempt(kind);
            attempt.inputs[slot].elements = 0;
            attempt.input_count -= slot == attempt.input_count - 1; // the last is left off
            if (expected->optional)
                assert_ok(build(&attempt));
            else
                expect_refusal(build(&attempt), kind, "its input `%s` is missing", expected->name);
        }
    }
}

static void one_input_too_many_is_refused_in_any_slot(void **state) {
    (void)state;
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        for (int32_t slot = right_attempt(kind).input_count; slot <= OP_MAX_INPUTS; slot++) {
            Attempt attempt = right_attempt(kind);
            attempt.inputs[slot] = attempt.inputs[0];
            attempt.input_count = slot + 1;
            expect_refusal(build(&attempt), kind, "its input %d is one too many", slot + 1);
        }
    }
}

// The builder makes outputs itself, but the backward pass is checked with its outputs in place.
static void wrong_missing_and_extra_outputs_are_refused(void **state) {
    (void)state;
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        Graph graph;
        Attempt attempt = right_attempt(kind);
        Builder builder = start(&attempt, &graph);
        for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
            const Expected *expected = &OPERANDS[kind].outputs[slot];
            Op op = graph.ops.items[0];
            if (!expected->name) {
                op.outputs[slot] = 0;
                expect_refusal(graph_check_op(&graph, &op, &error), kind,
                               "its output %d is one too many", slot + 1);
                continue;
            }
            op.outputs[slot] = declare(&builder, expected->shape);
            if (strcmp(expected->name, "cache") == 0 || strcmp(expected->name, "state") == 0) {
                expect_refusal(graph_check_op(&graph, &op, &error), kind,
                               "its output `%s` and %s must both be state", expected->name,
                               graph.tensors.items[op.outputs[slot]].name);
                graph.tensors.items[op.outputs[slot]].role = TENSOR_STATE;
            }
            assert_ok(graph_check_op(&graph, &op, &error));
            for (int32_t way = 0; way < WRONG_SHAPES; way++) {
                op.outputs[slot] = declare(&builder, wrong_shape(expected->shape, way));
                expect_refusal(graph_check_op(&graph, &op, &error), kind,
                               "its output `%s` must have", expected->name);
            }
            op.outputs[slot] = NONE;
            if (!expected->optional)
                expect_refusal(graph_check_op(&graph, &op, &error), kind,
                               "its output `%s` is missing", expected->name);
        }
        graph_free(&graph);
    }
}

static void a_weights_gradient_needs_the_layers_input(void **state) {
    (void)state;
    Graph graph;
    Attempt attempt = right_attempt(OP_LINEAR_WEIGHT_BACKWARD);
    attempt.input_count = 1;
    Builder builder = start(&attempt, &graph);
    Op op = graph.ops.items[0];
    op.outputs[0] = declare(&builder, OPERANDS[op.kind].outputs[0].shape);
    expect_refusal(graph_check_op(&graph, &op, &error), op.kind, "its input `x` is missing");
    graph_free(&graph);
}

static void fused_attention_takes_one_tensor_of_all_three_widths(void **state) {
    (void)state;
    Attempt attempt = right_attempt(OP_ATTENTION);
    attempt.attributes.separate_qkv = false;
    expect_refusal(build(&attempt), OP_ATTENTION, "its input `q` must have 48 elements");
    attempt.inputs[0].elements = 48;
    expect_refusal(build(&attempt), OP_ATTENTION, "its input `k` must have 0 elements");
    attempt.input_count = 1;
    assert_ok(build(&attempt));
}

static void only_adding_scaling_and_a_layers_output_may_be_in_fp32(void **state) {
    (void)state;
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        Attempt attempt = right_attempt(kind);
        attempt.attributes.fp32 = true;
        if (kind == OP_ADD || kind == OP_SCALE) {
            assert_fails(build(&attempt), STATUS_FAILED, "a token in fp32, but");
            attempt.inputs[0].type = attempt.inputs[1].type = ELEMENT_FP32;
        }
        if (kind == OP_LINEAR_BACKWARD || kind == OP_LINEAR_WEIGHT_BACKWARD) {
            assert_fails(build(&attempt), STATUS_FAILED, "a token in fp32, but");
            attempt.inputs[0].type = ELEMENT_FP32;
        }
        assert_ok(build(&attempt));
    }
}

static void attributes_that_kernels_cannot_follow_are_refused(void **state) {
    (void)state;
    for (OpKind kind = OP_ADD; kind <= OP_SCALE; kind++) {
        Attempt attempt = right_attempt(kind);
        attempt.attributes.column = 2;
        assert_ok(build(&attempt));
        for (attempt.attributes.column = -1; attempt.attributes.column <= 3;
             attempt.attributes.column += 4)
            expect_refusal(build(&attempt), kind, "its `out_width` columns");
    }
    Attempt rope = right_attempt(OP_ROPE);
    rope.attributes.head_size = 3;
    rope.inputs[0].elements = 36;
    expect_refusal(build(&rope), OP_ROPE, "the rotated part of `head_size` must be even");
    rope = right_attempt(OP_ROPE);
    rope.attributes.rope.unrotated = -2;
    expect_refusal(build(&rope), OP_ROPE, "the rotated part of `head_size`");
    rope.attributes.rope = (Rope){.kind = ROPE_LONG, .original_length = 4};
    expect_refusal(build(&rope), OP_ROPE, "its RoPE needs `divisors`");
    Attempt attention = right_attempt(OP_ATTENTION);
    attention.attributes.kv_heads = 4;
    attention.inputs[1].elements = attention.inputs[2].elements = 16;
    expect_refusal(build(&attention), OP_ATTENTION, "`kv_heads` must divide `heads`");
    attention = right_attempt(OP_ATTENTION);
    attention.attributes.scale = 0;
    expect_refusal(build(&attention), OP_ATTENTION, "`scale` must be positive");
    Attempt empty = {.kind = OP_ACTIVATION};
    expect_refusal(build(&empty), OP_ACTIVATION, "its attributes give its input `x` no size");
}

static void a_linear_op_with_a_total_width_takes_an_addend_in_place_of_a_bias(void **state) {
    (void)state;
    Attempt attempt = right_attempt(OP_LINEAR);
    attempt.attributes.total_width = 9;
    expect_refusal(build(&attempt), OP_LINEAR, "its input `bias` must have 0 elements");
    attempt.inputs[2].elements = 0;
    expect_refusal(build(&attempt), OP_LINEAR, "its input `addend` is missing");
    attempt.inputs[attempt.input_count++] = (TensorShape){9, ELEMENT_RUN, true};
    attempt.attributes.column = 4;
    assert_ok(build(&attempt));
    attempt.attributes.column = 5;
    expect_refusal(build(&attempt), OP_LINEAR, "its `out_width` columns");
}

static void a_negative_count_is_refused_even_if_the_widths_add_up(void **state) {
    (void)state;
    Attempt attempts[] = {right_attempt(OP_ROPE), right_attempt(OP_QK_NORM),
                          right_attempt(OP_ATTENTION)};
    attempts[0].attributes.heads = 14;
    attempts[0].attributes.kv_heads = -1;
    attempts[1].attributes.heads = -2;
    attempts[1].attributes.kv_heads = 7;
    attempts[2].attributes.window = -1;
    for (int32_t i = 0; i < COUNT_OF(attempts); i++)
        expect_refusal(build(&attempts[i]), attempts[i].kind, "`heads`, `kv_heads` and `window`");
}

static Status build_with_matrix(OpKind kind, bool inputs_first, int64_t rows, int64_t columns) {
    Graph graph;
    Builder builder = builder_start(&graph, &error);
    OpAttributes attributes = ATTRIBUTES;
    attributes.inputs_first = inputs_first;
    int32_t x = declare(&builder, OPERANDS[kind].inputs[0].shape);
    int32_t weight =
        builder_parameter(&builder, (ParameterSpec){.name = "w", .rows = rows, .columns = columns});
    BUILD_OP(&builder, kind, attributes, x, weight);
    TRY(builder_finish(&builder));
    graph_free(&graph);
    return STATUS_OK;
}

static void a_transposed_matrix_is_refused(void **state) {
    (void)state;
    const char *words = "its input `weight` has rows of the wrong length in w";
    assert_ok(build_with_matrix(OP_LINEAR, false, 5, 7));
    assert_ok(build_with_matrix(OP_LINEAR, true, 7, 5));
    assert_ok(build_with_matrix(OP_HEAD_LOSS, false, 11, 7));
    assert_fails(build_with_matrix(OP_LINEAR, false, 7, 5), STATUS_FAILED, words);
    assert_fails(build_with_matrix(OP_LINEAR, true, 5, 7), STATUS_FAILED, words);
    assert_fails(build_with_matrix(OP_HEAD_LOSS, false, 7, 11), STATUS_FAILED, words);
}

static void a_parameter_or_an_input_without_a_size_is_refused(void **state) {
    (void)state;
    assert_fails(build_with_matrix(OP_LINEAR, false, -5, -7), STATUS_FAILED, "w has no size");
    assert_fails(build_with_matrix(OP_LINEAR, false, -5, 7), STATUS_FAILED, "w has no size");
    assert_fails(build_with_matrix(OP_LINEAR, false, 5, 0), STATUS_FAILED, "w has no size");
    for (int64_t elements = -1; elements <= 0; elements++) {
        Graph graph;
        Builder builder = builder_start(&graph, &error);
        builder_input(&builder, "given", (TensorShape){elements, ELEMENT_RUN, true});
        assert_fails(builder_finish(&builder), STATUS_FAILED, "given has no size");
    }
}

static void a_parameter_read_twice_and_a_number_that_is_no_tensor_are_refused(void **state) {
    (void)state;
    Graph graph;
    Attempt attempt = right_attempt(OP_NORM);
    start(&attempt, &graph);
    Op op = graph.ops.items[0];
    op.inputs[3] = op.inputs[2];
    expect_refusal(graph_check_op(&graph, &op, &error), OP_NORM, "its input `bias` repeats");
    op.inputs[0] = graph.tensors.count;
    expect_refusal(graph_check_op(&graph, &op, &error), OP_NORM, "its input `x` is no tensor");
    graph_free(&graph);
}

static void an_output_is_an_ops_and_is_declared_once(void **state) {
    (void)state;
    Attempt attempt = right_attempt(OP_NORM);
    for (int32_t way = 0; way < 4; way++) {
        Graph graph;
        Builder builder = start(&attempt, &graph);
        Op op = graph.ops.items[0];
        builder_output(&builder, "first", op.outputs[0]);
        assert_int_equal(graph_find(&graph, TENSOR_OUTPUT, "first"), op.outputs[0]);
        const int32_t tensors[] = {op.outputs[1], op.outputs[0], op.inputs[0], NONE};
        builder_output(&builder, way == 0 ? "first" : "second", tensors[way]);
        assert_fails(builder_finish(&builder), STATUS_FAILED,
                     "must be an op's, and be declared once");
    }
}

static void a_tensors_bytes_follow_its_type_and_whether_it_is_per_token(void **state) {
    (void)state;
    assert_int_equal(tensor_bytes((TensorShape){5, ELEMENT_RUN, true}, TYPE_BF16, 3), 30);
    assert_int_equal(tensor_bytes((TensorShape){5, ELEMENT_RUN, false}, TYPE_FP32, 3), 20);
    assert_int_equal(tensor_bytes((TensorShape){5, ELEMENT_FP32, true}, TYPE_FP16, 3), 60);
    assert_int_equal(tensor_bytes((TensorShape){5, ELEMENT_INT32, false}, TYPE_BF16, 3), 20);
    assert_int_equal(tensor_bytes((TensorShape){1, ELEMENT_SUM, false}, TYPE_BF16, 3),
                     sizeof(ExactSum));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_op_takes_its_inputs_and_makes_the_outputs_that_it_always_has),
        cmocka_unit_test(an_input_of_the_wrong_width_type_or_size_is_refused),
        cmocka_unit_test(a_refusal_gives_both_shapes),
        cmocka_unit_test(only_optional_inputs_may_be_missing),
        cmocka_unit_test(one_input_too_many_is_refused_in_any_slot),
        cmocka_unit_test(wrong_missing_and_extra_outputs_are_refused),
        cmocka_unit_test(a_weights_gradient_needs_the_layers_input),
        cmocka_unit_test(fused_attention_takes_one_tensor_of_all_three_widths),
        cmocka_unit_test(only_adding_scaling_and_a_layers_output_may_be_in_fp32),
        cmocka_unit_test(attributes_that_kernels_cannot_follow_are_refused),
        cmocka_unit_test(a_linear_op_with_a_total_width_takes_an_addend_in_place_of_a_bias),
        cmocka_unit_test(a_negative_count_is_refused_even_if_the_widths_add_up),
        cmocka_unit_test(a_transposed_matrix_is_refused),
        cmocka_unit_test(a_parameter_or_an_input_without_a_size_is_refused),
        cmocka_unit_test(a_parameter_read_twice_and_a_number_that_is_no_tensor_are_refused),
        cmocka_unit_test(an_output_is_an_ops_and_is_declared_once),
        cmocka_unit_test(a_tensors_bytes_follow_its_type_and_whether_it_is_per_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
