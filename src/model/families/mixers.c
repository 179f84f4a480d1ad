// Builds routed experts and the gated delta net.
#include "model/families/mixers.h"

#include "base/size.h"
#include "model/tuning.h"

static int32_t router(Builder *builder, const Experts *experts, int32_t x) {
    OpAttributes shape = {builder_width(builder, x), experts->count, .fp32 = true};
    builder_enter(builder, MODULE_PLAIN, "%s", experts->router);
    int32_t weight = layer_matrix(builder, experts->count, shape.width, experts->linear.init_std);
    ParameterSpec biases = {"bias", 0, experts->count,
                            .initial = {INITIAL_NORMAL, experts->linear.init_std}};
    int32_t bias = experts->linear.bias ? builder_parameter(builder, biases) : NONE;
    int32_t logits = BUILD_OP(builder, OP_LINEAR, shape, x, weight, bias);
    builder_leave(builder);
    return logits;
}

static int32_t expert_mlps(Builder *builder, const Experts *experts, int32_t sorted, int64_t width,
                           int32_t ends) {
    Routing routing = {experts->count, experts->choices, ends};
    OpAttributes glu = {experts->inner_width, .activation = experts->activation,
                        .copies = experts->choices};
    StackedNames down = {DOWN_STACK, experts->down_parts, ""};
    StackedNames gate_up = {GATE_UP_STACK, experts->gate_up_parts,
                            layer_stack_has_adapter(builder, down) ? INNER_ADAPTER "." : ""};
    sorted =
        layer_stacked_linear(builder, gate_up, sorted, 2 * glu.width, experts->linear, routing);
    sorted = BUILD_OP(builder, OP_GLU, glu, sorted);
    return layer_stacked_linear(builder, down, sorted, width, experts->linear, routing);
}

// A score head's loss has no auxiliary term in transformers.
static bool balances(const Builder *builder, const Experts *experts) {
    return experts->aux_weight > 0 && !objective_scores(builder->tuning->objective);
}

int32_t experts_build(Builder *builder, const Experts *experts, int32_t x, SharedExpert shared,
                      int32_t *tally) {
    OpAttributes routing = {.experts = experts->count,
                            .choices = experts->choices,
                            .renormalises = experts->renormalises};
    OpAttributes rows = {builder_width(builder, x), .choices = experts->choices};

    int32_t logits = router(builder, experts, x);
    int32_t weights = BUILD_OP(builder, OP_ROUTE, routing, logits);
    int32_t routes = builder_result(builder, 1), ends = builder_result(builder, 2);
    if (balances(builder, experts))
        *tally = BUILD_OP(builder, OP_TALLY, routing, logits, builder_result(builder, 3), *tally);

    builder_enter(builder, MODULE_PLAIN, EXPERTS);
    x = BUILD_OP(builder, OP_DISPATCH, rows, x, routes);
    x = expert_mlps(builder, experts, x, rows.width, ends);
    x = BUILD_OP(builder, OP_COMBINE, rows, x, routes, weights, shared.y, shared.gate);
    builder_leave(builder);
    return x;
}

void experts_balance(Builder *builder, const Experts *experts, int32_t tally) {
    OpAttributes loss = {
        .experts = experts->count, .choices = experts->choices, .scale = experts->aux_weight};
    if (tally != NONE)
        BUILD_OP(builder, OP_BALANCE, loss, tally);
}

static int32_t convolve(Builder *builder, const DeltaNet *net, int32_t x, float init_std) {
    OpAttributes shape = {builder_width(builder, x), .window = net->window};
    ParameterSpec filters = {"weight",    shape.width,
                             net->window, {INITIAL_NORMAL, init_std},
                             shape.width, .is_filters = true};
    builder_enter(builder, MODULE_PLAIN, "conv1d");
    x = BUILD_OP(builder, OP_CONVOLVE, shape, x, builder_parameter(builder, filters));
    builder_leave(builder);
    return x;
}

static int32_t precise_ones(Builder *builder, const char *name, int64_t width) {
    ParameterSpec ones = {name, 0, width, {INITIAL_CONSTANT, 1}, .is_precise = true};
    return builder_parameter(builder, ones);
}

// Its weight is plain, even where the model's other norms add one to theirs.
static int32_t gated_norm(Builder *builder, const DeltaNet *net, int32_t x, int32_t gate,
                          float epsilon) {
    OpAttributes each = {
        .heads = net->value_heads, .head_size = net->value_size, .epsilon = epsilon};
    OpAttributes silu = {op_qkv_width(&each), .activation = ACTIVATION_SILU};
    builder_enter(builder, MODULE_PLAIN, "norm");
    x = BUILD_OP(builder, OP_QK_NORM, each, x, precise_ones(builder, "weight", each.head_size));
    x = BUILD_OP(builder, OP_GATE, silu, x, gate);
    builder_leave(builder);
    return x;
}

int32_t delta_net_build(Builder *builder, const DeltaNet *net, int32_t x, float epsilon,
                        Linear linear) {
    OpAttributes rule = {.heads = net->value_heads,
                         .kv_heads = net->key_heads,
                         .head_size = net->key_size,
                         .value_size = net->value_size};
    Projection b_and_a[] = {{"in_proj_b", rule.heads}, {"in_proj_a", rule.heads}};
    ParameterSpec rates = {
        "A_log", 0, rule.heads, {INITIAL_LOGARITHM, 16}, .decays = true, .is_precise = true};
    int64_t width = builder_width(builder, x);

    int32_t qkv = layer_linear(builder, "in_proj_qkv", x, op_delta_width(&rule), linear);
    qkv = convolve(builder, net, qkv, linear.init_std);
    int32_t gates =
        layer_fused_linear(builder, "in_proj_ba", x, b_and_a, COUNT_OF(b_and_a), linear);
    int32_t log_rates = builder_parameter(builder, rates);
    int32_t biases = precise_ones(builder, "dt_bias", rule.heads);
    int32_t y = BUILD_OP(builder, OP_DELTA_RULE, rule, qkv, gates, log_rates, biases);
    int32_t z = layer_linear(builder, "in_proj_z", x, builder_width(builder, y), linear);
    return layer_linear(builder, "out_proj", gated_norm(builder, net, y, z, epsilon), width,
                        linear);
}
