// The gated delta rule on every device, against its recurrence. Lengths cross the chunks of 64.
#include "base/size.h"
#include "base/text.h"
#include "support/check.h"
#include "support/op_cases.h"
#include "support/reference_ops.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static OpAttributes shaped(int32_t kv_heads, int32_t heads, int32_t head_size, int32_t value_size) {
    return (OpAttributes){
        .kv_heads = kv_heads, .heads = heads, .head_size = head_size, .value_size = value_size};
}

static void odd_sizes_and_shared_keys_match(void **state) {
    check_both_ways(state, whole(OP_DELTA_RULE, 2, 21, shaped(3, 3, 7, 19)), 4);
    check_both_ways(state, whole(OP_DELTA_RULE, 1, 70, shaped(2, 6, 37, 5)), 2);
    check_both_ways(state, whole(OP_DELTA_RULE, 1, 18, shaped(1, 4, 3, 1)), 1);
}

static void lengths_around_whole_chunks_match(void **state) {
    const int32_t lengths[] = {1, 2, 63, 64, 65, 127, 128, 129};
    for (int32_t i = 0; i < COUNT_OF(lengths); i++)
        check_both_ways(state, whole(OP_DELTA_RULE, 1, lengths[i], shaped(2, 4, 16, 8)), 1);
}

static void large_heads_match(void **state) {
    Rigs *all = *state;
    const OpCase cases[] = {whole(OP_DELTA_RULE, 1, 81, shaped(1, 3, 128, 128)),
                            whole(OP_DELTA_RULE, 1, 66, shaped(1, 2, 256, 256))};
    for (int32_t i = 0; i < COUNT_OF(cases); i++) {
        OpCase op = cases[i];
        for (; op.kind <= OP_DELTA_RULE_BACKWARD; op.kind++)
            check_op_in(all->rigs, all->count, op, i == 0 ? TYPE_BF16 : TYPE_FP32);
    }
}

static void packed_short_and_empty_rows_match(void **state) {
    OpCase op = packed(OP_DELTA_RULE, 2, 150, shaped(2, 4, 9, 12));
    check_both_ways(state, op, 2);
    op.length = 35;
    for (op.layout = LAYOUT_SHORT; op.layout <= LAYOUT_EMPTY; op.layout++)
        check_both_ways(state, op, 2);
}

// Rates go from e^-6 to e^6, so some heads forget nothing and others everything.
static void saturated_gates_match(void **state) {
    OpCase op = whole(OP_DELTA_RULE, 1, 140, shaped(4, 8, 8, 8));
    op.spread = 6;
    check_both_ways(state, op, 2);
}

static void generation_goes_on_from_each_sequences_state(void **state) {
    Rigs *all = *state;
    const int32_t shapes[][4] = {// sequences, slots, head_size, value_size
                                 {1, 1, 7, 19},
                                 {5, 5, 128, 128},
                                 {4, 30, 19, 7},
                                 {3, 200, 16, 24}};
    for (int32_t i = 0; i < COUNT_OF(shapes); i++) {
        OpAttributes attributes = shaped(2, 4, shapes[i][2], shapes[i][3]);
        attributes.positions = 300;
        OpCase op = continued(OP_DELTA_RULE, shapes[i][0], shapes[i][1], attributes);
        check_op(all->rigs, all->count, op);
    }
}

static void a_nan_reaches_the_outputs(void **state) {
    const int32_t lengths[] = {1, 70};
    for (int32_t i = 0; i < COUNT_OF(lengths); i++) {
        OpCase op = whole(OP_DELTA_RULE, 2, lengths[i], shaped(2, 4, 7, 9));
        op.poisoned = true;
        check_both_ways(state, op, 1);
    }
}

// The tests below choose their inputs, which are one row in fp32.
enum { X, GATES, LOG_RATES, BIASES, DY, INPUT_COUNT };
enum { KEY_HEADS = 2, HEADS = 4, HEAD_SIZE = 12, VALUE_SIZE = 5, MOST_TOKENS = 330 };
enum {
    X_WIDTH = 2 * KEY_HEADS * HEAD_SIZE + HEADS * VALUE_SIZE,
    MOST_VALUES = MOST_TOKENS * X_WIDTH
};

typedef struct {
    int32_t length, sequences;
    Slot slots[MOST_TOKENS];
    double inputs[INPUT_COUNT][MOST_VALUES];
    double expected[OP_MAX_OUTPUTS][MOST_VALUES];
    float found[OP_MAX_OUTPUTS][MOST_VALUES];
} Sample;

static Sample *draw_sample(int32_t length) {
    Sample *sample = test_calloc(1, sizeof *sample);
    Dice dice = {.seed = 5};
    sample->length = length;
    for (int32_t t = 0; t < length; t++)
        sample->slots[t].position = t;
    for (int input = 0; input < INPUT_COUNT; input++)
        for (int32_t i = 0; i < MOST_VALUES; i++)
            sample->inputs[input][i] = dice_real(&dice);
    return sample;
}

static OpAttributes attributes_of(const Sample *sample) {
    OpAttributes attributes = shaped(KEY_HEADS, HEADS, HEAD_SIZE, VALUE_SIZE);
    attributes.sequences = sample->sequences;
    return attributes;
}

static int64_t count_of(const Sample *sample, const OperandRule *rule) {
    OpAttributes attributes = attributes_of(sample);
    TensorShape shape = operand_shape(rule, &attributes);
    return shape.elements * (shape.per_token ? sample->length : 1);
}

static void run_reference(Sample *sample, OpKind kind) {
    ReferenceOp op = {kind, attributes_of(sample), sample->length, .slots = sample->slots};
    memset(sample->expected, 0, sizeof sample->expected);
    for (int i = 0; i < INPUT_COUNT; i++)
        op.inputs[i] = sample->inputs[i];
    for (int i = 0; i < OP_MAX_OUTPUTS; i++)
        op.outputs[i] = sample->expected[i];
    reference_run(&op);
}

// Outputs start as NaN, and so does generation's state.
static void run_device(Sample *sample, OpKind kind, Rig *rig) {
    const OpDescription *description = op_describe(kind);
    OpLaunch launch = {kind, attributes_of(sample), TYPE_FP32,
                       1,    sample->length,        .host_slots = sample->slots};
    launch.slots = rig_place(rig, sample->slots, sizeof sample->slots);
    for (int input = 0; input < INPUT_COUNT; input++) {
        int64_t count = count_of(sample, &description->inputs[input]);
        for (int64_t i = 0; i < count; i++)
            sample->found[0][i] = (float)sample->inputs[input][i];
        launch.inputs[input] = count ? rig_place(rig, sample->found[0], 4 * count) : NULL;
    }
    int64_t bytes[OP_MAX_OUTPUTS];
    for (int i = 0; i < OP_MAX_OUTPUTS; i++) {
        bytes[i] = 4 * count_of(sample, &description->outputs[i]);
        launch.outputs[i] = bytes[i] ? rig_place(rig, NULL, bytes[i]) : NULL;
    }
    int64_t workspace = rig->target.workspace_bytes(&rig->target, kind, &launch.attributes,
                                                    TYPE_FP32, 1, sample->length);
    launch.workspace = workspace ? rig_place(rig, NULL, workspace) : NULL;
    rig->device->launch(rig->device, &launch);
    for (int i = 0; i < OP_MAX_OUTPUTS; i++)
        if (bytes[i])
            rig_fetch(rig, sample->found[i], launch.outputs[i], bytes[i]);
    rig_reset(rig);
}

// The bound is check_op's: 64 roundings of an output's greatest element.
static void check_sample(Rigs *all, Sample *sample, OpKind kind) {
    run_reference(sample, kind);
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
        run_device(sample, kind, rig);
        for (int output = 0; output < OP_MAX_OUTPUTS; output++) {
            int64_t count = count_of(sample, &op_describe(kind)->outputs[output]);
            const double *expected = sample->expected[output];
            double greatest = 0;
            for (int64_t i = 0; i < count; i++)
                greatest = fmax(greatest, fabs(expected[i]));
            for (int64_t i = 0; i < count; i++)
                if (!(fabs(sample->found[output][i] - expected[i]) <= 0x1p-18 * greatest))
                    fail_msg("%s: %s: output %d has %.9g at %lld, not %.9g", rig->name,
                             op_describe(kind)->name, output, sample->found[output][i],
                             (long long)i, expected[i]);
        }
    }
}

static double reference_loss(Sample *sample) {
    run_reference(sample, OP_DELTA_RULE);
    double loss = 0;
    for (int32_t i = 0; i < sample->length * HEADS * VALUE_SIZE; i++)
        loss += sample->expected[0][i] * sample->inputs[DY][i];
    return loss;
}

// Central differences are off by about step², and by 1e-16 / step from rounding.
static void the_references_gradients_are_its_finite_differences(void **state) {
    (void)state;
    const double step = 1e-5;
    Sample *sample = draw_sample(7), *moved = draw_sample(7);
    for (int32_t t = 4; t < 7; t++)
        sample->slots[t].position = moved->slots[t].position = t - 4;
    run_reference(sample, OP_DELTA_RULE_BACKWARD);
    for (int input = X; input < DY; input++) {
        for (int64_t i = 0; i < count_of(sample, &op_describe(OP_DELTA_RULE)->inputs[input]); i++) {
            moved->inputs[input][i] = sample->inputs[input][i] + step;
            double above = reference_loss(moved);
            moved->inputs[input][i] = sample->inputs[input][i] - step;
            double slope = (above - reference_loss(moved)) / (2 * step);
            moved->inputs[input][i] = sample->inputs[input][i];
            assert_true(fabs(slope - sample->expected[input][i]) < 1e-8);
        }
    }
    test_free(sample);
    test_free(moved);
}

// Most tokens decay by about e^-160, so a chunk's sum of exponents is far too large for differences
// of such sums to give the mild decays in between.
static void strong_decay_neither_overflows_nor_blurs_mild_decay(void **state) {
    Sample *sample = draw_sample(150);
    for (int32_t head = 0; head < HEADS; head++) {
        sample->inputs[LOG_RATES][head] = logf(16);
        for (int32_t t = 0; t < sample->length; t++)
            sample->inputs[GATES][(2 * t + 1) * HEADS + head] = t % 7 < 4 ? 10 : -3;
    }
    check_sample(*state, sample, OP_DELTA_RULE);
    check_sample(*state, sample, OP_DELTA_RULE_BACKWARD);
    test_free(sample);
}

// With a small beta too, the first tokens still count at the end.
static void weak_decay_carries_the_state_over_many_chunks(void **state) {
    Sample *sample = draw_sample(MOST_TOKENS);
    for (int32_t head = 0; head < HEADS; head++) {
        sample->inputs[LOG_RATES][head] = -6;
        for (int32_t t = 0; t < sample->length; t++)
            sample->inputs[GATES][2 * t * HEADS + head] = -3 - t % 3;
    }
    check_sample(*state, sample, OP_DELTA_RULE);
    check_sample(*state, sample, OP_DELTA_RULE_BACKWARD);
    test_free(sample);
}

static void generation_ignores_the_state_at_position_zero(void **state) {
    Sample *sample = draw_sample(71);
    sample->sequences = 2;
    sample->slots[70] = (Slot){.example = 1};
    check_sample(*state, sample, OP_DELTA_RULE);
    test_free(sample);
}

static void packing_changes_no_bit(void **state) {
    enum { EARLIER = 23, LENGTH = 100 };
    Rigs *all = *state;
    Sample *both = draw_sample(EARLIER + LENGTH), *alone = draw_sample(LENGTH);
    memcpy(both->slots + EARLIER, alone->slots, LENGTH * sizeof(Slot));
    const int64_t widths[] = {[X] = X_WIDTH, [GATES] = 2L * HEADS, [DY] = 1L * HEADS * VALUE_SIZE};
    for (int i = 0; i < INPUT_COUNT; i++)
        memcpy(both->inputs[i] + EARLIER * widths[i], alone->inputs[i],
               (size_t)(LENGTH * widths[i]) * sizeof(double));
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
        // A GPU's backward op cuts its chunks by a token's place in the micro-batch.
        OpKind last = text_starts_with(rig->name, "cuda") ? OP_DELTA_RULE : OP_DELTA_RULE_BACKWARD;
        for (OpKind kind = OP_DELTA_RULE; kind <= last; kind++) {
            run_device(both, kind, rig);
            run_device(alone, kind, rig);
            for (int i = 0; i < (kind == OP_DELTA_RULE ? 1 : 2); i++) {
                int64_t width = widths[kind == OP_DELTA_RULE ? DY : i];
                assert_memory_equal(both->found[i] + EARLIER * width, alone->found[i],
                                    (size_t)(LENGTH * width) * sizeof(float));
            }
        }
    }
    test_free(both);
    test_free(alone);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_references_gradients_are_its_finite_differences),
        cmocka_unit_test(odd_sizes_and_shared_keys_match),
        cmocka_unit_test(lengths_around_whole_chunks_match),
        cmocka_unit_test(large_heads_match),
        cmocka_unit_test(packed_short_and_empty_rows_match),
        cmocka_unit_test(saturated_gates_match),
        cmocka_unit_test(strong_decay_neither_overflows_nor_blurs_mild_decay),
        cmocka_unit_test(weak_decay_carries_the_state_over_many_chunks),
        cmocka_unit_test(generation_goes_on_from_each_sequences_state),
        cmocka_unit_test(generation_ignores_the_state_at_position_zero),
        cmocka_unit_test(packing_changes_no_bit),
        cmocka_unit_test(a_nan_reaches_the_outputs),
    };
    return cmocka_run_group_tests(tests, rigs_open, rigs_close);
}
