// The causal convolution on every device, against the reference.
#include "base/size.h"
#include "support/check.h"
#include "support/op_cases.h"
#include "support/reference_ops.h"

// The second takes a GPU's wide packs.
static const int32_t widths[] = {37, 72};

static OpAttributes filters(int32_t width, int32_t window) {
    return (OpAttributes){.width = width, .window = window, .positions = 60};
}

static void check_forward(void **state, OpCase op, uint32_t variants) {
    Rigs *all = *state;
    for (op.variant = 0; op.variant < variants; op.variant++)
        check_op(all->rigs, all->count, op);
}

// The last slot begins another example.
static void the_references_last_weight_is_for_the_token_itself(void **state) {
    (void)state;
    const Slot slots[] = {{.position = 0}, {.position = 1}, {.position = 2}, {.position = 0}};
    const double x[] = {1, 2, 3, 4}, weights[] = {0.25, -1}, sums[] = {-1, -1.75, -2.5, -4};
    double y[4] = {0};
    reference_run(&(ReferenceOp){OP_CONVOLVE, filters(1, 2), 4, slots, .inputs = {x, weights},
                                 .outputs = {y}});
    for (int32_t t = 0; t < COUNT_OF(y); t++)
        assert_true(fabs(y[t] - sums[t] / (1 + exp(-sums[t]))) < 1e-15);
}

static void every_window_matches(void **state) {
    for (int32_t window = 1; window <= MAX_CONVOLUTION; window++)
        for (int32_t i = 0; i < COUNT_OF(widths); i++)
            check_both_ways(state, packed(OP_CONVOLVE, 2, 41, filters(widths[i], window)), 2);
}

static void every_layout_matches_with_absent_and_accumulated_gradients(void **state) {
    for (Layout layout = LAYOUT_WHOLE; layout <= LAYOUT_EMPTY; layout++) {
        for (int32_t i = 0; i < COUNT_OF(widths); i++) {
            OpCase op = {OP_CONVOLVE, filters(widths[i], 4), 3, 35, .layout = layout};
            check_both_ways(state, op, 6);
        }
    }
}

static void examples_shorter_than_the_window_match(void **state) {
    check_both_ways(state, whole(OP_CONVOLVE, 1, 1, filters(8, 4)), 1);
    check_both_ways(state, whole(OP_CONVOLVE, 9, 3, filters(1, 8)), 1);
}

// These cross the CPU's strips and a GPU's blocks, and outnumber its parts of a gradient.
static void wide_rows_and_many_tokens_match(void **state) {
    check_both_ways(state, packed(OP_CONVOLVE, 1, 19, filters(2104, 4)), 1);
    check_both_ways(state, packed(OP_CONVOLVE, 1, 19, filters(1699, 8)), 1);
    check_both_ways(state, packed(OP_CONVOLVE, 3, 1500, filters(16, 4)), 1);
}

static void sums_in_the_tails_of_silu_match(void **state) {
    OpCase op = packed(OP_CONVOLVE, 2, 20, filters(40, 4));
    op.spread = 12;
    check_both_ways(state, op, 1);
}

// Runs of slots are shorter and longer than the window, and some begin within a window of 0.
static void generation_goes_on_from_the_state(void **state) {
    const int32_t windows[] = {1, 2, 4, 8};
    for (int32_t w = 0; w < COUNT_OF(windows); w++) {
        for (int32_t i = 0; i < COUNT_OF(widths); i++) {
            OpAttributes attributes = filters(widths[i], windows[w]);
            check_forward(state, continued(OP_CONVOLVE, 1, 1, attributes), 1);
            check_forward(state, continued(OP_CONVOLVE, 5, 50, attributes), 2);
            attributes.positions = 6;
            check_forward(state, continued(OP_CONVOLVE, 7, 12, attributes), 3);
        }
    }
}

static void a_nan_reaches_what_depends_on_it(void **state) {
    for (int32_t i = 0; i < COUNT_OF(widths); i++) {
        OpCase op = whole(OP_CONVOLVE, 2, 9, filters(widths[i], 4));
        op.poisoned = true;
        check_both_ways(state, op, 1);
        op = continued(OP_CONVOLVE, 3, 4, op.attributes);
        op.poisoned = true;
        check_forward(state, op, 1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_references_last_weight_is_for_the_token_itself),
        cmocka_unit_test(every_window_matches),
        cmocka_unit_test(every_layout_matches_with_absent_and_accumulated_gradients),
        cmocka_unit_test(examples_shorter_than_the_window_match),
        cmocka_unit_test(wide_rows_and_many_tokens_match),
        cmocka_unit_test(sums_in_the_tails_of_silu_match),
        cmocka_unit_test(generation_goes_on_from_the_state),
        cmocka_unit_test(a_nan_reaches_what_depends_on_it),
    };
    return cmocka_run_group_tests(tests, rigs_open, rigs_close);
}
