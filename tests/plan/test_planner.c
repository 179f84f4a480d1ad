// What plans contain and cost, and that every combination of options gives one that verifies.
#include "plan/passes.h"
#include "support/toy.h"

#include <math.h>

static Error error;

// Large enough for activations and state to dwarf the small fixed buffers.
static ToyShape large_shape(void) {
    ToyShape shape = toy_gpt2();
    shape.layers = 8;
    shape.width = 768;
    shape.hidden = 3072;
    shape.heads = shape.kv_heads = 12;
    shape.head_size = 64;
    shape.vocabulary = 4096;
    return shape;
}

static PlanOptions large_options(void) {
    PlanOptions options = toy_options(4);
    options.length = 1024;
    options.recompute_blocks = 8;
    return options;
}

static PlanTotals totals_of(ToyShape shape, PlanOptions options, int32_t *instructions) {
    Graph graph;
    Plan plan;
    Target target = toy_target(1);
    target.slice_elements = MIB;
    assert_ok(toy_build(&shape, &graph, &error));
    assert_ok(plan_compile(&graph, &options, &target, &plan, &error));
    for (ProgramKind kind = 0; instructions && kind < PROGRAM_KIND_COUNT; kind++)
        *instructions += plan.programs[kind].count;
    PlanTotals totals = plan.totals;
    plan_free(&plan);
    graph_free(&graph);
    return totals;
}

static PlanTotals with_recompute(Recompute mode, int32_t group) {
    PlanOptions options = large_options();
    options.recompute = (int32_t)mode;
    options.recompute_group = group;
    return totals_of(large_shape(), options, NULL);
}

// A guest copies weights only where it is asked to, and the lender's are not whole on the device.
static void check_guest(const Plan *lender, Dice *dice) {
    PlanOptions options = plan_as_guest(lender);
    options.sequences = dice_between(dice, 1, 9);
    options.positions = dice_between(dice, 1, 300);
    options.length = dice_between(dice, 1, 40);
    options.copies_weights = dice_between(dice, 0, 1);
    Plan guest;
    assert_ok(plan_compile(&lender->model, &options, &lender->target, &guest, &error));
    bool is_ready = !(lender->options.offload & OFFLOAD_PARAMETERS) &&
                    (lender->shards == 1 || lender->options.sharding != SHARDING_FULL);
    bool moves = guest.totals.gathered_bytes + guest.totals.copied_bytes > 0; // for each token
    assert_int_equal(moves, !is_ready && !options.copies_weights);
    assert_int_equal(guest.programs[PROGRAM_UPDATE].count > 0, !is_ready && options.copies_weights);
    plan_free(&guest);
}

static void two_thousand_random_plans_verify_in_tight_arenas(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        Dice dice = {seed, 0};
        ToyShape shape = toy_draw_shape(&dice);
        PlanOptions options = toy_options(dice_between(&dice, 1, 8));
        toy_draw_arithmetic(&dice, &options);
        toy_draw_schedule(&dice, &options);
        options.training = seed % 10 != 0;
        options.prediction = (const char *[]){NULL, OUTPUT_VALUES, OUTPUT_LOGITS}[seed % 3];
        Graph graph;
        Plan plan;
        Target target = toy_target(dice_between(&dice, 1, 3));
        assert_ok(toy_build(&shape, &graph, &error));
        if (plan_compile(&graph, &options, &target, &plan, &error) != STATUS_OK)
            fail_msg("seed %d: %s", (int)seed, error.message);
        int64_t arena = plan.space_bytes[SPACE_DEVICE];
        int64_t unused = plan.totals.memory[MEMORY_UNUSED];
        assert_int_equal(plan.totals.memory_bytes, arena + plan.totals.memory[MEMORY_OVERHEAD]);
        if (20 * unused > arena - unused)
            fail_msg("seed %d: %ld of %ld bytes are never live", (int)seed, (long)unused,
                     (long)arena);
        if (seed % 4 == 0)
            check_guest(&plan, &dice);
        plan_free(&plan);
        graph_free(&graph);
    }
}

static void each_recomputation_trades_flops_for_memory(void **state) {
    (void)state;
    PlanTotals none = with_recompute(RECOMPUTE_NONE, 0);
    PlanTotals selective = with_recompute(RECOMPUTE_SELECTIVE, 0);
    PlanTotals partial = with_recompute(RECOMPUTE_NON_REENTRANT, 0);
    PlanTotals whole = with_recompute(RECOMPUTE_REENTRANT, 0);
    PlanTotals nested = with_recompute(RECOMPUTE_NON_REENTRANT, 3);
    assert_true(selective.memory_bytes < none.memory_bytes);
    assert_true(partial.memory_bytes < selective.memory_bytes);
    assert_true(nested.memory_bytes < partial.memory_bytes);

    // A token's matmuls in a block's forward pass, and in its last one, which no gradient reads.
    double tokens = 4 * 1024;
    double block = 2 * 12 * 768 * 768 + 4 * 768 * 512.5;
    double last = 2 * 4 * 768 * 768;
    assert_true(selective.flops == none.flops);
    assert_true(whole.flops - none.flops == 8 * block * tokens);
    assert_true(whole.flops - partial.flops == 8 * last * tokens);
    assert_true(nested.flops - partial.flops == 5 * block * tokens); // no group's last block
}

static void one_gather_serves_a_replay_and_its_backward_pass(void **state) {
    (void)state;
    int64_t plain = with_recompute(RECOMPUTE_NONE, 0).gathered_bytes;
    assert_int_equal(with_recompute(RECOMPUTE_REENTRANT, 0).gathered_bytes, plain);
    assert_int_equal(with_recompute(RECOMPUTE_NON_REENTRANT, 0).gathered_bytes, plain);
    assert_true(with_recompute(RECOMPUTE_NON_REENTRANT, 4).gathered_bytes > plain);
}

static void each_sharding_keeps_its_bytes_a_parameter(void **state) {
    (void)state;
    const struct {
        Sharding sharding;
        int32_t group;
        DataType precision;
        double bytes;
    } cases[] = {
        {SHARDING_NONE, 4, TYPE_FP32, 16},
        {SHARDING_OPTIMIZER, 4, TYPE_FP32, 8 + 8 / 4.0},
        {SHARDING_GRADIENTS, 4, TYPE_FP32, 4 + 12 / 4.0},
        {SHARDING_FULL, 4, TYPE_FP32, 16 / 4.0},
        {SHARDING_FULL, 2, TYPE_FP32, 16 / 2.0},
        {SHARDING_GRADIENTS, 4, TYPE_BF16, 2 + 16 / 4.0},
        {SHARDING_FULL, 4, TYPE_BF16, 18 / 4.0},
    };
    double parameters = 8 * (12 * 768 * 768 + 13 * 768) + (4096 + TOY_POSITIONS + 2) * 768;
    for (int32_t i = 0; i < COUNT_OF(cases); i++) {
        PlanOptions options = large_options();
        options.sharding = cases[i].sharding;
        options.shard_group = cases[i].group;
        options.precision = cases[i].precision;
        PlanTotals totals = totals_of(large_shape(), options, NULL);
        int64_t kept = totals.memory[MEMORY_WEIGHTS] + totals.memory[MEMORY_MASTER] +
                       totals.memory[MEMORY_GRADIENTS] + totals.memory[MEMORY_OPTIMIZER];
        assert_true(fabs((double)kept / parameters - cases[i].bytes) < 1e-3); // padding
    }
}

static void only_sharded_gradients_are_reduced_in_every_micro_batch(void **state) {
    (void)state;
    for (Sharding sharding = SHARDING_NONE; sharding <= SHARDING_FULL; sharding++) {
        PlanOptions options = large_options();
        options.sharding = sharding;
        int64_t once = totals_of(large_shape(), options, NULL).reduced_bytes;
        options.batch_rows *= 5;
        assert_int_equal(totals_of(large_shape(), options, NULL).reduced_bytes,
                         once * (sharding >= SHARDING_GRADIENTS ? 5 : 1));
    }
}

static void each_kind_of_offload_saves_memory(void **state) {
    (void)state;
    PlanOptions options = large_options();
    int64_t before = totals_of(large_shape(), options, NULL).memory_bytes;
    for (int32_t flag = 1; flag < OFFLOAD_ALL; flag *= 2) {
        options.offload |= flag;
        int64_t after = totals_of(large_shape(), options, NULL).memory_bytes;
        assert_true(after < before - 40 * MIB);
        before = after;
    }
    options.offload_takes_memory = true;
    assert_true(totals_of(large_shape(), options, NULL).memory_bytes > before + 400 * MIB);
}

static void an_offloaded_gradient_is_loaded_beside_earlier_matmuls(void **state) {
    (void)state;
    Graph graph;
    Plan plan;
    ToyShape shape = toy_gpt2();
    Target target = toy_target(1);
    PlanOptions options = toy_options(1);
    options.batch_rows = 3;
    options.offload = OFFLOAD_OPTIMIZER;
    options.backward_prefetch = PREFETCH_PRE;
    assert_ok(toy_build(&shape, &graph, &error));
    assert_ok(plan_compile(&graph, &options, &target, &plan, &error));
    const Program *program = &plan.programs[PROGRAM_MIDDLE];
    int32_t loads = 0;
    for (int32_t at = 0, last_matmul = NONE; at < program->count; at++) {
        const Instruction *instruction = &program->items[at];
        if (instruction->opcode != DO_OP)
            continue;
        int32_t load = instruction->waits[STREAM_COPY];
        if (load != NONE) {
            assert_true(load < last_matmul);
            loads++;
        }
        if (op_describe(program->graph->ops.items[instruction->op].kind)->flops)
            last_matmul = at;
    }
    assert_true(loads > 0);
    plan_free(&plan);
    graph_free(&graph);
}

static void frozen_parameters_cost_no_state_and_no_matmuls(void **state) {
    (void)state;
    ToyShape shape = large_shape();
    PlanTotals trained = totals_of(shape, large_options(), NULL);
    shape.frozen = UINT32_MAX;
    PlanTotals frozen = totals_of(shape, large_options(), NULL);
    assert_in_range(frozen.memory[MEMORY_GRADIENTS] + frozen.memory[MEMORY_OPTIMIZER], 1, 4 * KIB);
    assert_true(frozen.flops < 0.4 * trained.flops);
}

static void a_plan_does_not_grow_with_ranks_or_accumulation(void **state) {
    (void)state;
    PlanOptions options = large_options();
    options.batch_rows = 4 * (int64_t)options.ranks;
    int32_t few = 0;
    totals_of(large_shape(), options, &few);
    options.ranks = options.shard_group = 4096;
    options.batch_rows = 1000 * (int64_t)options.ranks;
    int32_t many = 0;
    totals_of(large_shape(), options, &many);
    assert_int_equal(many, few);
}

static void options_that_cannot_be_planned_are_refused(void **state) {
    (void)state;
    Graph graph;
    Plan plan;
    ToyShape shape = toy_gpt2();
    Target target = toy_target(1);
    assert_ok(toy_build(&shape, &graph, &error));
    PlanOptions options = toy_options(4);
    options.shard_group = 3;
    assert_fails(plan_compile(&graph, &options, &target, &plan, &error), STATUS_BAD_INPUT,
                 "--shard-group 3 does not divide the 4 ranks");
    options = toy_options(4);
    options.wrap = WRAP_GLOB;
    options.wrap_glob = "layers.*";
    assert_fails(plan_compile(&graph, &options, &target, &plan, &error), STATUS_BAD_INPUT,
                 "--wrap: 'layers.*' matches no module; this model's have names like 'h.0.norm1'");
    options = toy_options(4);
    options.micro_batch = INT32_MAX;
    assert_fails(plan_compile(&graph, &options, &target, &plan, &error), STATUS_BAD_INPUT,
                 "a micro-batch of 34359738352 tokens is too large");
    graph_free(&graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_thousand_random_plans_verify_in_tight_arenas),
        cmocka_unit_test(each_recomputation_trades_flops_for_memory),
        cmocka_unit_test(one_gather_serves_a_replay_and_its_backward_pass),
        cmocka_unit_test(each_sharding_keeps_its_bytes_a_parameter),
        cmocka_unit_test(only_sharded_gradients_are_reduced_in_every_micro_batch),
        cmocka_unit_test(each_kind_of_offload_saves_memory),
        cmocka_unit_test(an_offloaded_gradient_is_loaded_beside_earlier_matmuls),
        cmocka_unit_test(frozen_parameters_cost_no_state_and_no_matmuls),
        cmocka_unit_test(a_plan_does_not_grow_with_ranks_or_accumulation),
        cmocka_unit_test(options_that_cannot_be_planned_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
