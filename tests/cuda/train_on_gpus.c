// train_on_gpus RANKS CHECK: trains toy models on the harness's GPUs, and compares with the CPU.
// Ranks communicate through NCCL if HARNESS_GPUS gives each its own, and otherwise through the
// host.
#include "cli/launch/launch.h"
#include "device/cuda/target.h"
#include "harness.h"
#include "plan/verify/verify.h"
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
    options.batch_rows = 2 * options.ranks - (options.ranks > 1); // the last micro-batch is uneven
    options.recompute = RECOMPUTE_NON_REENTRANT;
    options.recompute_blocks = 2;
    options.offload = OFFLOAD_ALL;
    options.forward_prefetch = 1;
    options.backward_prefetch = PREFETCH_PRE;
    return options;
}

// Leaves the CPU's outcome in `expected`, and the GPU's plan in `plan`.
static Status prepare(Test *test, const Graph *graph, const PlanOptions *options, Error *error) {
    Target cpu = toy_target(1), gpu = cuda_target(true);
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

// This DAG has attention on separate queries, keys and values.
static Status a_random_dag_matches(Test *test, Error *error) {
    ToyShape shape = {
        3, 20, 37, 53, .heads = 4, .kv_heads = 2, .head_size = 6, .llama = true, .wiring = 3};
    PlanOptions options = everything(test);
    Graph graph;
    TRY(toy_build(&shape, &graph, error));
    bool separate = false;
    for (int32_t i = 0; i < graph.ops.count; i++)
        separate |= graph.ops.items[i].attributes.separate_qkv;
    Status status = prepare(test, &graph, &options, error);
    if (status == STATUS_OK)
        status = match_cpu(test, 0, false, error);
    graph_free(&graph);
    REQUIRE(separate, "the DAG's attention is all fused");
    return status;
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

// A rank's matrices come from all the others, in pieces of unequal size.
static Status muon_matches(Test *test, Error *error) {
    PlanOptions options = everything(test);
    options.optimizer = OPTIMIZER_MUON;
    options.recompute = RECOMPUTE_NONE;
    for (int32_t i = 0; i < 2; i++) {
        options.precision = i ? TYPE_FP16 : TYPE_FP32;
        options.offload = i ? 0 : OFFLOAD_ALL;
        TRY(prepare(test, i ? &test->gpt2 : &test->llama, &options, error));
        TRY(match_cpu(test, i + 1, true, error));
    }
    return STATUS_OK;
}

// Tries the two rankings that put the waiter first. A plan that still verifies is not run, and a
// release does nothing unless the run is paranoid.
static Status try_without(Test *test, Instruction *item, Stream awaited, bool *missed,
                          Error *error) {
    int32_t was = item->waits[awaited];
    item->waits[awaited] = NONE;
    bool needed = plan_verify(&test->plan, error) != STATUS_OK;
    Status status = STATUS_OK;
    for (int32_t ranking = (int32_t)item->stream;
         needed && ranking < RANKINGS && status == STATUS_OK; ranking += STREAM_COUNT)
        status = match_cpu(test, ranking, item->opcode == DO_RELEASE, error);
    item->waits[awaited] = was;
    *missed = status != STATUS_OK && (strstr(error->message, "was not finite") ||
                                      strstr(error->message, "the results differ"));
    return *missed ? STATUS_OK : status;
}

// Unless this holds, the checks above say nothing about waits. Not every wait can be missed: a
// load may bring the very bytes that an earlier micro-batch left there.
static Status removing_a_wait_spoils_the_match(Test *test, Error *error) {
    PlanOptions options = everything(test);
    TRY(prepare(test, &test->gpt2, &options, error));
    Program *program = &test->plan.programs[PROGRAM_LAST];
    for (int32_t pair = 0; pair < STREAM_COUNT * STREAM_COUNT; pair++) {
        Stream waiter = (Stream)(pair / STREAM_COUNT), awaited = (Stream)(pair % STREAM_COUNT);
        bool missed = waiter == awaited;
        for (int32_t at = program->count - 1; at >= 0 && !missed; at--)
            if (program->items[at].stream == waiter && program->items[at].waits[awaited] != NONE)
                TRY(try_without(test, &program->items[at], awaited, &missed, error));
        if (!missed)
            return FAIL(error, STATUS_FAILED, "stream %d never missed a wait for stream %d", waiter,
                        awaited);
    }
    return STATUS_OK;
}

// Only rank 1 hears from NCCL. The other is left to its timeout.
static Status failed_collectives_end_the_run(Test *test, Error *error) {
    PlanOptions options = everything(test);
    TRY(prepare(test, &test->gpt2, &options, error));
    bool hears = test->world.rank == 1;
    test->machine.hardware.setup.timeout_seconds = hears ? 600 : 3;
    setenv("HARNESS_NCCL_FAILS_AT", "3", 1);
    Status status = match_cpu(test, 0, false, error);
    if (status == STATUS_OK)
        return FAIL(error, STATUS_FAILED, "the failure went unnoticed");
    REQUIRE(harness_counts.allocations == 0, "a failed collective was left running");
    const char *words = hears ? "a pretend peer has gone" : "has not ended after 3 seconds";
    return strstr(error->message, words) ? STATUS_OK : status;
}

static Status run_check(Test *test, const char *name, Error *error) {
    static const struct {
        const char *name;
        Status (*run)(Test *test, Error *error);
    } checks[] = {{"models", models_match_in_every_type},
                  {"order", the_order_of_streams_changes_no_bit},
                  {"sharding", every_sharding_matches_on_both_wires},
                  {"muon", muon_matches},
                  {"dag", a_random_dag_matches},
                  {"missing_wait", removing_a_wait_spoils_the_match},
                  {"failure", failed_collectives_end_the_run}};
    ToyShape gpt2 = toy_gpt2();
    gpt2.layers = 2;
    ToyShape llama = {2, 20, 37, 53, .heads = 4, .kv_heads = 2, .head_size = 6, .llama = true};
    TRY(toy_build(&gpt2, &test->gpt2, error));
    TRY(toy_build(&llama, &test->llama, error));
    Options options = {.command = COMMAND_TRAIN,
                       .device = DEVICE_CUDA,
                       .gpu = AUTO,
                       .timeout = 600,
                       .deterministic = true};
    TRY(hardware_choose(&test->machine.hardware, &options, false, &test->world, NULL, error));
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
    setenv("SHARDLINE_CUDNN", "off", 1); // a fused kernel's dropout masks are not the CPU's
    Error error;
    Status status =
        launch_begin((int32_t)strtol(argv[1], NULL, 10), 600, argv, &test.world, &error);
    if (status == STATUS_OK)
        status = run_check(&test, argv[2], &error);
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        world_abort(&test.world, 1);
    }
    return launch_end(&test.world, status != STATUS_OK);
}
