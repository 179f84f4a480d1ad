// The graphs that a plan derives from a model's: its backward pass, and the part for one output.
#include "device/cpu/cpu.h"
#include "graph/builder.h"
#include "runtime/runtime.h"
#include "support/toy.h"

#include <math.h>

enum { LENGTH = 6, WIDTH = 4, MOST_ELEMENTS = 1 << 14 };

static Error error;

static const Slot SLOTS[LENGTH] = {{3, 5, 0, 0, 1, 2}, {5, 1, 1, 0, 1, 0},  {1, 7, 2, 0, 1, 0},
                                   {7, 3, 3, 0, 1, 0}, {2, 9, 0, 1, -1, 0}, {9, 4, 1, 1, -1, 0}};
static const Batch BATCH = {1, LENGTH, SLOTS};

typedef struct {
    Graph graph;
    Plan plan;
    Device *device;
    Runtime *runtime;
} Bench;

static PlanOptions options_for(bool training, const char *prediction) {
    PlanOptions options = toy_options(1);
    options.length = LENGTH;
    options.optimizer = OPTIMIZER_SGD;
    options.training = training;
    options.prediction = prediction;
    return options;
}

static Status compile(Bench *bench, PlanOptions options) {
    Target target = toy_target(1);
    return plan_compile(&bench->graph, &options, &target, &bench->plan, &error);
}

static void start(Bench *bench, PlanOptions options) {
    assert_ok(compile(bench, options));
    assert_ok(cpu_device_create(1, &bench->device, &error));
    RuntimeSetup setup = {.plan = &bench->plan, .device = bench->device};
    assert_ok(runtime_create(&setup, &bench->runtime, &error));
}

static void stop(Bench *bench) {
    runtime_destroy(bench->runtime);
    if (bench->device)
        bench->device->destroy(bench->device);
    plan_free(&bench->plan);
    graph_free(&bench->graph);
}

static Range all_of(const Bench *bench, int32_t parameter_group) {
    int64_t elements = bench->graph.parameter_groups.items[parameter_group].elements;
    assert_true(elements <= MOST_ELEMENTS);
    return (Range){0, elements};
}

// A unit vector's element. Each parameter group has one direction in which it is moved.
static double direction(int32_t parameter_group, int64_t element, int64_t elements) {
    Dice dice = {(uint64_t)parameter_group, (uint32_t)element};
    return (dice_bits(&dice) % 2 ? 1 : -1) / sqrt((double)elements);
}

static void set_parameters(Bench *bench, int32_t parameter_group, double distance) {
    static float values[MOST_ELEMENTS];
    Range all = all_of(bench, parameter_group);
    Initial initial = bench->graph.parameters.items[parameter_group].initial;
    Dice dice = {1000 + (uint64_t)parameter_group, 0};
    for (int64_t i = 0; i < all.end; i++)
        values[i] =
            (float)((initial.kind == INITIAL_CONSTANT ? initial.value : 0) +
                    0.3 * dice_real(&dice) + distance * direction(parameter_group, i, all.end));
    assert_ok(
        runtime_write_state(bench->runtime, STATE_MASTER, parameter_group, all, values, &error));
}

// Takes a step that changes nothing, always with the same dropout masks.
static double training_loss(Bench *bench) {
    StepSettings settings = {
        .dropout_key = 5, .gradient_scale = 1, .inverse_loss_scale = 1, .decay_factor = 1};
    StepResult result;
    runtime_begin_step(bench->runtime, &settings);
    assert_ok(runtime_micro_batch(bench->runtime, 0, 1, &BATCH, &error));
    assert_ok(runtime_end_step(bench->runtime, &result, &error));
    return result.sums[LOSS_TOTAL];
}

// A loss of about 25 is rounded by a few 1e-6, which a step of 0.01 turns into a few 1e-4 of slope.
// A lost or doubled term changes a slope by about as much as its size, which is typically 0.1.
static void check_slope(Bench *bench, int32_t parameter_group, uint64_t seed) {
    static float gradient[MOST_ELEMENTS];
    const double step = 0.01;
    Range all = all_of(bench, parameter_group);
    set_parameters(bench, parameter_group, step);
    double measured = training_loss(bench);
    set_parameters(bench, parameter_group, -step);
    measured = (measured - training_loss(bench)) / (2 * step);
    set_parameters(bench, parameter_group, 0);
    training_loss(bench);
    assert_ok(
        runtime_read_state(bench->runtime, STATE_GRADIENT, parameter_group, all, gradient, &error));
    double derived = 0;
    for (int64_t i = 0; i < all.end; i++)
        derived += gradient[i] * direction(parameter_group, i, all.end);
    if (!(fabs(derived - measured) <= 1e-3 + 1e-2 * fabs(measured)))
        fail_msg("seed %d: the loss's slope along %s is %g, not %g", (int)seed,
                 bench->graph.parameter_groups.items[parameter_group].name, measured, derived);
}

// Plans of one graph are compared with each other elsewhere, but they share its backward pass.
static void the_gradients_of_random_dags_match_finite_differences(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 60; seed++) {
        Dice dice = {seed, 0};
        ToyShape shape = toy_draw_shape(&dice);
        shape.quantized = false;       // its weights are written as floats
        shape.choices = shape.experts; // or the loss would jump where a choice changes
        shape.wiring |= 1;
        shape.beta = 1;
        Bench bench = {0};
        assert_ok(toy_build(&shape, &bench.graph, &error));
        start(&bench, options_for(true, NULL));
        for (int32_t i = 0; i < bench.graph.parameter_groups.count; i++)
            set_parameters(&bench, i, 0);
        for (int32_t i = 0; i < bench.graph.parameter_groups.count; i++) {
            if (!bench.graph.parameter_groups.items[i].frozen)
                check_slope(&bench, i, seed);
        }
        stop(&bench);
    }
}

static int32_t block_of(const Graph *graph, const Op *op) {
    int32_t module = op->module;
    while (module != NONE && graph->modules.items[module].kind != MODULE_BLOCK)
        module = graph->modules.items[module].parent;
    return module;
}

// Whether a block reads a tensor that a block before the previous one wrote.
static bool skips_a_block(const Graph *graph, const Op *writer, const Op *reader) {
    int32_t first = block_of(graph, writer), last = block_of(graph, reader);
    for (const Op *op = writer; first != NONE && last != NONE && op < reader; op++) {
        if (block_of(graph, op) != first && block_of(graph, op) != last)
            return true;
    }
    return false;
}

static void random_dags_skip_blocks_share_tensors_and_separate_attention(void **state) {
    (void)state;
    int32_t skipping = 0, shared = 0, separate = 0;
    for (uint64_t seed = 0; seed < 100; seed++) {
        Dice dice = {seed, 0};
        ToyShape shape = toy_draw_shape(&dice);
        Graph graph;
        assert_ok(toy_build(&shape, &graph, &error));
        bool skips = false, shares = false, separates = false;
        const Op *end = graph.ops.items + graph.ops.count;
        for (const Op *writer = graph.ops.items; writer < end; writer++) {
            int32_t readers = 0;
            for (const Op *reader = writer + 1; reader < end; reader++) {
                bool reads = reader->inputs[0] == writer->outputs[0];
                readers += reads;
                skips |= reads && skips_a_block(&graph, writer, reader);
            }
            shares |= readers >= 3;
            separates |= writer->attributes.separate_qkv;
        }
        skipping += skips;
        shared += shares;
        separate += separates;
        graph_free(&graph);
    }
    assert_in_range(skipping, 20, 100);
    assert_in_range(shared, 20, 100);
    assert_in_range(separate, 20, 100);
}

static bool runs_op(const Plan *plan, ProgramKind kind, OpKind op) {
    const Program *program = &plan->programs[kind];
    for (int32_t at = 0; at < program->count; at++) {
        const Instruction *instruction = &program->items[at];
        if (instruction->opcode == DO_OP && program->graph->ops.items[instruction->op].kind == op)
            return true;
    }
    return false;
}

static void each_program_runs_only_the_ops_of_its_output(void **state) {
    (void)state;
    Bench bench = {0};
    ToyShape shape = toy_gpt2();
    assert_ok(toy_build(&shape, &bench.graph, &error));
    assert_fails(compile(&bench, options_for(false, "scores")), STATUS_FAILED,
                 "the model has no output named `scores`");
    assert_ok(compile(&bench, options_for(true, OUTPUT_LOGITS)));
    assert_true(runs_op(&bench.plan, PROGRAM_ONLY, OP_HEAD_LOSS));
    assert_false(runs_op(&bench.plan, PROGRAM_ONLY, OP_HEAD_LOGITS));
    assert_true(runs_op(&bench.plan, PROGRAM_PREDICT, OP_HEAD_LOGITS));
    assert_false(runs_op(&bench.plan, PROGRAM_PREDICT, OP_HEAD_LOSS));
    stop(&bench);
}

// The slopes above check the gradients of such plans.
static void an_adapter_adds_within_its_matmuls_unless_it_has_a_bias(void **state) {
    (void)state;
    for (int biases = 0; biases < 2; biases++) {
        Bench bench = {0};
        ToyShape shape = toy_gpt2();
        shape.adapter = true;
        shape.biases = biases;
        assert_ok(toy_build(&shape, &bench.graph, &error));
        assert_ok(compile(&bench, options_for(true, NULL)));
        assert_int_equal(runs_op(&bench.plan, PROGRAM_EVALUATE, OP_ADD), biases);
        assert_int_equal(runs_op(&bench.plan, PROGRAM_ONLY, OP_ADD), biases);
        assert_int_equal(runs_op(&bench.plan, PROGRAM_ONLY, OP_SCALE), biases);
        stop(&bench);
    }
}

// All three ops could run in place, on the input or on the output.
static void an_input_outlasts_its_readers_and_an_output_reaches_the_host(void **state) {
    (void)state;
    Bench bench = {0};
    Builder builder = builder_start(&bench.graph, &error);
    OpAttributes attributes = {WIDTH, WIDTH, .activation = ACTIVATION_RELU, .scale = 2};
    int32_t input = builder_input(&builder, "given", (TensorShape){WIDTH, ELEMENT_RUN, true});
    int32_t x = BUILD_OP(&builder, OP_ADD, attributes, NONE, input);
    x = BUILD_OP(&builder, OP_ADD, attributes, input, x);
    builder_output(&builder, "result", BUILD_OP(&builder, OP_ACTIVATION, attributes, x));
    assert_ok(builder_finish(&builder));
    start(&bench, options_for(false, "result"));

    enum { TOKENS = LENGTH - 2, COUNT = TOKENS * WIDTH };
    float given[COUNT];
    for (int32_t i = 0; i < COUNT; i++)
        given[i] = (float)(i - 5);
    assert_fails(runtime_write_input(bench.runtime, input, given, LENGTH + 1, &error),
                 STATUS_FAILED, "given is no input of the plan with room");
    assert_fails(runtime_write_input(bench.runtime, x, given, TOKENS, &error), STATUS_FAILED,
                 "total is no input");
    assert_ok(runtime_write_input(bench.runtime, input, given, TOKENS, &error));
    for (int32_t repeat = 0; repeat < 2; repeat++) {
        float result[COUNT + 1] = {[COUNT] = -1};
        assert_ok(runtime_predict(bench.runtime, &(Batch){1, TOKENS, SLOTS}, NULL, result, &error));
        for (int32_t i = 0; i < COUNT; i++)
            assert_true(result[i] == fmaxf(0, 5 * given[i]));
        assert_true(result[COUNT] == -1);
    }
    stop(&bench);
}

typedef enum { UNUSED_PARAMETER, THROUGH_STATISTICS, THROUGH_SUM_ALONE, THROUGH_BACKWARD_OP } Fault;

static void build_with_fault(Graph *graph, Fault fault) {
    Builder started = builder_start(graph, &error);
    Builder *builder = &started;
    OpAttributes sizes = {.width = 2, .vocabulary = 10};
    int32_t table =
        builder_parameter(builder, (ParameterSpec){.name = "table", .rows = 10, .columns = 2});
    int32_t weight = builder_parameter(builder, (ParameterSpec){.name = "weight", .columns = 2});
    int32_t x = BUILD_OP(builder, OP_EMBED, sizes, table);
    int32_t normed = BUILD_OP(builder, OP_NORM, sizes, x, NONE, weight);
    if (fault == THROUGH_STATISTICS)
        x = BUILD_OP(builder, OP_NORM, sizes, normed, builder_result(builder, 2), weight);
    if (fault == THROUGH_SUM_ALONE)
        x = BUILD_OP(builder, OP_NORM, sizes, x, builder_result(builder, 1), weight);
    if (fault == THROUGH_BACKWARD_OP)
        x = BUILD_OP(builder, OP_ACTIVATION_BACKWARD, sizes, x, normed);
    builder_output(builder, OUTPUT_LOSS, BUILD_OP(builder, OP_HEAD_LOSS, sizes, x, table));
    assert_ok(builder_finish(builder));
}

static void a_gradient_that_would_be_lost_is_refused(void **state) {
    (void)state;
    static const char *const messages[] = {
        [UNUSED_PARAMETER] = "the model's loss does not depend on weight",
        [THROUGH_STATISTICS] =
            "the norm op in the root module: the loss depends on its output `statistics`",
        [THROUGH_SUM_ALONE] = "the norm_backward op in the root module: its input `dy` is missing",
        [THROUGH_BACKWARD_OP] = "its output `dx`, which has no gradient rule"};
    for (Fault fault = 0; fault <= THROUGH_BACKWARD_OP; fault++) {
        Bench bench = {0};
        build_with_fault(&bench.graph, fault);
        assert_fails(compile(&bench, options_for(true, NULL)), STATUS_FAILED, messages[fault]);
        assert_ok(compile(&bench, options_for(false, NULL)));
        stop(&bench);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_gradients_of_random_dags_match_finite_differences),
        cmocka_unit_test(random_dags_skip_blocks_share_tensors_and_separate_attention),
        cmocka_unit_test(each_program_runs_only_the_ops_of_its_output),
        cmocka_unit_test(an_adapter_adds_within_its_matmuls_unless_it_has_a_bias),
        cmocka_unit_test(an_input_outlasts_its_readers_and_an_output_reaches_the_host),
        cmocka_unit_test(a_gradient_that_would_be_lost_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
