// Sets up a rank's memory for a plan, and runs steps and evaluations on it.
#include "runtime/internal.h"

// Gives an upper bound on the instructions in a step or an evaluation.
static int64_t step_length(const Plan *plan) {
    int64_t longest = 0;
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++)
        longest = size_max(longest, plan->programs[kind].count);
    return longest * (plan->micro_batches + 1);
}

static Status reserve(Runtime *runtime, Error *error) {
    const RuntimeSetup *setup = &runtime->setup;
    const Plan *plan = setup->plan;
    void *arena = NULL;
    TRY(setup->device->allocate(setup->device, plan->space_bytes[SPACE_DEVICE], &arena, error));
    runtime->arena = arena;
    int64_t persistent = plan->persistent_bytes[SPACE_DEVICE];
    if (setup->paranoid)
        setup->device->fill(setup->device, runtime->arena + persistent, NAN_BYTE,
                            plan->space_bytes[SPACE_DEVICE] - persistent);
    if (plan->space_bytes[SPACE_OFFLOAD])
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
    Error ignored; // queued work may still point into the runtime
    runtime->setup.device->finish(runtime->setup.device, &ignored);
    offload_close(&runtime->offload);
    pool_free(&runtime->pool);
}

void runtime_begin_step(Runtime *runtime, const StepSettings *settings) {
    const Plan *plan = runtime->setup.plan;
    Device *device = runtime->setup.device;
    runtime->span_count = 0;
    device->upload(device, runtime_address(runtime, plan->settings), settings, sizeof *settings);
    device->fill(device, runtime_address(runtime, plan->loss), 0, sizeof(ExactSum));
    device->fill(device, runtime_address(runtime, plan->squares), 0, sizeof(ExactSum));
}

static int64_t port_bytes(const Plan *plan, int32_t tensor, int64_t tokens) {
    return tensor_bytes(plan->model.tensors.items[tensor].shape, plan->options.precision, tokens);
}

void runtime_write_input(Runtime *runtime, int32_t tensor, const void *values, int64_t tokens) {
    const Plan *plan = runtime->setup.plan;
    Device *device = runtime->setup.device;
    device->upload(device, runtime_address(runtime, plan->ports[tensor]), values,
                   port_bytes(plan, tensor, tokens));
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
    runtime_write_input(runtime, plan->model.batch, batch->slots,
                        (int64_t)batch->rows * batch->length);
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
    return run_micro_batch(runtime, plan_micro_batch_program(micro_batch, micro_batches), batch,
                           error);
}

static Status finish_with_loss(Runtime *runtime, double *loss_sum, Error *error) {
    Device *device = runtime->setup.device;
    ExactSum loss = {{0}};
    device->download(device, &loss, runtime_address(runtime, runtime->setup.plan->loss),
                     sizeof loss);
    *loss_sum = exact_sum_value(&loss);
    return device->finish(device, error);
}

Status runtime_end_step(Runtime *runtime, StepResult *result, Error *error) {
    Device *device = runtime->setup.device;
    executor_run(runtime, PROGRAM_UPDATE, &(Batch){0});
    Clipping clipping = {0};
    device->download(device, &clipping, runtime_address(runtime, runtime->setup.plan->clipping),
                     sizeof clipping);
    *result = (StepResult){.gradient_norm = clipping.gradient_norm, .skipped = clipping.skip};
    return finish_with_loss(runtime, &result->loss_sum, error);
}

Status runtime_evaluate(Runtime *runtime, const Batch *batch, double *loss_sum, Error *error) {
    runtime_begin_step(runtime, &(StepSettings){0});
    TRY(run_micro_batch(runtime, PROGRAM_EVALUATE, batch, error));
    return finish_with_loss(runtime, loss_sum, error);
}

Status runtime_predict(Runtime *runtime, const Batch *batch, void *output, Error *error) {
    Device *device = runtime->setup.device;
    const Plan *plan = runtime->setup.plan;
    runtime_begin_step(runtime, &(StepSettings){0});
    TRY(run_micro_batch(runtime, PROGRAM_EVALUATE, batch, error));
    device->download(device, output, runtime_address(runtime, plan->ports[plan->output]),
                     port_bytes(plan, plan->output, (int64_t)batch->rows * batch->length));
    return device->finish(device, error);
}

const TraceSpan *runtime_trace(const Runtime *runtime, int64_t *count) {
    *count = runtime->span_count;
    return runtime->spans;
}
