// Which launches go to a fused kernel, and what the trial makes of a wrong or a failing one.
#include "base/size.h"
#include "device/cuda/fused_attention.h"
#include "device/cuda/fused_pieces.h"
#include "device/cuda/matmul.h"
#include "stand_in_kernel.h"
#include "support/check.h"
#include "support/reference_ops.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 2, LENGTH = 64, TOKENS = ROWS * LENGTH, HEADS = 4, KV_HEADS = 2, SIZE = 8 };
enum { Y_WIDTH = HEADS * SIZE, QKV_WIDTH = (HEADS + 2 * KV_HEADS) * SIZE };

typedef struct {
    _Alignas(BUFFER_ALIGNMENT) uint16_t x[TOKENS * QKV_WIDTH], dx[TOKENS * QKV_WIDTH];
    uint16_t y[TOKENS * Y_WIDTH], dy[TOKENS * Y_WIDTH];
    float log_sums[TOKENS * HEADS];
    Slot slots[TOKENS];
    StepSettings settings;
} Tensors;

typedef struct {
    StandIn stand_in;
    CudaContext context;
    OpLaunch launch;
    Tensors *host, *device;
    int32_t notes;
    char note[1200];
} Bench;

static void keep_note(void *context, const char *line) {
    Bench *bench = context;
    bench->notes++;
    snprintf(bench->note, sizeof bench->note, "%s", line);
}

static int open_bench(void **state) {
    Bench *bench = *state = calloc(1, sizeof *bench);
    assert_non_null(bench);
    bench->stand_in = stand_in_kernel();
    CudaContext *context = &bench->context;
    Error error;
    Progress progress = {.context = bench, .note = keep_note};
    assert_int_equal(cudaStreamCreateWithFlags(&context->stream, cudaStreamNonBlocking), 0);
    assert_ok(matmuls_create(&context->matmuls, &error));
    assert_ok(fused_attention_create(&bench->stand_in.kernel,
                                     &(GpuSetup){.deterministic = true, .progress = &progress},
                                     &context->fused_attention, &error));
    assert_int_equal(cudaMallocHost((void **)&bench->host, sizeof(Tensors)), 0);
    assert_int_equal(cudaMalloc((void **)&bench->device, sizeof(Tensors)), 0);
    bench->launch = (OpLaunch){
        .attributes = {.heads = HEADS, .kv_heads = KV_HEADS, .head_size = SIZE, .scale = 0.5F},
        .type = TYPE_BF16,
        .rows = ROWS,
        .length = LENGTH,
        .slots = bench->device->slots,
        .host_slots = bench->host->slots,
        .settings = &bench->device->settings};
    assert_int_equal(cudaMalloc(&bench->launch.workspace, MIB), 0);
    for (int32_t t = 0; t < TOKENS; t++)
        bench->host->slots[t] = (Slot){.position = t % LENGTH, .example = t / LENGTH};
    bench->host->settings = (StepSettings){.dropout_key = 7};
    return 0;
}

static int close_bench(void **state) {
    Bench *bench = *state;
    fused_attention_destroy(bench->context.fused_attention);
    matmuls_destroy(bench->context.matmuls);
    cudaFree(bench->launch.workspace);
    cudaFree(bench->device);
    cudaFreeHost(bench->host);
    cudaStreamDestroy(bench->context.stream);
    free(bench);
    return 0;
}

// Both rows get the same numbers, whatever the call.
static void draw_rows(uint16_t *stored, int32_t width, DataType type) {
    Dice dice = {.seed = (uint64_t)width};
    for (int32_t i = 0; i < LENGTH * width; i++) {
        float value = dice_real(&dice);
        for (int64_t row = 0; row < ROWS; row++)
            floats_to_stored(&stored[row * LENGTH * width + i], &value, type, 1);
    }
}

// Separate queries, keys and values lie one after another in x, as do their gradients in dx.
static const int32_t PART_STARTS[] = {0, TOKENS *Y_WIDTH, TOKENS *(Y_WIDTH + KV_HEADS * SIZE)};

// Runs the forward and backward ops. Returns whether they were fused, on which they must agree.
static bool run_both_ops(Bench *bench) {
    Tensors *host = bench->host, *device = bench->device;
    draw_rows(host->x, QKV_WIDTH, bench->launch.type);
    draw_rows(host->dy, Y_WIDTH, bench->launch.type);
    memset(host->y, 0xff, sizeof host->y);
    memset(host->dx, 0xff, sizeof host->dx);
    copy_and_wait(bench->context.stream, device, host, sizeof *host);
    OpLaunch forward = bench->launch, backward = bench->launch;
    forward.kind = OP_ATTENTION;
    backward.kind = OP_ATTENTION_BACKWARD;
    backward.inputs[0] = device->dy;
    for (int32_t part = 0; part < (forward.attributes.separate_qkv ? 3 : 1); part++) {
        backward.inputs[1 + part] = forward.inputs[part] = device->x + PART_STARTS[part];
        backward.outputs[part] = device->dx + PART_STARTS[part];
    }
    backward.inputs[4] = forward.outputs[0] = device->y;
    backward.inputs[5] = forward.outputs[1] = device->log_sums;
    bool fused = fused_attention_launch(&bench->context, &forward);
    assert_true(fused_attention_launch(&bench->context, &backward) == fused);
    copy_and_wait(bench->context.stream, host, device, sizeof *host);
    return fused;
}

static void assert_rounded_from(const uint16_t *stored, const double *exact, int64_t count,
                                DataType type) {
    for (int64_t i = 0; i < count; i++) {
        float value = (float)exact[i];
        uint16_t expected = 0;
        floats_to_stored(&expected, &value, type, 1);
        assert_int_equal(stored[i], expected);
    }
}

// The stand-in does the same sums as the reference, so the bits agree.
static void assert_results_match(const Bench *bench) {
    DataType type = bench->launch.type;
    double x[TOKENS * QKV_WIDTH], dy[TOKENS * Y_WIDTH];
    double dx[TOKENS * QKV_WIDTH] = {0}, y[TOKENS * Y_WIDTH] = {0};
    float values[TOKENS * QKV_WIDTH];
    floats_from_stored(values, bench->host->x, type, COUNT_OF(x));
    for (int32_t i = 0; i < COUNT_OF(x); i++)
        x[i] = values[i];
    floats_from_stored(values, bench->host->dy, type, COUNT_OF(dy));
    for (int32_t i = 0; i < COUNT_OF(dy); i++)
        dy[i] = values[i];
    const OpAttributes *attributes = &bench->launch.attributes;
    const Slot *slots = bench->host->slots;
    ReferenceOp forward = {.kind = OP_ATTENTION, *attributes, TOKENS, slots, .outputs = {y}};
    ReferenceOp backward = {
        .kind = OP_ATTENTION_BACKWARD, *attributes, TOKENS, slots, .inputs = {dy}};
    for (int32_t part = 0; part < (attributes->separate_qkv ? 3 : 1); part++) {
        backward.inputs[1 + part] = forward.inputs[part] = x + PART_STARTS[part];
        backward.outputs[part] = dx + PART_STARTS[part];
    }
    reference_run(&forward);
    reference_run(&backward);
    assert_rounded_from(bench->host->y, y, COUNT_OF(y), type);
    assert_rounded_from(bench->host->dx, dx, COUNT_OF(dx), type);
}

static void a_right_kernel_is_tried_once_a_class_and_built_once_a_shape(void **state) {
    Bench *bench = *state;
    bench->launch.type = TYPE_FP16;
    for (int32_t repeat = 0; repeat < 2; repeat++) {
        for (bench->launch.attributes.window = 5; bench->launch.attributes.window <= 6;
             bench->launch.attributes.window++) {
            assert_true(run_both_ops(bench));
            assert_results_match(bench);
        }
    }
    assert_int_equal(bench->stand_in.builds, 1 + 2);
    assert_int_equal(bench->notes, 0);
    assert_false(cuda_failed(&bench->context));
}

static void a_launch_is_cut_by_rows_and_then_heads_until_its_workspace_fits(void **state) {
    Bench *bench = *state;
    bench->stand_in.most_heads = HEADS / KV_HEADS;
    assert_true(run_both_ops(bench));
    assert_results_match(bench);
    assert_int_equal(bench->stand_in.runs,
                     2 * (2 + 1) * ROWS * KV_HEADS); // with the trial's 2 buckets
}

static void separate_queries_keys_and_values_get_a_trial_and_kernels_of_their_own(void **state) {
    Bench *bench = *state;
    bench->launch.attributes.window = 5;
    assert_true(run_both_ops(bench));
    bench->launch.attributes.separate_qkv = true;
    bench->stand_in.most_heads = HEADS / KV_HEADS; // so that pieces start at later rows and heads
    assert_true(run_both_ops(bench));
    assert_results_match(bench);
    assert_int_equal(bench->stand_in.builds, 2 + 2 * 3); // two tries fail before each piece fits
}

// Each row gets two examples, then one of a single slot.
static void pack_rows(Bench *bench) {
    for (int32_t t = 0; t < TOKENS; t++) {
        int32_t at = t % LENGTH, second = LENGTH / 2 + 3;
        int32_t begin = at == LENGTH - 1 ? at : at >= second ? second : 0;
        bench->host->slots[t] = (Slot){.position = at - begin, .example = t - at + begin};
    }
}

static void full_rows_go_to_the_kernel_as_they_lie(void **state) {
    Bench *bench = *state;
    bench->launch.attributes.window = 5;
    assert_true(run_both_ops(bench));
    assert_ptr_equal(bench->stand_in.latest_queries, bench->device->x);
    pack_rows(bench);
    assert_true(run_both_ops(bench));
    assert_ptr_not_equal(bench->stand_in.latest_queries, bench->device->x);
}

static void a_shape_that_fails_after_the_trial_is_tiled_with_one_note(void **state) {
    Bench *bench = *state;
    bench->launch.attributes.window = 5;
    assert_true(run_both_ops(bench));
    bench->stand_in.behaviour = CANNOT_BUILD;
    pack_rows(bench);
    for (; bench->launch.attributes.window < 8; bench->launch.attributes.window++)
        assert_false(run_both_ops(bench));
    assert_int_equal(bench->notes, 1);
    assert_false(cuda_failed(&bench->context));
}

static void assert_tiled_with_one_note(Bench *bench, const char *words) {
    bench->launch.attributes.window = 5;
    assert_false(run_both_ops(bench));
    pack_rows(bench);
    assert_false(run_both_ops(bench));
    assert_int_equal(bench->notes, 1);
    assert_non_null(strstr(bench->note, "is tiled"));
    assert_non_null(strstr(bench->note, words));
    assert_false(cuda_failed(&bench->context));
}

static void a_window_that_is_off_by_one_is_caught(void **state) {
    ((Bench *)*state)->stand_in.behaviour = WIDE_WINDOW;
    assert_tiled_with_one_note(*state, "outputs differ");
}

static void an_unwritten_gradient_is_caught(void **state) {
    ((Bench *)*state)->stand_in.behaviour = NO_KEY_GRADIENTS;
    assert_tiled_with_one_note(*state, "key gradients are not finite");
}

static void an_unwritten_gradient_of_separate_keys_is_caught(void **state) {
    ((Bench *)*state)->launch.attributes.separate_qkv = true;
    an_unwritten_gradient_is_caught(state);
}

static void a_kernel_that_rounds_dropout_serves_only_the_rates_that_it_has(void **state) {
    Bench *bench = *state;
    bench->stand_in.behaviour = COARSE_DROPOUT;
    bench->launch.attributes.window = 5;
    bench->launch.attributes.dropout = 0.125F;
    assert_true(run_both_ops(bench));
    bench->launch.attributes.dropout = 0.1F;
    assert_tiled_with_one_note(bench, "its dropout rate is 0.12");
}

static void a_kernel_that_cannot_be_built_is_not_used(void **state) {
    ((Bench *)*state)->stand_in.behaviour = CANNOT_BUILD;
    assert_tiled_with_one_note(*state, "no engine");
}

static void a_kernel_that_fails_backward_is_not_used_forward(void **state) {
    ((Bench *)*state)->stand_in.behaviour = CANNOT_RUN_BACKWARD;
    assert_tiled_with_one_note(*state, "the launch was refused");
}

static void a_kernel_that_never_fits_is_not_used(void **state) {
    ((Bench *)*state)->stand_in.most_heads = 0;
    assert_tiled_with_one_note(*state, "more workspace");
}

static void a_failure_after_the_trial_fails_the_step(void **state) {
    Bench *bench = *state;
    bench->launch.attributes.window = 5;
    assert_true(run_both_ops(bench));
    bench->stand_in.behaviour = CANNOT_RUN_BACKWARD;
    assert_true(run_both_ops(bench));
    assert_non_null(strstr(bench->context.failure.error.message, "the launch was refused"));
}

static void assert_noted_once(Bench *bench, OpLaunch launch, const char *words) {
    int32_t earlier = bench->notes;
    for (int32_t repeat = 0; repeat < 2; repeat++)
        assert_false(fused_attention_launch(&bench->context, &launch));
    assert_int_equal(bench->notes, earlier + 1);
    assert_non_null(strstr(bench->note, words));
}

static void unsuitable_launches_never_reach_the_kernel_and_each_reason_is_given_once(void **state) {
    Bench *bench = *state;
    OpLaunch launch = bench->launch;
    launch.type = TYPE_FP32;
    assert_noted_once(bench, launch, "as it is in fp32");
    launch = bench->launch;
    launch.attributes.head_size = 12;
    assert_noted_once(bench, launch, "the head size is 12");
    launch.attributes.head_size = 264;
    assert_false(fused_attention_launch(&bench->context, &launch));
    assert_int_equal(bench->notes, 2);
    assert_int_equal(bench->stand_in.builds, 0);
}

static void a_missing_kernel_is_noted_when_a_launch_wants_it(void **state) {
    Bench *bench = *state;
    Error error = {"it is not installed"};
    FusedAttention **fused = &bench->context.fused_attention;
    fused_attention_destroy(*fused);
    GpuSetup setup = {.progress = &(Progress){.context = bench, .note = keep_note}};
    assert_ok(fused_attention_create(NULL, &setup, fused, &error));
    assert_int_equal(bench->notes, 0);
    assert_noted_once(bench, bench->launch, "cuDNN cannot be used: it is not installed");
}

static void
a_row_is_fused_until_one_deterministic_key_head_takes_more_than_the_limit(void **state) {
    FusedKernel *kernel = &((Bench *)*state)->stand_in.kernel;
    OpLaunch launch = {.attributes = {.heads = 28, .kv_heads = 4, .head_size = 128},
                       .type = TYPE_BF16,
                       .rows = 1,
                       .length = 16384};
    FusedPieces pieces;
    Error error;
    assert_ok(fused_pieces_prepare(kernel, &launch, true, &pieces, &error));
    assert_int_equal(pieces.shape.heads, 7);
    launch.length *= 2;
    assert_fails(fused_pieces_prepare(kernel, &launch, true, &pieces, &error), STATUS_NO_MEMORY,
                 "more than 4 GiB; give --deterministic off");
    launch.length = 1 << 20;
    assert_ok(fused_pieces_prepare(kernel, &launch, false, &pieces, &error));
    assert_false(pieces.shape.deterministic);
}

static void dropout_repeats_but_differs_by_piece_site_and_step(void **state) {
    Bench *bench = *state;
    bench->stand_in.most_heads = HEADS;
    bench->launch.attributes.window = 5;
    bench->launch.attributes.dropout = 0.5F;
    const uint16_t *y = bench->host->y;
    assert_true(run_both_ops(bench));
    Tensors first = *bench->host;
    assert_memory_not_equal(y, y + COUNT_OF(first.y) / 2, sizeof first.y / 2);
    assert_true(run_both_ops(bench));
    assert_memory_equal(y, first.y, sizeof first.y);

    bench->launch.attributes.dropout_site++;
    assert_true(run_both_ops(bench));
    assert_memory_not_equal(y, first.y, sizeof first.y);
    bench->launch.attributes.dropout_site--;
    bench->host->settings.dropout_key++;
    assert_true(run_both_ops(bench));
    assert_memory_not_equal(y, first.y, sizeof first.y);
}

// y is linear in the values, so <dy, y> = <dvalues, values> if both ops drop the same.
static void the_backward_op_meets_the_forward_masks(void **state) {
    Bench *bench = *state;
    bench->launch.attributes.window = 5;
    bench->launch.attributes.dropout = 0.5F;
    assert_true(run_both_ops(bench));
    const Tensors *host = bench->host;
    double gap = 0, squares = 0;
    for (int32_t i = 0; i < COUNT_OF(host->y); i++) {
        double term = bf16_to_float(host->y[i]) * bf16_to_float(host->dy[i]);
        gap += term;
        squares += term * term;
    }
    for (int32_t i = 0; i < COUNT_OF(host->x); i++) {
        if (i % QKV_WIDTH >= (HEADS + KV_HEADS) * SIZE)
            gap -= bf16_to_float(host->x[i]) * bf16_to_float(host->dx[i]);
    }
    assert_true(fabs(gap) < 4 * 0x1p-8 * sqrt(squares)); // each term is rounded independently
}

static void dropout_repeats_in_packed_rows_too(void **state) {
    pack_rows(*state);
    dropout_repeats_but_differs_by_piece_site_and_step(state);
}

static void the_backward_op_meets_the_forward_masks_in_packed_rows_too(void **state) {
    pack_rows(*state);
    the_backward_op_meets_the_forward_masks(state);
}

#define BENCH_TEST(name) cmocka_unit_test_setup_teardown(name, open_bench, close_bench)

int main(void) {
    const struct CMUnitTest tests[] = {
        BENCH_TEST(a_right_kernel_is_tried_once_a_class_and_built_once_a_shape),
        BENCH_TEST(a_launch_is_cut_by_rows_and_then_heads_until_its_workspace_fits),
        BENCH_TEST(separate_queries_keys_and_values_get_a_trial_and_kernels_of_their_own),
        BENCH_TEST(a_window_that_is_off_by_one_is_caught),
        BENCH_TEST(an_unwritten_gradient_is_caught),
        BENCH_TEST(an_unwritten_gradient_of_separate_keys_is_caught),
        BENCH_TEST(a_kernel_that_rounds_dropout_serves_only_the_rates_that_it_has),
        BENCH_TEST(a_kernel_that_cannot_be_built_is_not_used),
        BENCH_TEST(a_kernel_that_fails_backward_is_not_used_forward),
        BENCH_TEST(a_kernel_that_never_fits_is_not_used),
        BENCH_TEST(a_failure_after_the_trial_fails_the_step),
        BENCH_TEST(unsuitable_launches_never_reach_the_kernel_and_each_reason_is_given_once),
        BENCH_TEST(a_missing_kernel_is_noted_when_a_launch_wants_it),
        BENCH_TEST(dropout_repeats_but_differs_by_piece_site_and_step),
        BENCH_TEST(the_backward_op_meets_the_forward_masks),
        BENCH_TEST(dropout_repeats_in_packed_rows_too),
        BENCH_TEST(the_backward_op_meets_the_forward_masks_in_packed_rows_too),
        BENCH_TEST(full_rows_go_to_the_kernel_as_they_lie),
        BENCH_TEST(a_shape_that_fails_after_the_trial_is_tiled_with_one_note),
        BENCH_TEST(a_row_is_fused_until_one_deterministic_key_head_takes_more_than_the_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
