// Muon's work is spread evenly over the ranks, in little memory, and is counted in the totals.
#include "support/toy.h"

static Error error;

enum { WIDTH = 768, BLOCK_ELEMENTS = 12 * WIDTH * WIDTH };

typedef struct {
    Graph graph;
    Plan plan;
} Compiled;

static void compile(Compiled *out, int32_t layers, PlanOptions options) {
    ToyShape shape = {layers, WIDTH, 4 * WIDTH, 512, .heads = 12, .kv_heads = 12, .head_size = 64};
    Target target = toy_target(1);
    assert_ok(toy_build(&shape, &out->graph, &error));
    assert_ok(plan_compile(&out->graph, &options, &target, &out->plan, &error));
}

static void release(Compiled *compiled) {
    plan_free(&compiled->plan);
    graph_free(&compiled->graph);
}

static PlanOptions muon_on(int32_t ranks) {
    PlanOptions options = toy_options(ranks);
    options.optimizer = OPTIMIZER_MUON;
    return options;
}

// Five steps of two matmuls with the longer side and one without, for a block's four matrices.
static const double BLOCK_FLOPS = 5 * (4.0 * 12 + 2.0 * 4) * WIDTH * WIDTH * WIDTH;

// A round lasts as long as its busiest rank. Only a last, short one is uneven, by under a matrix.
static void ranks_share_the_flops_and_hold_one_block_each(void **state) {
    (void)state;
    for (int32_t ranks = 1; ranks <= 9; ranks++) {
        Compiled muon;
        compile(&muon, 12, muon_on(ranks));
        double flops = 0;
        for (int32_t i = 0; i < muon.plan.rounds.count; i++) {
            const Round *round = &muon.plan.rounds.items[i];
            flops += round->flops;
            assert_true(round->matrix_elements <= BLOCK_ELEMENTS);
            assert_true(round->direction_elements <= BLOCK_ELEMENTS + ranks * UNIT_ALIGNMENT);
        }
        double even = 12 * BLOCK_FLOPS / ranks;
        assert_true(flops >= even && flops <= even + (12 % ranks ? BLOCK_FLOPS / 4 : 0));
        release(&muon);
    }
}

static void the_totals_count_one_moment_the_exchanges_and_the_iteration(void **state) {
    (void)state;
    Compiled muon, adamw;
    compile(&muon, 24, muon_on(4));
    compile(&adamw, 24, toy_options(4));
    const Plan *ours = &muon.plan, *theirs = &adamw.plan;
    int64_t shard_bytes = (int64_t)24 * BLOCK_ELEMENTS * 4 / 4;
    int64_t saved = theirs->persistent_bytes[SPACE_DEVICE] - ours->persistent_bytes[SPACE_DEVICE];
    assert_in_range(saved, shard_bytes - MIB, shard_bytes + MIB);
    // A round's buffers fit where a micro-batch's gathered weights and gradients were.
    assert_true(theirs->totals.memory_bytes - ours->totals.memory_bytes > saved - MIB);
    assert_in_range(ours->totals.gathered_bytes - theirs->totals.gathered_bytes,
                    2 * shard_bytes - MIB, 2 * shard_bytes + MIB);
    double seconds = 24 * BLOCK_FLOPS / 4 / ours->target.flops_per_second[TYPE_FP32];
    double added = ours->totals.seconds - theirs->totals.seconds;
    assert_true(added > seconds && added < 1.1 * seconds);
    release(&muon);
    release(&adamw);
}

// Counts the ops between the start of a block's reduction and the wait for its end.
static int32_t ops_beside_reduction(const Plan *plan, const char *unit) {
    const Instruction *at = plan->programs[PROGRAM_ONLY].items;
    while (at->opcode != DO_REDUCE || strcmp(plan->units.items[at->unit].name, unit) != 0)
        at++;
    int32_t ops = 0;
    for (int32_t whole = at->writes[1].buffer;
         at->opcode != DO_RELEASE || at->writes[0].buffer != whole; at++)
        ops += at->opcode == DO_OP;
    return ops;
}

static void a_blocks_reduction_still_hides_behind_the_next_block(void **state) {
    (void)state;
    Compiled muon, adamw;
    PlanOptions options = toy_options(2);
    options.backward_prefetch = PREFETCH_PRE;
    compile(&adamw, 4, options);
    options.optimizer = OPTIMIZER_MUON;
    compile(&muon, 4, options);
    assert_int_equal(ops_beside_reduction(&muon.plan, "h.2 (Muon)"),
                     ops_beside_reduction(&adamw.plan, "h.2"));
    release(&muon);
    release(&adamw);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_share_the_flops_and_hold_one_block_each),
        cmocka_unit_test(the_totals_count_one_moment_the_exchanges_and_the_iteration),
        cmocka_unit_test(a_blocks_reduction_still_hides_behind_the_next_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
