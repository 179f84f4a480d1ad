// train_on_gpus RANKS CHECK: trains toy models on the harness's GPUs, and compares with the CPU.
// Ranks communicate through NCCL if HARNESS_GPUS gives each its own, and otherwise through the
// host.
#include "cli/launch.h"
#include "device/cuda/target.h"
#include "harness.h"
#include "plan/verify.h"
#include "support/toy.h"
#include "support/trial.h"

#include <stdio.h>
#include <stdlib.h>

enum { SEED = 7, RANKINGS = 6 }; // of three streams

typedef struct {
    World world;
    TrialMachine machine;
    Graph gpt2, llama;
    Plan plan;
    Outcome expected, found;
} Test;

static PlanOptions everything(const Test *test) {
    PlanOptions options = toy_options(test->world.size);
    options.length = 13;
    options.batch_rows = 2 * options.ranks - (options.ranks > 1); // two passes, the last uneven
    options.recompute = RECOMPUTE_NON_REENTRANT;
    options.recompute_blocks = 2;
    options.offload = OFFLOAD_ALL;
    options.forward_prefetch = 1;
    options.backward_prefetch = PREFETCH_PRE;
    return options;
}

// Leaves the CPU's outcome in `expected`, and the GPU's plan in `plan`.
static Status prepare(Test *test, const Graph *graph, const PlanOptions *options, Error *error) {
    Target cpu = toy_target(1), gpu = cuda_target();
    gpu.slice_elements = cpu.slice_elements;
    plan_free(&test->plan);
    TRY(plan_compile(graph, options, &cpu, &test->plan, error));
    TRY(trial_run(&test->plan, &test->world, SEED, false, &test->expected, error));
    plan_free(&test->plan);
    return plan_compile(graph, options, &gpu, &test->plan, error);
}

static Status match_cpu(Test *test, int32_t ranking, bool paranoid, Error *error) {
    harness_seed((uint64_t)ranking);
    int64_t collectives = harness_counts.nccl_operations;
    TRY(trial_run_on(&test->machine, &test->plan, &test->world, SEED, paranoid, &test->found,
                     error));
    bool used_nccl = harness_counts.nccl_operations > collectives;
    REQUIRE(used_nccl == (test->world.size > 1 && !test->machine.hardware.shared),
            "ranks communicated in the wrong way");
    REQUIRE(harness_counts.allocations == 0, "memory outlived its device");
    return outcomes_check_close(&test->found, &test->expected, &test->plan.options, error);
}

static Status models_match_in_every_type(Test *test, Error *error) {
    PlanOptions options = everything(test);
    for (int32_t i = 0; i < 6; i++) {
        options.precision = (DataType)(i / 2);
        TRY(prepare(test, i % 2 ? &test->llama : &test->gpt2, &options, error));
        TRY(match_cpu(test, i, false, error));
    }
    return STATUS_OK;
}

static Status the_order_of_streams_changes_no_bit(Test *test, Error *error) {
    static Outcome first;
    PlanOptions options = everything(test);
    TRY(prepare(test, &test->gpt2, &options, error));
    for (int32_t ranking = 0; ranking < RANKINGS; ranking++) {
        TRY(match_cpu(test, ranking, ranking == 1, error));
        if (ranking == 0)
            first = test->found;
        if (!outcomes_are_identical(&first, &test->found))
            return FAIL(error, STATUS_FAILED, "ranking %d changed the result", ranking);
    }
    return STATUS_OK;
}

// On four ranks, in two groups.
static Status every_sharding_matches_on_both_wires(Test *test, Error *error) {
    PlanOptions options = everything(test);
    options.shard_group = 2;
    options.recompute = RECOMPUTE_NONE;
    for (int32_t i = 0; i < 8; i++) {
        options.sharding = (Sharding)(i / 2);
        options.reduce_precision = i % 2 ? TYPE_BF16 : TYPE_FP32;
        options.offload = i % 3 ? 0 : OFFLOAD_OPTIMIZER;
        TRY(prepare(test, &test->llama, &options, error));
        TRY(match_cpu(test, i, false, error));
    }
    return STATUS_OK;
}

// The first wait of one stream for another that the verifier will not do without.
static int32_t *find_needed_wait(Plan *plan, Stream waiter, Stream awaited) {
    Program *program = &plan->programs[PROGRAM_LAST];
    for (Instruction *item = program->items; item < program->items + program->count; item++) {
        int32_t *wait = &item->waits[awaited], was = *wait;
        if (item->stream != waiter || was == NONE)
            continue;
        Error ignored;
        *wait = NONE;
        bool needed = plan_verify(plan, &ignored) != STATUS_OK;
        *wait = was;
        if (needed)
            return wait;
    }
    return NULL;
}

// Unless this holds, the checks above say nothing about waits.
static Status removing_a_wait_spoils_the_match(Test *test, Error *error) {
    PlanOptions options = everything(test);
    TRY(prepare(test, &test->gpt2, &options, error));
    for (int32_t pair = 0; pair < STREAM_COUNT * STREAM_COUNT; pair++) {
        Stream waiter = (Stream)(pair / STREAM_COUNT), awaited = (Stream)(pair % STREAM_COUNT);
        if (waiter == awaited)
            continue;
        int32_t *wait = find_needed_wait(&test->plan, waiter, awaited);
        if (!wait)
            return FAIL(error, STATUS_FAILED, "stream %d never waits for %d", waiter, awaited);
        int32_t was = *wait;
        *wait = NONE;
        Status status = STATUS_OK;
        for (int32_t i = 0; i < RANKINGS && status == STATUS_OK; i++)
            status = match_cpu(test, ((int32_t)waiter + STREAM_COUNT * i + i / 2) % RANKINGS, false,
                               error);
        *wait = was;
        if (status == STATUS_OK)
            return FAIL(error, STATUS_FAILED, "stream %d did not miss its wait for %d", waiter,
                        awaited);
        if (!strstr(error->message, "not finite") && !strstr(error->message, "results differ"))
            return status;
    }
    return STATUS_OK;
}

static Status expect_failure(Test *test, const char *variable, const char *words, Error *error) {
    PlanOptions options = everything(test);
    TRY(prepare(test, &test->gpt2, &options, error));
    setenv(variable, "3", 1);
    Status status = match_cpu(test, 0, false, error);
    unsetenv(variable);
    REQUIRE(harness_counts.allocations == 0, "a failed collective was left running");
    if (status == STATUS_OK)
        return FAIL(error, STATUS_FAILED, "%s went unnoticed", variable);
    return strstr(error->message, words) ? STATUS_OK : status;
}

// Only rank 1 hears from NCCL. The other is left to its timeout.
static Status failed_collectives_end_the_run(Test *test, Error *error) {
    const char *late = "has not ended after 3 seconds";
    test->machine.hardware.setup.timeout_seconds = 3;
    return expect_failure(test, "HARNESS_NCCL_FAILS_AT",
                          test->world.rank == 1 ? "a pretend peer has gone" : late, error);
}

static Status run_check(Test *test, const char *name, Error *error) {
    static const struct {
        const char *name;
        Status (*run)(Test *test, Error *error);
    } checks[] = {{"models", models_match_in_every_type},
                  {"order", the_order_of_streams_changes_no_bit},
                  {"sharding", every_sharding_matches_on_both_wires},
                  {"missing_wait", removing_a_wait_spoils_the_match},
                  {"failure", failed_collectives_end_the_run}};
    ToyShape gpt2 = toy_gpt2();
    gpt2.layers = 2;
    ToyShape llama = {2, 20, 37, 53, .heads = 4, .kv_heads = 2, .head_size = 6, .llama = true};
    TRY(toy_build(&gpt2, &test->gpt2, error));
    TRY(toy_build(&llama, &test->llama, error));
    Options options = {.command = COMMAND_TRAIN, .device = DEVICE_CUDA};
    TRY(hardware_choose(&test->machine.hardware, &options, &test->world, NULL, error));
    test->machine.stalls = &harness_counts.stalls;
    for (int32_t i = 0; i < COUNT_OF(checks); i++)
        if (strcmp(name, checks[i].name) == 0)
            return checks[i].run(test, error);
    return FAIL(error, STATUS_BAD_INPUT, "there is no check named %s", name);
}

int main(int argc, char **argv) {
    static Test test;
    if (argc != 3)
        return 2;
    Error error;
    Status status = launch_begin((int32_t)strtol(argv[1], NULL, 10), argv, &test.world, &error);
    if (status == STATUS_OK)
        status = run_check(&test, argv[2], &error);
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        world_abort(&test.world, 1);
    }
    return launch_end(&test.world, status != STATUS_OK);
}
