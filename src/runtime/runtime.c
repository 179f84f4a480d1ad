// Sets up a rank's memory for a plan, and runs steps and evaluations on it.
#include "plan/explain.h"
#include "runtime/internal.h"

// Gives an upper bound on the instructions in a step or an evaluation.
static int64_t step_length(const Plan *plan) {
    int64_t longest = 0;
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++)
        longest = size_max(longest, plan->programs[kind].count);
    return longest * (plan->micro_batches + 1);
}

// Under --paranoid, fills the arena with NaN from `begin` on.
static void poison(Runtime *runtime, int64_t begin) {
    const RuntimeSetup *setup = &runtime->setup;
    if (!setup->paranoid)
        return;
    int64_t lent = plan_lent_bytes(setup->plan), own = size_max(0, begin - lent);
    if (setup->lender && begin < lent)
        setup->device->fill(setup->device, setup->lender->arena + begin, NAN_BYTE, lent - begin);
    setup->device->fill(setup->device, runtime->arena + own, NAN_BYTE,
                        plan_own_arena_bytes(setup->plan) - own);
}

// Most texts end long before their room in a large KV cache does.
static void spare_caches(const Runtime *runtime) {
    const Plan *plan = runtime->setup.plan;
    const Device *device = runtime->setup.device;
    const Tensor *tensors = plan->programs[PROGRAM_PREDICT].graph->tensors.items;
    for (int32_t i = 0; device->expect_sparse && i < plan->model.tensors.count; i++)
        if (tensors[i].role == TENSOR_STATE && plan->ports[i].bytes > 16 * MIB)
            device->expect_sparse(runtime_address(runtime, plan->ports[i]), plan->ports[i].bytes);
}

static Status reserve(Runtime *runtime, Error *error) {
    const RuntimeSetup *setup = &runtime->setup;
    const Plan *plan = setup->plan;
    void *arena = NULL;
    TRY(setup->device->allocate(setup->device, plan_own_arena_bytes(plan), &arena, error));
    runtime->arena = arena;
    runtime->lender_uses = NONE;
    spare_caches(runtime);
    if (setup->lender)
        runtime->offload = setup->lender->offload;
    else
        poison(runtime, plan->persistent_bytes[SPACE_DEVICE]);
    if (!setup->lender && plan->space_bytes[SPACE_OFFLOAD])
        TRY(offload_open(&runtime->offload, setup->device, setup->offload_folder,
                         plan->space_bytes[SPACE_OFFLOAD], error));
    if (setup->traced)
        runtime->spans = POOL_NEW(&runtime->pool, TraceSpan, step_length(plan));
    TRY(POOL_STATUS(&runtime->pool, error));
    return executor_prepare(runtime, error);
}

Status runtime_create(const RuntimeSetup *setup, Runtime **runtime, Error *error) {
    Pool pool = {0};
    Runtime *made = POOL_NEW(&pool, Runtime, 1);
    *runtime = NULL;
    if (!made)
        return FAIL_NO_MEMORY(error);
    made->pool = pool;
    made->setup = *setup;
    made->shard = setup->rank % setup->plan->shards;
    Status status = reserve(made, error);
    if (status == STATUS_OK)
        *runtime = made;
    else
        runtime_destroy(made);
    return status;
}

void runtime_destroy(Runtime *runtime) {
    if (!runtime)
        return;
    // Queued work may still point into the runtime.
    Device *device = runtime->setup.device;
    device->finish(device, IGNORED_ERROR);
    if (!runtime->setup.lender)
        offload_close(&runtime->offload);
    else if (runtime->arena)
        device->release(device, runtime->arena);
    pool_free(&runtime->pool);
}

void runtime_begin_step(Runtime *runtime, const StepSettings *settings) {
    const Plan *plan = runtime->setup.plan;
    Device *device = runtime->setup.device;
    runtime->span_count = 0;
    runtime->rounding_key = settings->rounding_key;
    device->upload(device, runtime_address(runtime, plan->settings), settings, sizeof *settings);
    device->fill(device, runtime_address(runtime, plan->loss), 0, plan->loss.bytes);
    device->fill(device, runtime_address(runtime, plan->squares), 0, sizeof(ExactSum));
}

Status runtime_write_input(Runtime *runtime, int32_t tensor, const void *values, int64_t tokens,
                           Error *error) {
    const Plan *plan = runtime->setup.plan;
    Device *device = runtime->setup.device;
    const Tensor *input = &plan->model.tensors.items[tensor];
    if (input->role != TENSOR_INPUT || tokens < 1 || tokens > plan_tokens(plan))
        return FAIL(error, STATUS_FAILED,
                    "%s is no input of the plan with room for that many tokens", input->name);
    device->upload(device, runtime_address(runtime, plan->ports[tensor]), values,
                   tensor_bytes(input->shape, plan->options.precision, tokens));
    return STATUS_OK;
}

static Status run_micro_batch(Runtime *runtime, ProgramKind kind, const Batch *batch,
                              Error *error) {
    const Plan *plan = runtime->setup.plan;
    const PlanOptions *options = &plan->options;
    if (batch->rows < 1 || batch->rows > options->micro_batch || batch->length < 1 ||
        batch->length > options->length)
        return FAIL(
            error, STATUS_BAD_INPUT,
            "a micro-batch of %d rows of %d is outside the plan, which allows %d rows of %d",
            batch->rows, batch->length, options->micro_batch, options->length);
    int64_t tokens = (int64_t)batch->rows * batch->length;
    TRY(runtime_write_input(runtime, plan->model.batch, batch->slots, tokens, error));
    executor_run(runtime, kind, batch);
    return STATUS_OK;
}

Status runtime_micro_batch(Runtime *runtime, int32_t micro_batch, int32_t micro_batches,
                           const Batch *batch, Error *error) {
    const Plan *plan = runtime->setup.plan;
    if (!plan->options.training || micro_batch < 0 || micro_batch >= micro_batches ||
        micro_batches > plan->micro_batches)
        return FAIL(error, STATUS_BAD_INPUT,
                    "micro-batch %d of %d is outside the plan, which has %d", micro_batch + 1,
                    micro_batches, plan->options.training ? plan->micro_batches : 0);
    runtime->micro_batches_left = micro_batches - 1 - micro_batch;
    return run_micro_batch(runtime, plan_micro_batch_program(micro_batch, micro_batches), batch,
                           error);
}

static void download(Runtime *runtime, void *host, Operand operand) {
    Device *device = runtime->setup.device;
    device->download(device, host, runtime_address(runtime, operand), operand.bytes);
}

void runtime_read_report(Runtime *runtime, int32_t tensor, void *values) {
    download(runtime, values, runtime->setup.plan->ports[tensor]);
}

static Status finish_with_loss(Runtime *runtime, double sums[LOSS_SUM_COUNT], Error *error) {
    ExactSum exact[LOSS_SUM_COUNT] = {{{0}}};
    download(runtime, exact, runtime->setup.plan->loss);
    for (LossSum sum = 0; sum < LOSS_SUM_COUNT; sum++)
        sums[sum] = exact_sum_value(&exact[sum]);
    return runtime->setup.device->finish(runtime->setup.device, error);
}

Status runtime_end_step(Runtime *runtime, StepResult *result, Error *error) {
    executor_run(runtime, PROGRAM_UPDATE, &(Batch){0});
    Clipping clipping = {0};
    download(runtime, &clipping, runtime->setup.plan->clipping);
    *result = (StepResult){.gradient_norm = clipping.gradient_norm, .skipped = clipping.skip};
    return finish_with_loss(runtime, result->sums, error);
}

static Status run_forward_pass(Runtime *runtime, ProgramKind kind, const Batch *batch,
                               uint64_t dropout_key, Error *error) {
    if (runtime->setup.plan->programs[kind].count == 0)
        return FAIL(error, STATUS_FAILED, "the plan has no %s", program_name(kind));
    runtime_begin_step(runtime, &(StepSettings){.dropout_key = dropout_key});
    return run_micro_batch(runtime, kind, batch, error);
}

Status runtime_evaluate(Runtime *runtime, const Batch *batch, double sums[LOSS_SUM_COUNT],
                        Error *error) {
    TRY(run_forward_pass(runtime, PROGRAM_EVALUATE, batch, 0, error));
    return finish_with_loss(runtime, sums, error);
}

Status runtime_predict(Runtime *runtime, const Batch *batch, const StepSettings *step, void *output,
                       Error *error) {
    const Plan *plan = runtime->setup.plan;
    bool rehearses = step && plan->programs[PROGRAM_REHEARSE].count > 0;
    TRY(run_forward_pass(runtime, rehearses ? PROGRAM_REHEARSE : PROGRAM_PREDICT, batch,
                         rehearses ? step->dropout_key : 0, error));
    Operand used = plan->ports[plan->prediction];
    used.bytes = tensor_bytes(plan->model.tensors.items[plan->prediction].shape,
                              plan->options.precision, (int64_t)batch->rows * batch->length);
    download(runtime, output, used);
    return runtime->setup.device->finish(runtime->setup.device, error);
}

Status runtime_generate(Runtime *runtime, const Batch *batch, float *logits, Error *error) {
    const Plan *plan = runtime->setup.plan;
    const PlanOptions *options = &plan->options;
    int64_t wanted = 0;
    for (const Slot *slot = batch->slots; slot < batch->slots + batch->length; slot++) {
        wanted += slot->target != NO_TARGET;
        if (slot->example < 0 || slot->example >= options->sequences || slot->position < 0 ||
            slot->position >= options->positions || wanted > options->sequences)
            return FAIL(
                error, STATUS_FAILED,
                "position %d of sequence %d is outside the plan, which has %d sequences of %d",
                slot->position, slot->example, options->sequences, options->positions);
    }
    if (options->lender && runtime_is_stale(runtime))
        return FAIL(error, STATUS_FAILED, "the model has run since its weights were gathered");
    TRY(run_forward_pass(runtime, PROGRAM_PREDICT, batch, 0, error));
    Operand used = plan->ports[plan->prediction];
    used.bytes = used.bytes / options->sequences * wanted;
    download(runtime, logits, used);
    return runtime->setup.device->finish(runtime->setup.device, error);
}

bool runtime_is_stale(const Runtime *guest) {
    return guest->lender_uses != guest->setup.lender->uses;
}

Status runtime_refresh(Runtime *guest, Error *error) {
    guest->span_count = 0;
    guest->lender_uses = guest->setup.lender->uses;
    poison(guest, guest->setup.plan->options.lender->kept_bytes);
    executor_run(guest, PROGRAM_UPDATE, &(Batch){0});
    return guest->setup.device->finish(guest->setup.device, error);
}

const Plan *runtime_plan(const Runtime *runtime) {
    return runtime->setup.plan;
}

const TraceSpan *runtime_trace(const Runtime *runtime, int64_t *count) {
    *count = runtime->span_count;
    return runtime->spans;
}
