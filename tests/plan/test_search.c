// The search for the fastest plan that fits, against trying every plan.
#include "plan/passes.h"
#include "support/toy.h"

#include <math.h>
#include <stdlib.h>

static Error error;
static Graph graph;
static Target target;

enum { LAYERS = 6, ROWS = 4 };

static int build(void **state) {
    (void)state;
    ToyShape shape = {LAYERS, 512, 1408, 4096, 8, 8, 64, .llama = true};
    target = toy_target(1);
    target.slice_elements = MIB;
    return (int)toy_build(&shape, &graph, &error);
}

static int release(void **state) {
    (void)state;
    graph_free(&graph);
    return 0;
}

static PlanOptions open_options(void) {
    PlanOptions options = toy_options(2);
    options.length = 512;
    options.batch_rows = 2 * (int64_t)ROWS;
    options.micro_batch = options.recompute = options.recompute_blocks = options.reshard = AUTO;
    options.forward_prefetch = options.backward_prefetch = options.offload = AUTO;
    return options;
}

// The plan's options and totals, without its programs.
static Plan search(PlanOptions options, int64_t limit, bool may_offload) {
    Plan plan;
    assert_ok(plan_search(&graph, &options, &target, limit, may_offload, &plan, &error));
    assert_true(plan.totals.memory_bytes <= limit);
    Plan summary = {.options = plan.options, .totals = plan.totals};
    uint64_t hash = plan_hash(&plan);
    plan_free(&plan);
    assert_ok(plan_compile(&graph, &summary.options, &target, &plan, &error));
    assert_int_equal(plan_hash(&plan), hash);
    plan_free(&plan);
    return summary;
}

static int64_t least_limit(PlanOptions options, bool may_offload) {
    Plan plan;
    assert_fails(plan_search(&graph, &options, &target, 1, may_offload, &plan, &error),
                 STATUS_BAD_INPUT, "(--memory-limit ");
    return strtol(strstr(error.message, "(--memory-limit ") + 16, NULL, 10) * MIB;
}

static void with_room_nothing_is_recomputed_or_offloaded(void **state) {
    (void)state;
    PlanOptions chosen = search(open_options(), 100 * GIB, true).options;
    assert_int_equal(chosen.micro_batch, ROWS);
    assert_int_equal(chosen.recompute, RECOMPUTE_NONE);
    assert_int_equal(chosen.offload, 0);
}

// Its size changes rounding, which recomputation, resharding and offload must not.
static void a_micro_batch_grows_only_while_that_saves_time(void **state) {
    (void)state;
    PlanOptions options = open_options();
    options.batch_rows = 256;
    Plan chosen = search(options, 100 * GIB, true);
    options.micro_batch = 128;
    Plan largest = search(options, 100 * GIB, true);
    assert_true(chosen.totals.memory_bytes < largest.totals.memory_bytes / 8);
    assert_true(chosen.totals.seconds < 1.03 * largest.totals.seconds);
    options.micro_batch = AUTO;
    options.recompute = RECOMPUTE_REENTRANT;
    options.reshard = 1;
    options.offload = OFFLOAD_ALL;
    assert_int_equal(search(options, 100 * GIB, true).options.micro_batch,
                     chosen.options.micro_batch);
    options.unpacked = true;
    assert_int_equal(search(options, 100 * GIB, true).options.micro_batch, 128);
}

static void a_micro_batch_grows_further_where_the_limit_forces_offload(void **state) {
    (void)state;
    PlanOptions options = open_options();
    options.batch_rows = 256;
    options.length = 64;
    Target cpu = target;
    target.memory_bytes_per_second *= 20; // like a GPU's, both far outrun offload
    target.link_bytes_per_second *= 20;
    int64_t limit = least_limit(options, false) - 2 * MIB;
    int32_t usual = search(options, 100 * GIB, true).options.micro_batch;
    Plan chosen = search(options, limit, true);
    options.micro_batch = usual;
    Plan capped = search(options, limit, true);
    target = cpu;
    assert_true(chosen.options.micro_batch > usual);
    assert_true(chosen.totals.seconds < capped.totals.seconds);
}

static void the_choice_is_as_fast_as_the_best_of_all_that_fit(void **state) {
    (void)state;
    enum { PLANS = ROWS * 2 * (LAYERS + 1) * 2 * 2 };
    PlanTotals all[PLANS];
    for (int32_t i = 0; i < PLANS; i++) {
        PlanOptions options = open_options();
        options.offload = 0;
        options.reshard = i % 2;
        options.forward_prefetch = i / 2 % 2;
        options.backward_prefetch = options.forward_prefetch ? PREFETCH_PRE : PREFETCH_OFF;
        options.recompute = i / 4 % 2 ? RECOMPUTE_SELECTIVE : RECOMPUTE_NON_REENTRANT;
        options.micro_batch = 1 + i / 8 % ROWS;
        options.recompute_blocks = i / 8 / ROWS;
        Plan plan;
        assert_ok(plan_compile(&graph, &options, &target, &plan, &error));
        all[i] = plan.totals;
        plan_free(&plan);
    }
    for (int64_t limit = least_limit(open_options(), false); limit < 900 * MIB;
         limit += limit / 16) {
        double best = INFINITY;
        for (int32_t i = 0; i < PLANS; i++)
            best = all[i].memory_bytes <= limit ? fmin(best, all[i].seconds) : best;
        // The search gives up to 1% for resharding.
        assert_true(search(open_options(), limit, false).totals.seconds <= 1.0101 * best);
    }
}

static void the_least_limit_is_enough_and_less_is_not(void **state) {
    (void)state;
    PlanOptions options = open_options();
    Plan plan;
    for (int32_t may_offload = 0; may_offload <= 1; may_offload++) {
        int64_t least = least_limit(options, may_offload);
        assert_int_equal(search(options, least, may_offload).options.offload != 0, may_offload);
        assert_fails(
            plan_search(&graph, &options, &target, least - 2 * MIB, may_offload, &plan, &error),
            STATUS_BAD_INPUT, "What would help: a higher --memory-limit");
    }
}

static void what_the_user_set_stays(void **state) {
    (void)state;
    PlanOptions options = open_options();
    options.micro_batch = 3;
    options.recompute = RECOMPUTE_REENTRANT;
    options.reshard = 0;
    options.offload = OFFLOAD_OPTIMIZER;
    for (int64_t limit = least_limit(options, true); limit < 2 * GIB; limit *= 2) {
        PlanOptions chosen = search(options, limit, true).options;
        assert_int_equal(chosen.micro_batch, 3);
        assert_int_equal(chosen.recompute, RECOMPUTE_REENTRANT);
        assert_int_equal(chosen.recompute_blocks, LAYERS);
        assert_int_equal(chosen.reshard, 0);
        assert_int_equal(chosen.offload, OFFLOAD_OPTIMIZER);
    }
}

static void named_modules_are_recomputed_though_there_is_room(void **state) {
    (void)state;
    PlanOptions options = open_options();
    options.recompute_blocks = 2;
    PlanOptions chosen = search(options, 100 * GIB, false).options;
    assert_int_equal(chosen.recompute, RECOMPUTE_SELECTIVE);
    assert_int_equal(chosen.recompute_blocks, 2);
}

static bool fits(PlanOptions options, int64_t limit) {
    Plan plan;
    assert_ok(plan_compile(&graph, &options, &target, &plan, &error));
    int64_t bytes = plan.totals.memory_bytes;
    plan_free(&plan);
    return bytes <= limit;
}

// The CPU's cost model gives both the same time.
static void prefetch_is_given_up_only_for_memory(void **state) {
    (void)state;
    int64_t least = least_limit(open_options(), false);
    for (int64_t limit = least; limit < least + 60 * MIB; limit += 3 * MIB) {
        PlanOptions chosen = search(open_options(), limit, false).options;
        PlanOptions forward = chosen;
        PlanOptions backward = chosen;
        forward.forward_prefetch = 1;
        backward.backward_prefetch = PREFETCH_PRE;
        assert_true(chosen.forward_prefetch == 1 || !fits(forward, limit));
        assert_true(chosen.backward_prefetch == PREFETCH_PRE || !fits(backward, limit));
    }
}

static int64_t ops_planned;

static int64_t count_op(const Target *unused, OpKind kind, const OpAttributes *attributes,
                        DataType type, int64_t rows, int64_t length) {
    (void)unused;
    ops_planned++;
    return target.workspace_bytes(&target, kind, attributes, type, rows, length);
}

static int64_t work_of_search(int64_t batch_rows) {
    Target counting = target;
    counting.workspace_bytes = count_op;
    PlanOptions options = open_options();
    options.batch_rows = batch_rows;
    Plan plan;
    ops_planned = 0;
    assert_ok(plan_search(&graph, &options, &counting, 500 * MIB, false, &plan, &error));
    plan_free(&plan);
    return ops_planned;
}

// A million rows a rank divide evenly in two thousand ways.
static void a_huge_batch_is_little_more_work_to_search(void **state) {
    (void)state;
    assert_true(work_of_search(2000000) < 3 * work_of_search(200));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(with_room_nothing_is_recomputed_or_offloaded),
        cmocka_unit_test(a_micro_batch_grows_only_while_that_saves_time),
        cmocka_unit_test(a_micro_batch_grows_further_where_the_limit_forces_offload),
        cmocka_unit_test(the_choice_is_as_fast_as_the_best_of_all_that_fit),
        cmocka_unit_test(the_least_limit_is_enough_and_less_is_not),
        cmocka_unit_test(prefetch_is_given_up_only_for_memory),
        cmocka_unit_test(a_huge_batch_is_little_more_work_to_search),
        cmocka_unit_test(what_the_user_set_stays),
        cmocka_unit_test(named_modules_are_recomputed_though_there_is_room),
    };
    return cmocka_run_group_tests(tests, build, release);
}
