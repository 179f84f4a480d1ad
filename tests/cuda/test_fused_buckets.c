// Packed and padded rows of any length on a fused kernel, against the reference and within the
// planned workspace.
#include "device/cuda/fused_attention.h"
#include "device/cuda/fused_workspace.h"
#include "device/cuda/gpu.h"
#include "device/cuda/target.h"
#include "stand_in_kernel.h"
#include "support/check.h"
#include "support/op_check.h"

#include <stdlib.h>

static const OpAttributes GROUPED = {.heads = 4, .kv_heads = 2, .head_size = 8, .scale = 1};

typedef struct {
    StandIn stand_in;
    Rig rig;
} Bench;

// Each reason for tiling is noted, so this fails a test in which a 16-bit launch is not fused.
static void refuse_note(void *context, const char *line) {
    (void)context;
    if (!strstr(line, "as it is in fp32"))
        fail_msg("%s", line);
}

static int open_with(void **state, bool deterministic) {
    Bench *bench = *state = calloc(1, sizeof *bench);
    assert_non_null(bench);
    bench->stand_in = stand_in_kernel();
    Error error;
    Device *device = NULL;
    static const Progress progress = {.note = refuse_note};
    GpuSetup setup = {
        .timeout_seconds = 600, .deterministic = deterministic, .progress = &progress};
    assert_ok(shardline_cuda_module()->create_device(&setup, &device, &error));
    FusedAttention **fused = &gpu_of(device)->context.fused_attention;
    fused_attention_destroy(*fused);
    assert_ok(fused_attention_create(&bench->stand_in.kernel, &setup, fused, &error));
    bench->rig = rig_open(device, cuda_target(deterministic), "cuda");
    return 0;
}

static int open_bench(void **state) {
    return open_with(state, true);
}

static int open_nondeterministic(void **state) {
    return open_with(state, false);
}

static int close_bench(void **state) {
    Bench *bench = *state;
    rig_close(&bench->rig);
    free(bench);
    return 0;
}

// Returns how often the kernel ran.
static int32_t check_both_ways(Bench *bench, OpAttributes attributes, int32_t rows, int32_t length,
                               Layout layout) {
    int32_t before = bench->stand_in.runs;
    check_op(&bench->rig, 1, (OpCase){OP_ATTENTION, attributes, rows, length, .layout = layout});
    check_op(&bench->rig, 1,
             (OpCase){OP_ATTENTION_BACKWARD, attributes, rows, length, .layout = layout});
    return bench->stand_in.runs - before;
}

static void packed_rows_match(void **state) {
    assert_true(check_both_ways(*state, GROUPED, 3, 230, LAYOUT_PACKED) > 0);
}

static void packed_rows_match_with_a_window_and_separate_operands(void **state) {
    OpAttributes attributes = GROUPED;
    attributes.window = 70; // longer than the shortest bucket
    attributes.separate_qkv = true;
    assert_true(check_both_ways(*state, attributes, 2, 230, LAYOUT_PACKED) > 0);
}

static void buckets_that_are_cut_into_pieces_match(void **state) {
    Bench *bench = *state;
    OpAttributes attributes = GROUPED;
    attributes.window = 5;
    bench->stand_in.most_heads = 2;
    assert_true(check_both_ways(bench, attributes, 2, 100, LAYOUT_PACKED) > 0);
}

static FusedShape latest_shape(const Bench *bench) {
    assert_true(bench->stand_in.builds > 0);
    return bench->stand_in.shapes[bench->stand_in.builds - 1];
}

static void a_row_of_1023_matches(void **state) {
    OpAttributes attributes = {.heads = 1, .kv_heads = 1, .head_size = 8, .scale = 1};
    assert_true(check_both_ways(*state, attributes, 1, 1023, LAYOUT_WHOLE) > 0);
    assert_int_equal(latest_shape(*state).length, 1024);
}

// The first lies as it is, and the second is copied. The window only keeps the reference quick.
static void rows_of_16384_and_16383_match(void **state) {
    Bench *bench = *state;
    OpAttributes attributes = {
        .heads = 1, .kv_heads = 1, .head_size = 8, .scale = 1, .window = 150};
    bench->rig.apart = true; // a deterministic workspace is larger than the arena
    for (int32_t length = 16384; length >= 16383; length--) {
        for (OpKind kind = OP_ATTENTION; kind <= OP_ATTENTION_BACKWARD; kind++) {
            int32_t before = bench->stand_in.runs;
            check_op_in(&bench->rig, 1,
                        (OpCase){kind, attributes, 1, length, .layout = LAYOUT_WHOLE}, TYPE_BF16);
            assert_true(bench->stand_in.runs > before);
            assert_int_equal(latest_shape(bench).length, 16384);
        }
    }
}

static void long_rows_match_in_the_smaller_workspace_without_determinism(void **state) {
    rows_of_16384_and_16383_match(state);
    assert_false(latest_shape(*state).deterministic);
}

static void rows_shorter_than_a_bucket_match(void **state) {
    assert_true(check_both_ways(*state, GROUPED, 3, 2, LAYOUT_WHOLE) > 0);
    assert_true(check_both_ways(*state, GROUPED, 2, 63, LAYOUT_PACKED) > 0);
    assert_int_equal(latest_shape(*state).length, 64);
}

static void a_head_of_256_matches(void **state) {
    OpAttributes attributes = {
        .heads = 1, .kv_heads = 1, .head_size = 256, .scale = 0.1F, .window = 5};
    assert_true(check_both_ways(*state, attributes, 1, 40, LAYOUT_PACKED) > 0);
}

static void many_short_examples_match_in_one_shape(void **state) {
    Bench *bench = *state;
    OpAttributes attributes = {.heads = 2, .kv_heads = 1, .head_size = 8, .scale = 1, .window = 5};
    assert_true(check_both_ways(bench, attributes, 2, 150, LAYOUT_SHORT) > 0);
    assert_int_equal(bench->stand_in.builds, 2 * (1 + 1)); // a trial and a shape for each type
}

static void padding_matches_without_the_kernel(void **state) {
    OpAttributes attributes = GROUPED;
    attributes.dropout = 0.25F;
    assert_int_equal(check_both_ways(*state, attributes, 2, 64, LAYOUT_EMPTY), 0);
}

static void buckets_have_few_lengths_and_little_padding(void **state) {
    (void)state;
    int32_t lengths = 0;
    for (int64_t length = 1; length <= 4096; length++) {
        int64_t padded = bucket_length(length);
        assert_true(padded >= length && padded % FUSED_LENGTH_STEP == 0);
        assert_true(padded <= 256 || 2 * padded < 3 * length);
        assert_in_range(bucket_rows(padded, 100 * length), 1, BUCKET_MOST_ROWS);
        lengths += padded == length;
    }
    assert_int_equal(lengths, 11);
}

static int64_t llama_bytes(OpKind kind, int64_t rows, int64_t length, bool deterministic) {
    OpAttributes llama = {.heads = 32, .kv_heads = 8, .head_size = 128};
    return fused_attention_workspace_bytes(kind, &llama, TYPE_BF16, rows, length, deterministic);
}

static void assert_workspace_grows(OpKind kind, bool deterministic) {
    for (int64_t rows = 1; rows < 9; rows++) {
        for (int64_t length = 1; length < 40000; length++) {
            int64_t bytes = llama_bytes(kind, rows, length, deterministic);
            assert_true(bytes <= llama_bytes(kind, rows, length + 1, deterministic));
            assert_true(bytes <= llama_bytes(kind, rows + 1, length, deterministic));
        }
    }
}

static void a_smaller_micro_batch_never_needs_more_workspace(void **state) {
    (void)state;
    for (OpKind kind = OP_ATTENTION; kind <= OP_ATTENTION_BACKWARD; kind++) {
        assert_workspace_grows(kind, true);
        assert_workspace_grows(kind, false);
    }
}

#define BENCH_TEST(name) cmocka_unit_test_setup_teardown(name, open_bench, close_bench)

int main(void) {
    const struct CMUnitTest tests[] = {
        BENCH_TEST(packed_rows_match),
        BENCH_TEST(packed_rows_match_with_a_window_and_separate_operands),
        BENCH_TEST(buckets_that_are_cut_into_pieces_match),
        BENCH_TEST(a_row_of_1023_matches),
        BENCH_TEST(rows_of_16384_and_16383_match),
        cmocka_unit_test_setup_teardown(
            long_rows_match_in_the_smaller_workspace_without_determinism, open_nondeterministic,
            close_bench),
        BENCH_TEST(rows_shorter_than_a_bucket_match),
        BENCH_TEST(a_head_of_256_matches),
        BENCH_TEST(many_short_examples_match_in_one_shape),
        BENCH_TEST(padding_matches_without_the_kernel),
        cmocka_unit_test(buckets_have_few_lengths_and_little_padding),
        cmocka_unit_test(a_smaller_micro_batch_never_needs_more_workspace),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
