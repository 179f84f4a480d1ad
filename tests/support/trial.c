// Drives the runtime directly, with packed rows of uneven length.
#include "support/trial.h"

#include "plan/verify/verify.h"
#include "runtime/runtime.h"
#include "support/damage.h"
#include "support/toy.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_ROWS = 64, MOST_LOGITS = 1024 };
enum { MOST_GENERATED = 7 }; // tokens, which is more than any window

typedef struct {
    const TrialMachine *machine;
    const Plan *plan;
    const World *world;
    uint64_t seed;
    Runtime *runtime;
    Slot slots[MAX_ROWS * TOY_POSITIONS];
    float logits[2 * MOST_LOGITS];
    float initial[TRIAL_MAX_WEIGHTS];
    int64_t bits[TRIAL_MAX_WEIGHTS];
} Trial;

static Status load_quantized(const Trial *trial, int32_t group, Range held, const float *values,
                             Error *error) {
    static Nf4Block blocks[TRIAL_MAX_WEIGHTS / NF4_BLOCK + 1];
    nf4_quantize(blocks, values, trial->plan->model.parameter_groups.items[group].elements);
    int64_t skipped = held.begin * type_size(trial->plan->options.precision);
    return runtime_write_quantized(trial->runtime, group, held, (char *)blocks + skipped, error);
}

static Status load(Trial *trial, Error *error) {
    const Graph *graph = &trial->plan->model;
    if (graph_parameter_count(graph, false) > TRIAL_MAX_WEIGHTS ||
        graph->ops.items[0].attributes.vocabulary > MOST_LOGITS)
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
        int32_t group = parameter->parameter_group;
        TRY(graph->parameter_groups.items[group].quantized
                ? load_quantized(trial, group, held, values, error)
                : runtime_write_state(trial->runtime, STATE_MASTER, group, held,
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

// With `spoils`, it is the first of a few damaged plans that the verifier lets through, if any.
static Status plan_guest(const Trial *trial, Plan *guest, Error *error) {
    const Plan *lender = trial->plan;
    Dice dice = {trial->seed, 1U << 29};
    PlanOptions options = plan_as_guest(lender);
    options.sequences = 2;
    options.positions = lender->options.length;
    options.length = dice_between(&dice, 2, 8);
    options.copies_weights = (trial->seed + (uint64_t)lender->options.wrap) % 2;
    for (int32_t tries = trial->machine->spoils ? 8 : 0;; tries--) {
        TRY(plan_compile(&lender->model, &options, &lender->target, guest, error));
        if (tries == 0)
            return STATUS_OK;
        damage_at_random(&dice, guest);
        if (plan_verify(guest, error) == STATUS_OK)
            return STATUS_OK;
        plan_free(guest);
    }
}

// Gives the logit of each slot's target less that of token 0. One sequence takes a token at a time,
// and another as many as fit beside it, so the last of the two must agree.
static Status read_twice(Runtime *guest, const Slot *text, int32_t length, int32_t vocabulary,
                         float *logits, double *margins, Error *error) {
    int32_t room = runtime_plan(guest)->options.length;
    for (int32_t at = 0, ahead = 0; at < length; at++) {
        Slot slots[TOY_POSITIONS] = {text[at]};
        slots[0].reference = (float)length;
        Batch batch = {1, 1, slots};
        for (; batch.length < room && ahead < length; ahead++)
            slots[batch.length++] = (Slot){
                text[ahead].token, ahead + 1 < length ? NO_TARGET : 0, ahead, 1, 0, (float)length};
        TRY(runtime_generate(guest, &batch, logits, error));
        margins[at] = logits[text[at].target] - logits[0];
        if (batch.length > 1 && ahead == length)
            margins[length] = logits[vocabulary + text[length - 1].target] - logits[vocabulary];
    }
    return STATUS_OK;
}

// Every rank generates for one text. Its margins must be those of the lender's own forward pass,
// and they count as part of the loss.
static Status generate(Trial *trial, Runtime *guest, Outcome *outcome, Error *error) {
    const PlanOptions *options = &trial->plan->options;
    int32_t vocabulary = (int32_t)trial->plan->model.ops.items[0].attributes.vocabulary;
    int32_t length = (int32_t)size_min(options->length, MOST_GENERATED);
    Slot *text = trial->slots;
    for (int32_t at = 0; at < length; at++)
        text[at] = (Slot){(7 * at + 3) % vocabulary, 1 + 5 * at % (vocabulary - 1), at, 0, 1, 0};
    double margins[TOY_POSITIONS + 1] = {0};
    TRY(runtime_refresh(guest, error));
    TRY(read_twice(guest, text, length, vocabulary, trial->logits, margins, error));
    float values[2][TOY_POSITIONS];
    TRY(runtime_predict(trial->runtime, &(Batch){1, length, text}, NULL, values[0], error));
    for (int32_t at = 0; at < length; at++)
        text[at].target = 0;
    TRY(runtime_predict(trial->runtime, &(Batch){1, length, text}, NULL, values[1], error));
    // The logits are of the order of 1, and in 16 bits each of some 30 ops rounds its result.
    double tolerance = options->precision == TYPE_FP32   ? 1e-4
                       : options->precision == TYPE_FP16 ? 0.02
                                                         : 0.16;
    for (int32_t at = 0; at <= length; at++) {
        int32_t slot = at < length ? at : length - 1;
        double wanted = values[0][slot] - values[1][slot];
        if (!(fabs(margins[at] - wanted) <= tolerance))
            return FAIL(error, STATUS_FAILED, "generation gives %g at %d, not %g", margins[at], at,
                        wanted);
        outcome->evaluation += fabs(margins[at]);
    }
    return STATUS_OK;
}

static Status host_guest(Trial *trial, RuntimeSetup setup, Outcome *outcome, Error *error) {
    Plan plan;
    Runtime *guest = NULL;
    TRY(plan_guest(trial, &plan, error));
    setup.plan = &plan;
    setup.lender = trial->runtime;
    Status status = runtime_create(&setup, &guest, error);
    if (status == STATUS_OK)
        status = generate(trial, guest, outcome, error);
    runtime_destroy(guest);
    plan_free(&plan);
    return status;
}

static Status take_step(Trial *trial, int32_t step, Outcome *outcome, Error *error) {
    const PlanOptions *options = &trial->plan->options;
    int64_t rows = step == 1 ? 1 : options->batch_rows; // a short step between two full ones
    int32_t micro_batches =
        (int32_t)divide_up(divide_up(rows, options->ranks), options->micro_batch);
    // Adam's epsilon is large, or it would turn rounding in a tiny gradient into a whole step.
    // So is Muon's, whose iteration would do the same with a tiny singular value.
    StepSettings settings = {.dropout_key = trial->seed + (uint64_t)step,
                             .rounding_key = (uint64_t)step + 1,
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
        if (plan->model.parameter_groups.items[i].quantized) { // it cannot be read back
            own = (Range){0,
                          rank % plan->shards ? 0 : plan->model.parameter_groups.items[i].elements};
            memcpy(values, trial->initial + first, (size_t)own.end * sizeof *values);
        } else {
            TRY(runtime_read_state(trial->runtime, STATE_MASTER, i, own, values + own.begin,
                                   error));
        }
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
    for (int32_t step = 0; step < TRIAL_STEPS; step++) {
        TRY(take_step(trial, step, outcome, error));
        if (step == 0)
            TRY(host_guest(trial, *setup, outcome, error));
    }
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
    bool fp32 = options->precision == TYPE_FP32 && options->reduce_precision == TYPE_FP32 &&
                options->state_precision == TYPE_FP32;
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
