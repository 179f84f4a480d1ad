// The gated delta rule at the edges of a GPU's blocks: chunks of 128 tokens, stretches of 256,
// groups of 16 and of 32 columns, and keys that are padded to a power of two.
#include "base/size.h"
#include "device/cuda/delta_scratch.h"
#include "support/check.h"
#include "support/op_cases.h"

static OpAttributes shaped(int32_t kv_heads, int32_t heads, int32_t head_size, int32_t value_size) {
    return (OpAttributes){
        .kv_heads = kv_heads, .heads = heads, .head_size = head_size, .value_size = value_size};
}

static void check_in_fp32(void **state, OpCase op) {
    Rigs *all = *state;
    OpKind last = op.attributes.sequences > 0 ? OP_DELTA_RULE : OP_DELTA_RULE_BACKWARD;
    for (; op.kind <= last; op.kind++)
        check_op_in(all->rigs, all->count, op, TYPE_FP32);
}

static void examples_match_across_stretches(void **state) {
    OpCase op = whole(OP_DELTA_RULE, 2, 601, shaped(1, 2, 8, 3));
    for (; op.layout <= LAYOUT_EMPTY; op.layout++)
        check_in_fp32(state, op);
    check_in_fp32(state, whole(OP_DELTA_RULE, 3, 256, op.attributes));
}

static void every_padded_size_matches(void **state) {
    const int32_t sizes[][2] = {{4, 1}, {32, 33}, {33, 17}, {64, 32}, {65, 16}, {129, 2}, {5, 255}};
    for (int32_t i = 0; i < COUNT_OF(sizes); i++) {
        OpAttributes attributes = shaped(1, 2, sizes[i][0], sizes[i][1]);
        check_in_fp32(state, packed(OP_DELTA_RULE, 1, 140, attributes));
        attributes.positions = 40;
        check_in_fp32(state, continued(OP_DELTA_RULE, 3, 20, attributes));
    }
}

// Its norm's gradient is all cancellation, which the bound on the backward op does not allow for.
static void a_head_of_one_element_matches_forwards(void **state) {
    Rigs *all = *state;
    check_op(all->rigs, all->count, packed(OP_DELTA_RULE, 1, 40, shaped(1, 2, 1, 1)));
}

static void the_workspace_never_shrinks_and_is_far_below_a_state_per_token(void **state) {
    (void)state;
    OpAttributes attributes = shaped(16, 32, 128, 128);
    for (OpKind kind = OP_DELTA_RULE; kind <= OP_DELTA_RULE_BACKWARD; kind++) {
        int64_t bytes = 0, length = 1;
        for (; length < 4096; length++) {
            int64_t next = cuda_delta_scratch_bytes(kind, &attributes, 1, length);
            assert_true(next >= bytes);
            bytes = next;
        }
        assert_true(bytes < length * 4 * 32 * 128 * 128 / 20);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(examples_match_across_stretches),
        cmocka_unit_test(every_padded_size_matches),
        cmocka_unit_test(a_head_of_one_element_matches_forwards),
        cmocka_unit_test(the_workspace_never_shrinks_and_is_far_below_a_state_per_token),
    };
    return cmocka_run_group_tests(tests, rigs_open, rigs_close);
}
