// Steps and evaluation on the caller's rows.
#include "api/handles.h"

#include "comm/world_guest.h"
#include "job/run_library.h"

#include <float.h>
#include <math.h>

// Ranks do not compare their statuses while a program runs, so the others may wait for ever.
static Status settle_alone(sl_trainer *trainer, Status status, Error *error) {
    if (status != STATUS_OK && trainer->world.size > 1) {
        world_mark_stranded(&trainer->world);
        error_prefix(error, "rank %d", trainer->world.rank);
    }
    return trainer_settle(trainer, status, error);
}

static Status step_on_rows(sl_trainer *trainer, double learning_rate, StepOutcome *outcome,
                           Error *error) {
    MicroBatches micro_batches;
    TRY(feeder_divide(&trainer->feeder, &micro_batches, error));
    TRY(trainer_step(&trainer->run.trainer, &micro_batches, learning_rate, outcome, error));
    run_note_step(&trainer->run, learning_rate, outcome->loss);
    trainer->gradient_scale = micro_batches.targets > 0 ? outcome->loss_scale : 0;
    return STATUS_OK;
}

static Status step(sl_trainer *trainer, Rows rows, double learning_rate, StepOutcome *outcome,
                   Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    Status verdict =
        learning_rate >= 0 && learning_rate <= FLT_MAX
            ? feeder_check(&trainer->feeder, rows, error)
            : FAIL(error, STATUS_BAD_INPUT, "the learning rate must be from 0 to %g, not %g",
                   FLT_MAX, learning_rate);
    TRY(trainer_meet(trainer, ACTION_STEP, verdict, &learning_rate, sizeof learning_rate, call));
    return settle_alone(trainer, step_on_rows(trainer, learning_rate, outcome, error), error);
}

sl_status sl_trainer_step(sl_trainer *trainer, const int64_t *tokens, const int64_t *labels,
                          const int64_t *mask, int64_t rows, int64_t length, double learning_rate,
                          double *loss, double *gradient_norm, int *skipped) {
    Call call;
    call_begin(&call);
    StepOutcome outcome = {0};
    Status status =
        step(trainer, (Rows){tokens, labels, mask, rows, length}, learning_rate, &outcome, &call);
    if (status == STATUS_OK && loss)
        *loss = outcome.loss;
    if (status == STATUS_OK && gradient_norm)
        *gradient_norm = outcome.gradient_norm;
    if (status == STATUS_OK && skipped)
        *skipped = outcome.skipped;
    return call_end(&call, status);
}

static Status evaluate_rows(sl_trainer *trainer, Evaluation *evaluation, Error *error) {
    MicroBatches micro_batches;
    TRY(feeder_divide(&trainer->feeder, &micro_batches, error));
    double loss_sum = 0;
    for (int32_t micro_batch = 0;
         micro_batches.targets > 0 && micro_batch < micro_batches.micro_batches; micro_batch++) {
        Batch batch;
        double micro_batch_sum = 0;
        TRY(micro_batches.fill(micro_batches.context, micro_batch, &batch, error));
        TRY(runtime_evaluate(trainer->run.trainer.runtime, &batch, &micro_batch_sum, error));
        loss_sum += micro_batch_sum;
    }
    *evaluation =
        (Evaluation){micro_batches.targets > 0 ? loss_sum / (double)micro_batches.targets : NAN,
                     micro_batches.targets};
    return STATUS_OK;
}

static Status evaluate(sl_trainer *trainer, Rows rows, Evaluation *evaluation, Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    Status verdict = feeder_check(&trainer->feeder, rows, error);
    TRY(trainer_meet(trainer, ACTION_EVALUATE, verdict, NULL, 0, call));
    return settle_alone(trainer, evaluate_rows(trainer, evaluation, error), error);
}

sl_status sl_trainer_evaluate(sl_trainer *trainer, const int64_t *tokens, const int64_t *labels,
                              const int64_t *mask, int64_t rows, int64_t length, double *loss,
                              int64_t *targets) {
    Call call;
    call_begin(&call);
    Evaluation evaluation = {0};
    Status status =
        evaluate(trainer, (Rows){tokens, labels, mask, rows, length}, &evaluation, &call);
    if (status == STATUS_OK && loss)
        *loss = evaluation.loss;
    if (status == STATUS_OK && targets)
        *targets = evaluation.tokens;
    return call_end(&call, status);
}
