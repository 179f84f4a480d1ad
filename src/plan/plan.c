// Compiles a graph into a plan: the list of passes.
#include "plan/passes.h"
#include "plan/verify/verify.h"

#include <inttypes.h>
#include <xxhash.h>

static PassFunction *const model_passes[] = {
    order_ops,                           // forward, backward and replays
    bind_activations,                    //
    offload_activations,                 //
    run_in_place,                        //
    gather_weights_and_reduce_gradients, //
    release_buffers,                     //
    add_waits,                           //
    add_costs,                           //
    NULL,
};

static PassFunction *const update_passes[] = {schedule_update, release_buffers, add_waits,
                                              add_costs, NULL};

static PassFunction *const guest_update_passes[] = {schedule_copies, add_waits, NULL};

// These bounds keep every size within 64 bits.
static Status check_sizes(const Graph *graph, const PlanOptions *options, Error *error) {
    if (options->ranks < 1 || options->shard_group < 1 || options->ranks % options->shard_group)
        return FAIL(error, STATUS_BAD_INPUT, "--shard-group %d does not divide the %d ranks",
                    options->shard_group, options->ranks);
    if (options->length < 1 || options->batch_rows < 1 || options->micro_batch < 1 ||
        options->batch_rows > INT32_MAX)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--seq-len, --batch-size and --micro-batch must be from 1 to 2^31 - 1");
    if (options->sequences &&
        (options->training || !options->prediction || options->micro_batch > 1 ||
         options->sequences < 0 || options->positions < 1))
        return FAIL(error, STATUS_FAILED, "a plan with a KV cache must predict for one row");
    double width = 0;
    for (int32_t i = 0; i < graph->tensors.count; i++) {
        TensorShape shape = graph->tensors.items[i].shape;
        width += shape.per_token ? (double)shape.elements : 0;
    }
    int64_t tokens = (int64_t)options->micro_batch * options->length;
    if (tokens > INT32_MAX || width * (double)tokens > 0x1p54)
        return FAIL(error, STATUS_BAD_INPUT,
                    "a micro-batch of %" PRId64
                    " tokens is too large: lower --micro-batch or --seq-len",
                    tokens);
    if (width * options->sequences * options->positions > 0x1p54)
        return FAIL(error, STATUS_BAD_INPUT,
                    "a KV cache of %d tokens is too large: ask for fewer new tokens",
                    options->positions);
    return STATUS_OK;
}

// An estimate lets the last micro-batch stand for the others, unless it alone reduces something.
static void count_runs(Plan *plan, bool estimate) {
    const PlanOptions *options = &plan->options;
    Program *programs = plan->programs;
    int32_t count = plan->micro_batches;
    bool last_differs = options->ranks > plan->shards || options->sharding == SHARDING_OPTIMIZER;
    programs[PROGRAM_UPDATE].runs = options->training;
    if (!options->training) {
        programs[options->prediction ? PROGRAM_PREDICT : PROGRAM_EVALUATE].runs = count;
    } else if (count == 1) {
        programs[PROGRAM_ONLY].runs = 1;
    } else if (estimate && !last_differs) {
        programs[PROGRAM_LAST].runs = count;
    } else {
        programs[PROGRAM_FIRST].runs = !estimate;
        programs[PROGRAM_MIDDLE].runs = count - 1 - programs[PROGRAM_FIRST].runs;
        programs[PROGRAM_LAST].runs = 1;
    }
}

static bool has_dropout(const Graph *graph) {
    for (int32_t i = 0; i < graph->ops.count; i++)
        if (graph->ops.items[i].attributes.dropout > 0)
            return true;
    return false;
}

bool plan_has_forward_program(const Plan *plan, ProgramKind kind) {
    const PlanOptions *options = &plan->options;
    if (kind == PROGRAM_EVALUATE)
        return options->training || !options->prediction;
    return options->prediction &&
           (kind == PROGRAM_PREDICT || (options->training && has_dropout(&plan->model)));
}

// Besides its full steps, a training run may take shorter ones.
static bool may_run(const Plan *plan, ProgramKind kind) {
    if (kind == PROGRAM_UPDATE)
        return plan->options.copies_weights;
    return kind >= PROGRAM_EVALUATE ? plan_has_forward_program(plan, kind)
                                    : plan->options.training && plan->micro_batches > 1;
}

static Status build(bool estimate, Plan *plan, Error *error) {
    const PlanOptions *options = &plan->options;
    TRY(check_sizes(&plan->model, options, error));
    plan->shards = options->sharding == SHARDING_NONE ? 1 : options->shard_group;
    plan->micro_batches = (int32_t)divide_up(rows_per_rank(options), options->micro_batch);
    count_runs(plan, estimate);

    TRY(derive_graphs(plan, error));
    TRY(form_units(plan, error));
    TRY(form_rounds(plan, error));
    TRY(house_state(plan, error));
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        if (plan->programs[kind].runs == 0 && (estimate || !may_run(plan, kind)))
            continue;
        PassFunction *const *passes = kind != PROGRAM_UPDATE ? model_passes
                                      : options->lender      ? guest_update_passes
                                                             : update_passes;
        for (int32_t i = 0; passes[i]; i++)
            TRY(run_pass(passes[i], plan, kind, error));
        if (!estimate)
            TRY(run_pass(place_buffers, plan, kind, error));
    }
    finish_totals(plan);
    return estimate ? STATUS_OK : plan_verify(plan, error);
}

Status plan_compile(const Graph *graph, const PlanOptions *options, const Target *target,
                    Plan *plan, Error *error) {
    *plan = (Plan){.options = *options, .target = *target, .model = *graph};
    Status status = build(false, plan, error);
    if (status != STATUS_OK)
        plan_free(plan);
    return status;
}

Status plan_estimate(const Graph *graph, const PlanOptions *options, const Target *target,
                     PlanTotals *totals, Error *error) {
    Plan plan = {.options = *options, .target = *target, .model = *graph};
    Status status = build(true, &plan, error);
    *totals = plan.totals;
    plan_free(&plan);
    return status;
}

void plan_free(Plan *plan) {
    pool_free(&plan->pool);
    *plan = (Plan){0};
}

ProgramKind plan_micro_batch_program(int32_t micro_batch, int32_t micro_batches) {
    if (micro_batch == 0)
        return micro_batches == 1 ? PROGRAM_ONLY : PROGRAM_FIRST;
    return micro_batch == micro_batches - 1 ? PROGRAM_LAST : PROGRAM_MIDDLE;
}

#define HASH(hash, ...)                                                                            \
    XXH3_64bits_withSeed((const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}),   \
                         hash)

// The hash leaves out offsets and workspaces, which are each rank's own affair: hosts may differ in
// threads.
uint64_t plan_hash(const Plan *plan) {
    const PlanOptions *options = &plan->options;
    uint64_t hash = HASH(0, options->ranks, plan->shards, plan->micro_batches, options->micro_batch,
                         options->length, options->precision, options->reduce_precision,
                         options->state_precision);
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        for (int32_t at = 0; at < plan->programs[kind].count; at++) {
            const Instruction *instruction = &plan->programs[kind].items[at];
            hash = HASH(hash, kind, instruction->opcode, instruction->op, instruction->unit,
                        instruction->rank_group, instruction->slice.begin, instruction->slice.end);
            for (int32_t index = 0; index < WORKSPACE; index++) {
                const Operand *operand = &instruction->operands[index];
                if (operand->bytes)
                    hash = HASH(hash, index, operand->offset, operand->bytes);
            }
        }
    }
    return hash;
}
