// Drives the runtime directly, with packed rows of uneven length.
#include "support/trial.h"

#include "runtime/runtime.h"
#include "support/toy.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_ROWS = 64 };

typedef struct {
    const TrialMachine *machine;
    const Plan *plan;
    const World *world;
    uint64_t seed;
    Runtime *runtime;
    Slot slots[MAX_ROWS * TOY_POSITIONS];
    float initial[TRIAL_MAX_WEIGHTS];
    int64_t bits[TRIAL_MAX_WEIGHTS];
} Trial;

static Status load(Trial *trial, Error *error) {
    const Graph *graph = &trial->plan->model;
    if (graph_parameter_count(graph, false) > TRIAL_MAX_WEIGHTS)
        return FAIL(error, STATUS_FAILED, "the model is too large for a trial");
    Dice dice = {trial->seed, 1U << 30};
    float *values = trial->initial;
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        for (int64_t element = 0; element < parameter_elements(parameter); element++) {
            float value = 0.3F * dice_real(&dice);
            value += parameter->initial.kind == INITIAL_CONSTANT ? parameter->initial.value : 0;
            // Exact in every type, so that a frozen parameter's change is 0.
            values[element] = fp16_to_float(fp16_from_float(bf16_to_float(bf16_from_float(value))));
        }
        Range held = runtime_held_range(trial->runtime, parameter->parameter_group);
        TRY(runtime_write_state(trial->runtime, STATE_MASTER, parameter->parameter_group, held,
                                values + held.begin, error));
        values += parameter_elements(parameter);
    }
    return STATUS_OK;
}

// Two examples, the first perhaps empty, and then padding.
static void fill_row(const Trial *trial, int32_t step, int32_t row, Slot *slots) {
    const Graph *graph = &trial->plan->model;
    int32_t vocabulary = (int32_t)graph->ops.items[0].attributes.vocabulary;
    int32_t length = trial->plan->options.length;
    Dice dice = {trial->seed, (uint32_t)(step * MAX_ROWS + row + 1) << 12};
    int32_t used = dice_between(&dice, (length + 1) / 2, length);
    int32_t second = dice_between(&dice, 0, used - 1);
    bool pairs = graph->ops.items[graph->ops.count - 1].kind == OP_PAIR_LOSS;
    float second_weight = pairs && second > 0 ? -1 : 0.75F;
    for (int32_t at = 0; at < length; at++) {
        int32_t token = dice_between(&dice, 0, vocabulary - 1);
        int32_t target = dice_between(&dice, 0, vocabulary - 1);
        slots[at] = at >= used ? (Slot){.target = NO_TARGET}
                    : at < second
                        ? (Slot){token, at % 3 ? target : NO_TARGET, at, 2 * row, 1, 0.5F}
                        : (Slot){token, target, at - second, 2 * row + 1, second_weight, 0};
    }
}

// Rows are dealt to the ranks in turn.
static Batch fill_micro_batch(Trial *trial, int32_t step, int64_t rows, int32_t micro_batch) {
    const PlanOptions *options = &trial->plan->options;
    Batch batch = {0, options->length, trial->slots};
    for (; batch.rows < options->micro_batch; batch.rows++) {
        int32_t row =
            (micro_batch * options->micro_batch + batch.rows) * options->ranks + trial->world->rank;
        if (row >= rows)
            break;
        fill_row(trial, step, row, &trial->slots[(int64_t)batch.rows * batch.length]);
    }
    if (batch.rows)
        return batch;
    trial->slots[0] = (Slot){.target = NO_TARGET};
    return (Batch){1, 1, trial->slots};
}

// Only rank 0 has a row. Its predictions, without dropout and with it, count as part of the loss.
static Status evaluate(Trial *trial, const StepSettings *step, Outcome *outcome, Error *error) {
    Batch batch = fill_micro_batch(trial, TRIAL_STEPS, 1, 0);
    double sums[LOSS_SUM_COUNT];
    TRY(runtime_evaluate(trial->runtime, &batch, sums, error));
    outcome->evaluation = sums[LOSS_CROSS_ENTROPY];
    for (int drops = 0; drops < 2; drops++) {
        float values[TOY_POSITIONS];
        TRY(runtime_predict(trial->runtime, &batch, drops ? step : NULL, values, error));
        for (int32_t at = 0; at < batch.length; at++)
            outcome->evaluation += fabsf(values[at]);
    }
    return world_broadcast(trial->world, 0, &outcome->evaluation, sizeof(double), error);
}

static Status take_step(Trial *trial, int32_t step, Outcome *outcome, Error *error) {
    const PlanOptions *options = &trial->plan->options;
    int64_t rows = step == 1 ? 1 : options->batch_rows; // a short step between two full ones
    int32_t micro_batches =
        (int32_t)divide_up(divide_up(rows, options->ranks), options->micro_batch);
    // Adam's epsilon is large, or it would turn rounding in a tiny gradient into a whole step.
    // So is Muon's, whose iteration would do the same with a tiny singular value.
    StepSettings settings = {.dropout_key = trial->seed + (uint64_t)step,
                             .gradient_scale = 64.0F / (float)(rows * options->length),
                             .inverse_loss_scale = 1.0F / 64,
                             .clip = 1,
                             .z_loss = 0.01F,
                             .learning_rate = 0.1F,
                             .decay_factor = 0.999F,
                             .beta1 = 0.9F,
                             .beta2 = 0.99F,
                             .one_minus_beta1 = 0.1F,
                             .one_minus_beta2 = 0.01F,
                             .epsilon = 0.1F,
                             .step_size = 0.1F,
                             .correction2_root = 1,
                             .muon_epsilon = 10};
    const int64_t *stalls = trial->machine->stalls;
    int64_t earlier_stalls = stalls ? *stalls : 0;
    runtime_begin_step(trial->runtime, &settings);
    for (int32_t micro_batch = 0; micro_batch < micro_batches; micro_batch++) {
        Batch batch = fill_micro_batch(trial, step, rows, micro_batch);
        TRY(runtime_micro_batch(trial->runtime, micro_batch, micro_batches, &batch, error));
    }
    StepResult result;
    TRY(runtime_end_step(trial->runtime, &result, error));
    if (stalls && *stalls > earlier_stalls + 1)
        return FAIL(error, STATUS_FAILED, "the host waited in the middle of step %d", step + 1);
    outcome->losses[step] = result.sums[LOSS_TOTAL];
    outcome->norms[step] = result.gradient_norm;
    if (result.skipped)
        return FAIL(error, STATUS_FAILED, "step %d was not finite", step + 1);
    if (step > 0)
        return STATUS_OK;
    return evaluate(trial, &settings, outcome, error);
}

// Takes each element from its last holder, so that a replica that strays is seen.
static Status collect(Trial *trial, Outcome *outcome, Error *error) {
    const Plan *plan = trial->plan;
    int32_t rank = trial->world->rank;
    int64_t first = 0;
    for (int32_t i = 0; i < plan->model.parameter_groups.count; i++) {
        Range own = runtime_shard_range(trial->runtime, i, rank % plan->shards);
        float *values = outcome->changes + first;
        TRY(runtime_read_state(trial->runtime, STATE_MASTER, i, own, values + own.begin, error));
        for (int64_t at = own.begin; at < own.end && rank >= plan->options.ranks - plan->shards;
             at++)
            trial->bits[first + at] = float_bits(values[at]);
        first += plan->model.parameter_groups.items[i].elements;
    }
    outcome->weight_count = first;
    TRY(world_combine(trial->world, COMBINE_SUM, trial->bits, (int32_t)first, error));
    for (int64_t at = 0; at < first; at++)
        outcome->changes[at] = float_from_bits((uint32_t)trial->bits[at]) - trial->initial[at];
    return STATUS_OK;
}

static Status train(Trial *trial, RuntimeSetup *setup, Outcome *outcome, Error *error) {
    TRY(hardware_open(&trial->machine->hardware, trial->world, trial->plan->target.threads,
                      trial->plan->shards, &setup->device, &setup->communicator, error));
    TRY(runtime_create(setup, &trial->runtime, error));
    TRY(load(trial, error));
    for (int32_t step = 0; step < TRIAL_STEPS; step++)
        TRY(take_step(trial, step, outcome, error));
    return collect(trial, outcome, error);
}

Status trial_run_on(const TrialMachine *machine, const Plan *plan, const World *world,
                    uint64_t seed, bool paranoid, Outcome *outcome, Error *error) {
    Trial *trial = calloc(1, sizeof *trial);
    if (!trial)
        return FAIL_NO_MEMORY(error);
    trial->machine = machine;
    trial->plan = plan;
    trial->world = world;
    trial->seed = seed;
    RuntimeSetup setup = {
        .plan = plan, .rank = world->rank, .offload_folder = ".", .paranoid = paranoid};
    Status status = train(trial, &setup, outcome, error);
    runtime_destroy(trial->runtime);
    if (setup.communicator)
        setup.communicator->destroy(setup.communicator);
    if (setup.device)
        setup.device->destroy(setup.device);
    free(trial);
    return status;
}

Status trial_run(const Plan *plan, const World *world, uint64_t seed, bool paranoid,
                 Outcome *outcome, Error *error) {
    return trial_run_on(&(TrialMachine){0}, plan, world, seed, paranoid, outcome, error);
}

bool outcomes_are_identical(const Outcome *a, const Outcome *b) {
    size_t bytes = offsetof(Outcome, changes) + (size_t)a->weight_count * sizeof(float);
    return memcmp((const char *)a, (const char *)b, bytes) == 0;
}

// In fp32 the orders of sums differ in the last bits. Once a 16-bit type rounds, some values land
// on its other neighbour, which for bf16 is 2^-8 away. A lost row or rank is a matter of 10% or
// more.
Status outcomes_check_close(const Outcome *a, const Outcome *b, const PlanOptions *options,
                            Error *error) {
    bool fp32 = options->precision == TYPE_FP32 && options->reduce_precision == TYPE_FP32;
    double tolerance = fp32 ? 1e-4 : 3e-2;
    double distance = 0;
    double size = 0;
    for (int64_t i = 0; i < a->weight_count; i++) {
        distance += pow(a->changes[i] - b->changes[i], 2);
        size += pow(b->changes[i], 2);
    }
    bool close = size > 0 && sqrt(distance / size) <= tolerance &&
                 fabs(a->evaluation / b->evaluation - 1) <= tolerance / 10;
    for (int32_t step = 0; step < TRIAL_STEPS; step++)
        close = close && fabs(a->losses[step] / b->losses[step] - 1) <= tolerance / 10 &&
                fabs(a->norms[step] / b->norms[step] - 1) <= tolerance;
    if (!close)
        return FAIL(error, STATUS_FAILED, "the results differ: weights' changes by %g",
                    sqrt(distance / size));
    return STATUS_OK;
}
