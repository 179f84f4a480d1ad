// Runs the plan's programs: optimizer steps and evaluation.
#include "base/random.h"
#include "engine/engine.h"

#include <inttypes.h>
#include <math.h>

StepSettings step_settings(const Options *options, const Counters *counters, int64_t terms,
                           double learning_rate) {
    double t = (double)(counters->updates + 1);
    return (StepSettings){
        .dropout_key =
            random_key((uint64_t)options->seed, RANDOM_DROPOUT, (uint64_t)counters->steps + 1),
        .rounding_key =
            random_key((uint64_t)options->seed, RANDOM_ROUNDING, (uint64_t)counters->steps + 1),
        .gradient_scale = (float)(counters->scaler.scale / (double)terms),
        .inverse_loss_scale = (float)(1 / counters->scaler.scale),
        .clip = (float)options->clip,
        .z_loss = (float)options->z_loss,
        .learning_rate = (float)learning_rate,
        .decay_factor = (float)(1 - learning_rate * options->weight_decay),
        .beta1 = (float)options->beta1,
        .beta2 = (float)options->beta2,
        .one_minus_beta1 = (float)(1 - options->beta1),
        .one_minus_beta2 = (float)(1 - options->beta2),
        .epsilon = (float)options->adam_eps,
        .step_size = (float)(learning_rate / (1 - pow(options->beta1, t))),
        .correction2_root = (float)sqrt(1 - pow(options->beta2, t)),
        .muon_epsilon = (float)MUON_EPSILON,
    };
}

static Status accumulate(Engine *engine, const MicroBatches *rows, Error *error) {
    expert_sums_clear(&engine->expert_sums);
    for (int32_t index = 0; index < rows->count; index++) {
        Batch batch = rows->fill(rows->context, index);
        TRY(runtime_micro_batch(engine->runtime, index, rows->count, &batch, error));
        int64_t targets = count_targets(batch.slots, (int64_t)batch.rows * batch.length);
        expert_sums_add(&engine->expert_sums, engine->runtime,
                        (double)targets / (double)rows->targets);
        if (index == 0)
            health_keep_batch(&engine->health, &batch);
    }
    return rows->approve ? engine->device->finish(engine->device, error) : STATUS_OK;
}

static Status in_step(Engine *engine, Status status, Error *error) {
    if (status != STATUS_OK)
        error_prefix(error, "step %" PRId64, engine->counters.steps + 1);
    return engine_alone(engine, status, error);
}

Status engine_step(Engine *engine, const MicroBatches *rows, double learning_rate,
                   StepOutcome *outcome, Error *error) {
    Counters *counters = &engine->counters;
    *outcome = (StepOutcome){.loss = NAN,
                             .gradient_norm = NAN,
                             .accuracy = NAN,
                             .loss_scale = counters->scaler.scale,
                             .skipped = true};
    if (rows->targets > 0) {
        int64_t terms = rows->weighted ? 1 : rows->terms;
        StepSettings settings = step_settings(engine->options, counters, terms, learning_rate);
        // A caller's own loss gets no auxiliary term.
        const Op *balance =
            rows->weighted ? NULL : graph_first_op(&engine->model.graph, OP_BALANCE);
        if (balance)
            settings.balance_scale = (float)(counters->scaler.scale / (double)rows->targets);
        runtime_begin_step(engine->runtime, &settings);
        TRY(in_step(engine, accumulate(engine, rows, error), error));
        if (rows->approve)
            TRY(rows->approve(rows->context, error));
        StepResult result;
        TRY(in_step(engine, runtime_end_step(engine->runtime, &result, error), error));
        Status status =
            expert_sums_finish(&engine->expert_sums, engine->world, &outcome->experts, error);
        TRY(in_step(engine, status, error));
        outcome->experts.balances = balance;
        outcome->loss = result.sums[LOSS_TOTAL] / (double)terms +
                        (balance ? balance->attributes.scale * outcome->experts.aux_loss : 0);
        if (!isfinite(outcome->loss))
            outcome->experts.aux_loss = outcome->loss;
        outcome->accuracy = result.sums[LOSS_CORRECT] / (double)rows->terms;
        outcome->gradient_norm = result.gradient_norm;
        outcome->skipped = result.skipped;
        loss_scaler_record(&counters->scaler, result.skipped, isfinite(outcome->loss));
        // Divergence is judged against guessing and against evaluations, which have no z-loss.
        health_record_step(engine, result.sums[LOSS_CROSS_ENTROPY] / (double)rows->terms,
                           rows->weighted);
    }
    counters->steps++;
    counters->draws = 0;
    counters->updates += !outcome->skipped;
    return STATUS_OK;
}

double evaluation_loss(const Evaluation *evaluation) {
    return evaluation->terms > 0 ? evaluation->loss_sum / (double)evaluation->terms : NAN;
}

double evaluation_accuracy(const Evaluation *evaluation) {
    return evaluation->terms > 0 ? evaluation->correct / (double)evaluation->terms : NAN;
}

Status engine_evaluate(Engine *engine, const MicroBatches *rows, Evaluation *evaluation,
                       Error *error) {
    for (int32_t index = 0; rows->targets > 0 && index < rows->count; index++) {
        Batch batch = rows->fill(rows->context, index);
        if (rows->approve)
            TRY(rows->approve(rows->context, error));
        double sums[LOSS_SUM_COUNT];
        TRY(engine_alone(engine, runtime_evaluate(engine->runtime, &batch, sums, error), error));
        TRY(trace_append(engine, error));
        evaluation->loss_sum += sums[LOSS_CROSS_ENTROPY];
        evaluation->correct += sums[LOSS_CORRECT];
    }
    evaluation->targets += rows->targets;
    evaluation->terms += rows->terms;
    return STATUS_OK;
}

Status engine_give_values(Engine *engine, const MicroBatches *rows, bool dropout, TakeValues *take,
                          Error *error) {
    StepSettings next = step_settings(engine->options, &engine->counters, 1, 0);
    for (int32_t index = 0; rows->targets > 0 && index < rows->count; index++) {
        Batch batch = rows->fill(rows->context, index);
        if (rows->approve)
            TRY(rows->approve(rows->context, error));
        Status status =
            runtime_predict(engine->runtime, &batch, dropout ? &next : NULL, engine->values, error);
        TRY(engine_alone(engine, status, error));
        take(rows->context, &batch, engine->values);
    }
    return STATUS_OK;
}
