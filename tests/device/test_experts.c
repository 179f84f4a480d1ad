// The ops of routed experts, and the gates and sinks of their families, against the reference.
#include "base/size.h"
#include "support/check.h"
#include "support/op_cases.h"

static void routers_match(void **state) {
    const int32_t shapes[][3] = {{2, 1, 3}, {7, 3, 19}, {5, 5, 9}, {40, 4, 300}};
    for (int32_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        const int32_t *shape = shapes[i / 2];
        OpAttributes router = {.experts = shape[0], .choices = shape[1], .renormalises = i % 2};
        OpCase op = packed(OP_ROUTE, 2, shape[2], router);
        op.spread = 3;
        if (shape[1] > 1 || !router.renormalises) // or the gradient is only rounding
            check_both_ways(state, op, 1);
    }
}

static void a_routers_layer_gives_fp32(void **state) {
    check_both_ways(state, whole(OP_LINEAR, 3, 7, (OpAttributes){37, 5, .fp32 = true}), 4);
    check_both_ways(state, whole(OP_LINEAR, 1, 40, (OpAttributes){64, 16, .fp32 = true}), 2);
    Rigs *all = *state;
    check_op(all->rigs, all->count,
             continued(OP_LINEAR, 2, 3, (OpAttributes){64, 9, .fp32 = true}));
}

static void tokens_go_to_their_rows_and_back(void **state) {
    for (int32_t width = 21; width < 400; width = 13 * width + 7) {
        OpAttributes rows = {width, .choices = 3};
        check_both_ways(state, whole(OP_DISPATCH, 2, 9, rows), 2);
        check_both_ways(state, whole(OP_COMBINE, 2, 9, rows), 6);
    }
}

// With few busy experts, the others' gradients must be cleared, or kept if they accumulate.
static void each_expert_multiplies_its_own_rows(void **state) {
    for (int32_t i = 0; i < 8; i++) {
        OpAttributes stack = {i & 1 ? 37 : 32, i & 1 ? 19 : 48, .inputs_first = i & 2, .experts = 6,
                              .copies = 2};
        OpCase op = whole(OP_LINEAR, 2, 13, stack);
        op.busy_experts = i & 4 ? 2 : 0;
        check_both_ways(state, op, 4);
    }
    Rigs *all = *state;
    check_op(all->rigs, all->count,
             continued(OP_LINEAR, 2, 3, (OpAttributes){40, 50, .experts = 9, .copies = 2}));
}

static void experts_add_to_a_tensor_as_adapters_do(void **state) {
    OpAttributes b = {3, 24, .scale = 1.5F, .total_width = 24, .experts = 5, .copies = 3};
    check_both_ways(state, whole(OP_LINEAR, 1, 11, b), 4);
    check_both_ways(state, whole(OP_ADD, 1, 11, (OpAttributes){24, 24, .scale = 2, .copies = 3}),
                    3);
}

// In the odd shape, experts begin within blocks.
static void experts_match_in_nf4(void **state) {
    for (int32_t i = 0; i < 4; i++) {
        int32_t outputs = i & 1 ? 19 : 128;
        OpAttributes stack = {i & 1 ? 37 : 64,       outputs,      .inputs_first = i & 2,
                              .nf4_rows = {outputs}, .experts = 4, .copies = 2};
        check_both_ways(state, whole(OP_LINEAR, 1, 9, stack), 2);
    }
}

static void the_clamped_gate_matches_on_both_sides_of_its_limits(void **state) {
    for (int32_t width = 3; width < 70; width += 15) {
        OpCase op = whole(OP_GLU, 2, 9,
                          (OpAttributes){width, .activation = ACTIVATION_CLAMPED, .copies = 2});
        op.spread = 11;
        check_both_ways(state, op, 3);
    }
}

static void the_auxiliary_loss_matches_and_leaves_padding_out(void **state) {
    OpAttributes router = {.experts = 7, .choices = 2, .scale = 0.25F};
    check_both_ways(state, packed(OP_TALLY, 2, 50, router), 3);
    check_both_ways(state, packed(OP_BALANCE, 2, 50, router), 3);
}

static void gates_match(void **state) {
    for (int32_t size = 5; size <= 16; size += 11) {
        OpAttributes heads = {.heads = 4, .kv_heads = 2, .head_size = size};
        check_both_ways(state, whole(OP_SPLIT_GATES, 2, 5, heads), 1);
        for (ActivationKind kind = ACTIVATION_SILU; kind <= ACTIVATION_SIGMOID; kind++)
            check_both_ways(
                state, whole(OP_GATE, 2, 5, (OpAttributes){3 * (int64_t)size, .activation = kind}),
                4);
    }
}

// A GPU has other paths for whole rows of 64, for examples in buckets, and for lone slots.
static void attention_matches_with_sinks(void **state) {
    for (int32_t i = 0; i < 8; i++) {
        OpAttributes heads = {.heads = 4,
                              .kv_heads = 2,
                              .head_size = i & 1 ? 16 : 6,
                              .window = i & 2 ? 9 : 0,
                              .scale = 0.4F};
        OpCase op = {OP_ATTENTION, heads, 2, i & 4 ? 64 : 75, i & 4 ? LAYOUT_WHOLE : LAYOUT_SHORT,
                     .sinks = true};
        check_both_ways(state, op, 3);
        heads.positions = 40;
        op = continued(OP_CACHED_ATTENTION, 3, 21, heads);
        op.sinks = true;
        check_both_ways(state, op, 1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(routers_match),
        cmocka_unit_test(a_routers_layer_gives_fp32),
        cmocka_unit_test(tokens_go_to_their_rows_and_back),
        cmocka_unit_test(each_expert_multiplies_its_own_rows),
        cmocka_unit_test(experts_add_to_a_tensor_as_adapters_do),
        cmocka_unit_test(experts_match_in_nf4),
        cmocka_unit_test(the_clamped_gate_matches_on_both_sides_of_its_limits),
        cmocka_unit_test(the_auxiliary_loss_matches_and_leaves_padding_out),
        cmocka_unit_test(gates_match),
        cmocka_unit_test(attention_matches_with_sinks),
    };
    return cmocka_run_group_tests(tests, rigs_open, rigs_close);
}
