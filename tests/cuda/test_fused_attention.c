// Which launches go to a fused kernel, with the reference ops standing in for a right, a wrong or a
// failing one.
#include "base/size.h"
#include "device/cuda/fused_attention.h"
#include "device/cuda/matmul.h"
#include "support/check.h"
#include "support/reference_ops.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 2, LENGTH = 64, TOKENS = ROWS * LENGTH, HEADS = 4, KV_HEADS = 2, SIZE = 8 };
enum { Y_WIDTH = HEADS * SIZE, QKV_WIDTH = (HEADS + 2 * KV_HEADS) * SIZE, MOST_PLANS = 8 };

typedef enum {
    RIGHT,
    WIDE_WINDOW,
    NO_KEY_GRADIENTS,
    COARSE_DROPOUT,
    CANNOT_BUILD,
    CANNOT_RUN_BACKWARD,
} Behaviour;

typedef struct {
    FusedKernel kernel;
    Behaviour behaviour;
    int32_t most_heads; // over all rows of a piece; more need a huge backward workspace
    int32_t builds, runs;
    FusedShape shapes[MOST_PLANS];
} StandIn;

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

static void copy(cudaStream_t stream, void *to, const void *from, int64_t bytes) {
    assert_int_equal(cudaMemcpyAsync(to, from, (size_t)bytes, cudaMemcpyDefault, stream), 0);
    assert_int_equal(cudaStreamSynchronize(stream), 0);
}

// Moves one operand between its strided place on the device and some columns of packed doubles.
static void exchange(cudaStream_t stream, const FusedShape *shape, const void *operand,
                     int64_t stride, double *packed, int64_t packed_stride, int64_t width,
                     bool store) {
    assert_int_equal((uintptr_t)operand % 16, 0);
    int64_t tokens = (int64_t)shape->rows * shape->length;
    int64_t bytes = ((tokens - 1) * stride + width) * 2;
    uint16_t *span = NULL;
    assert_int_equal(cudaMallocHost((void **)&span, (size_t)bytes), 0);
    copy(stream, span, operand, bytes);
    for (int64_t i = 0; i < tokens * width; i++) {
        uint16_t *stored = &span[i / width * stride + i % width];
        double *exact = &packed[i / width * packed_stride + i % width];
        float value = (float)*exact;
        if (store) {
            floats_to_stored(stored, &value, shape->type, 1);
        } else {
            floats_from_stored(&value, stored, shape->type, 1);
            *exact = value;
        }
    }
    if (store)
        copy(stream, (void *)operand, span, bytes);
    cudaFreeHost(span);
}

static uint64_t read_seed(cudaStream_t stream, const int64_t *seed) {
    uint64_t *pinned = NULL;
    assert_int_equal(cudaMallocHost((void **)&pinned, sizeof *pinned), 0);
    copy(stream, pinned, seed, sizeof *pinned);
    uint64_t value = *pinned;
    cudaFreeHost(pinned);
    return value;
}

static Status stand_in_queue(FusedKernel *kernel, const FusedPlan *plan, FusedDirection direction,
                             const FusedOperands *operands, void *stream, Error *error) {
    StandIn *self = (StandIn *)kernel;
    bool backward = direction == FUSED_BACKWARD;
    if (backward && self->behaviour == CANNOT_RUN_BACKWARD)
        return FAIL(error, STATUS_FAILED, "the launch was refused");
    self->runs++;
    const FusedShape *shape = plan->graphs;
    enum { MOST_TOKENS = 512 };
    struct {
        double x[MOST_TOKENS * QKV_WIDTH], dy[MOST_TOKENS * Y_WIDTH], out[MOST_TOKENS * QKV_WIDTH];
        Slot slots[MOST_TOKENS];
    } *packed = calloc(1, sizeof *packed);
    assert_non_null(packed);
    ReferenceOp op = {.kind = backward ? OP_ATTENTION_BACKWARD : OP_ATTENTION,
                      .attributes = {.heads = shape->heads,
                                     .kv_heads = shape->kv_heads,
                                     .head_size = SIZE,
                                     .window = shape->window + (self->behaviour == WIDE_WINDOW),
                                     .scale = shape->scale,
                                     .dropout = shape->dropout},
                      .tokens = (int64_t)shape->rows * shape->length,
                      .slots = packed->slots,
                      .inputs = {backward ? packed->dy : packed->x, packed->x},
                      .outputs = {packed->out}};
    assert_true(op.tokens <= MOST_TOKENS);
    for (int32_t t = 0; t < op.tokens; t++)
        packed->slots[t] = (Slot){.position = t % shape->length, .example = t / shape->length};
    if (self->behaviour == COARSE_DROPOUT)
        op.attributes.dropout = roundf(shape->dropout * 16) / 16;
    if (shape->dropout > 0)
        op.settings.dropout_key = read_seed(stream, operands->seed);

    int64_t width = op_qkv_width(&op.attributes), y_width = (int64_t)shape->heads * SIZE;
    const int64_t edges[] = {0, y_width, (y_width + width) / 2, width};
    const int64_t strides[] = {shape->query_stride, shape->kv_stride, shape->kv_stride};
    const void *parts[] = {operands->queries, operands->keys, operands->values};
    void *gradients[] = {operands->dqueries, operands->dkeys, operands->dvalues};
    for (int32_t i = 0; i < 3; i++)
        exchange(stream, shape, parts[i], strides[i], packed->x + edges[i], width,
                 edges[i + 1] - edges[i], false);
    if (backward)
        exchange(stream, shape, operands->dy, shape->y_stride, packed->dy, y_width, y_width, false);
    reference_run(&op);
    if (!backward)
        exchange(stream, shape, operands->y, shape->y_stride, packed->out, y_width, y_width, true);
    for (int32_t i = 0; backward && i < 3; i++) {
        if (i != 1 || self->behaviour != NO_KEY_GRADIENTS)
            exchange(stream, shape, gradients[i], strides[i], packed->out + edges[i], width,
                     edges[i + 1] - edges[i], true);
    }
    free(packed);
    return STATUS_OK;
}

static Status stand_in_prepare(FusedKernel *kernel, const FusedShape *shape, FusedPlan *plan,
                               Error *error) {
    StandIn *self = (StandIn *)kernel;
    assert_true(self->builds < MOST_PLANS);
    self->shapes[self->builds] = *shape;
    *plan = (FusedPlan){.graphs = &self->shapes[self->builds++]};
    if (shape->rows * shape->heads > self->most_heads)
        plan->workspace_bytes[FUSED_BACKWARD] = GIB;
    return self->behaviour == CANNOT_BUILD ? FAIL(error, STATUS_FAILED, "no engine") : STATUS_OK;
}

static void stand_in_destroy(FusedKernel *kernel) {
    (void)kernel;
}

static void keep_note(void *context, const char *line) {
    Bench *bench = context;
    bench->notes++;
    snprintf(bench->note, sizeof bench->note, "%s", line);
}

static int open_bench(void **state) {
    Bench *bench = *state = calloc(1, sizeof *bench);
    assert_non_null(bench);
    bench->stand_in = (StandIn){.kernel = {stand_in_destroy, stand_in_prepare, stand_in_queue},
                                .most_heads = ROWS * HEADS};
    CudaContext *context = &bench->context;
    Error error;
    Progress progress = {.context = bench, .note = keep_note};
    assert_int_equal(cudaStreamCreateWithFlags(&context->stream, cudaStreamNonBlocking), 0);
    assert_ok(matmuls_create(&context->matmuls, &error));
    assert_ok(fused_attention_create(&bench->stand_in.kernel, &progress, &context->fused_attention,
                                     &error));
    assert_int_equal(cudaMallocHost((void **)&bench->host, sizeof(Tensors)), 0);
    assert_int_equal(cudaMalloc((void **)&bench->device, sizeof(Tensors)), 0);
    bench->launch = (OpLaunch){
        .attributes = {.heads = HEADS, .kv_heads = KV_HEADS, .head_size = SIZE, .scale = 0.5F},
        .type = TYPE_BF16,
        .rows = ROWS,
        .length = LENGTH,
        .slots = bench->device->slots,
        .one_example_a_row = true,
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
    copy(bench->context.stream, device, host, sizeof *host);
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
    copy(bench->context.stream, host, device, sizeof *host);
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
    assert_int_equal(bench->stand_in.runs, 2 * 2 * ROWS * KV_HEADS); // the trial's, and these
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

static void assert_tiled_with_one_note(Bench *bench, const char *words) {
    bench->launch.attributes.window = 5;
    assert_false(run_both_ops(bench));
    bench->launch.rows = 1;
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

static void unsuitable_launches_never_reach_the_kernel(void **state) {
    Bench *bench = *state;
    OpLaunch launches[] = {bench->launch, bench->launch, bench->launch, bench->launch};
    launches[0].type = TYPE_FP32;
    launches[1].attributes.head_size = 12;
    launches[2].length = LENGTH - 1;
    launches[3].one_example_a_row = false;
    for (int32_t i = 0; i < COUNT_OF(launches); i++)
        assert_false(fused_attention_launch(&bench->context, &launches[i]));
    assert_int_equal(bench->stand_in.builds + bench->notes, 0);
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

static void only_padding_may_follow_the_first_example(void **state) {
    (void)state;
    Slot padding = {.target = NO_TARGET};
    Slot slots[] = {{.position = 0}, {.position = 1}, {.position = 2},
                    {.position = 0}, padding,         padding};
    Batch batch = {2, 3, slots};
    assert_true(batch_has_one_example_a_row(&batch));
    slots[5].target = 4; // an example of one slot
    assert_false(batch_has_one_example_a_row(&batch));
    slots[5] = (Slot){.target = NO_TARGET, .position = 1};
    assert_false(batch_has_one_example_a_row(&batch));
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
        BENCH_TEST(unsuitable_launches_never_reach_the_kernel),
        BENCH_TEST(dropout_repeats_but_differs_by_piece_site_and_step),
        BENCH_TEST(the_backward_op_meets_the_forward_masks),
        cmocka_unit_test(only_padding_may_follow_the_first_example),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
