// random_plans RANKS CASES: draws a model and options for each case, trains, and checks that
//  - wrapping, recomputation, resharding, prefetch and offload change no bit, under --paranoid;
//  - ranks, sharding, threads and micro-batch change only the rounding;
//  - generation, between steps, agrees with a forward pass;
//  - a damaged plan is refused, or changes no bit either.
#include "cli/launch/launch.h"
#include "plan/verify/verify.h"
#include "support/damage.h"
#include "support/toy.h"
#include "support/trial.h"

#include <stdio.h>
#include <stdlib.h>

enum { DAMAGES_A_CASE = 6 };

typedef struct {
    World world;
    uint64_t seed;
    Dice dice;
    Graph graph;
    Outcome plain, other;
    int32_t refused[DAMAGE_KIND_COUNT], harmless;
} Case;

static Status run(Case *test, const PlanOptions *options, int32_t threads, const World *world,
                  bool paranoid, Outcome *outcome, Error *error) {
    Plan plan;
    Target target = toy_target(threads);
    TRY(plan_compile(&test->graph, options, &target, &plan, error));
    Status status = trial_run(&plan, world, test->seed, paranoid, outcome, error);
    plan_free(&plan);
    return status;
}

static Status expect_identical(const Case *test, const char *what, Error *error) {
    if (!outcomes_are_identical(&test->plain, &test->other))
        return FAIL(error, STATUS_FAILED, "%s changed the result", what);
    return STATUS_OK;
}

static Status try_damage(Case *test, const PlanOptions *options, Error *error) {
    Plan plan;
    Target target = toy_target(1);
    TRY(plan_compile(&test->graph, options, &target, &plan, error));
    DamageKind kind = damage_at_random(&test->dice, &plan);
    Status status = STATUS_OK;
    if (plan_verify(&plan, error) == STATUS_OK) {
        test->harmless++;
        status = trial_run(&plan, &test->world, test->seed, true, &test->other, error);
        if (status == STATUS_OK)
            status = expect_identical(test, "it", error);
    } else {
        test->refused[kind]++;
    }
    if (status != STATUS_OK)
        error_prefix(error, "the verifier let damage of kind %d through", kind);
    plan_free(&plan);
    return status;
}

static Status try_damaged_guest(Case *test, const PlanOptions *options, Error *error) {
    Plan plan;
    Target target = toy_target(1);
    TRY(plan_compile(&test->graph, options, &target, &plan, error));
    Status status = trial_run_on(&(TrialMachine){.spoils = true}, &plan, &test->world, test->seed,
                                 true, &test->other, error);
    plan_free(&plan);
    return status == STATUS_OK ? expect_identical(test, "damage to generation", error) : status;
}

static Status check_case(Case *test, Error *error) {
    PlanOptions options = toy_options(test->world.size);
    toy_draw_arithmetic(&test->dice, &options);
    TRY(run(test, &options, 1, &test->world, false, &test->plain, error));

    PlanOptions naive = toy_options(1);
    naive.length = options.length;
    naive.batch_rows = options.batch_rows;
    naive.micro_batch = (int32_t)options.batch_rows;
    naive.precision = options.precision;
    naive.state_precision = options.state_precision;
    naive.optimizer = options.optimizer;
    World alone = world_alone();
    TRY(run(test, &naive, alone.size == test->world.size ? 2 : 1, &alone, false, &test->other,
            error));
    TRY(outcomes_check_close(&test->plain, &test->other, &options, error));

    toy_draw_schedule(&test->dice, &options);
    TRY(run(test, &options, 1, &test->world, true, &test->other, error));
    TRY(expect_identical(test, "the schedule", error));
    if (test->seed % 2 == 0)
        TRY(try_damaged_guest(test, &options, error));
    for (int32_t i = 0; i < DAMAGES_A_CASE; i++)
        TRY(try_damage(test, &options, error));
    return STATUS_OK;
}

static Status check_cases(Case *test, uint64_t cases, Error *error) {
    for (uint64_t number = 0; number < cases; number++) {
        test->seed = 100000 * (uint64_t)test->world.size + number;
        test->dice = (Dice){test->seed, 0};
        ToyShape shape = toy_draw_shape(&test->dice);
        TRY(toy_build(&shape, &test->graph, error));
        Status status = check_case(test, error);
        graph_free(&test->graph);
        if (status != STATUS_OK) {
            error_prefix(error, "case %d", (int)number);
            return status;
        }
    }
    int32_t refused = 0;
    for (DamageKind kind = 0; kind < DAMAGE_KIND_COUNT; kind++) {
        if (test->refused[kind] == 0 || test->harmless == 0)
            return FAIL(error, STATUS_FAILED, "too few cases to try damage of kind %d", kind);
        refused += test->refused[kind];
    }
    if (test->world.rank == 0)
        printf("%d cases; of the damaged plans, %d were refused and %d ran alike\n", (int)cases,
               refused, test->harmless);
    return STATUS_OK;
}

int main(int argc, char **argv) {
    static Case test;
    if (argc != 3)
        return 2;
    Error error;
    Status status =
        launch_begin((int32_t)strtol(argv[1], NULL, 10), 600, argv, &test.world, &error);
    if (status == STATUS_OK)
        status = check_cases(&test, strtoull(argv[2], NULL, 10), &error);
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        world_abort(&test.world, 1);
    }
    return launch_end(&test.world, status != STATUS_OK);
}
