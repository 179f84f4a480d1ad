// Steps and evaluation on the caller's rows.
#include "api/handles.h"

#include <float.h>
#include <math.h>
#include <xxhash.h>

// The caller decides the data and the learning rate, so here the run's id follows the steps.
static Status step_on_rows(sl_trainer *trainer, double learning_rate, StepOutcome *outcome,
                           Error *error) {
    Engine *engine = &trainer->engine;
    MicroBatches rows;
    TRY(feeder_divide(&trainer->feeder, &rows, error));
    TRY(engine_step(engine, &rows, learning_rate, outcome, error));
    double facts[] = {learning_rate, isfinite(outcome->loss) ? outcome->loss : -1};
    engine->id = XXH3_64bits_withSeed(facts, sizeof facts, engine->id);
    trainer->gradient_scale = rows.targets > 0 ? outcome->loss_scale : 0;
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
    return trainer_settle_engine(trainer, step_on_rows(trainer, learning_rate, outcome, error),
                                 error);
}

sl_status sl_trainer_step(sl_trainer *trainer, const int64_t *tokens, const int64_t *labels,
                          const int64_t *mask, int64_t rows, int64_t length, double learning_rate,
                          double *loss, double *gradient_norm, int *skipped) {
    Call call = call_begin();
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

static Status evaluate(sl_trainer *trainer, Rows rows, Evaluation *evaluation, Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    Status verdict = feeder_check(&trainer->feeder, rows, error);
    TRY(trainer_meet(trainer, ACTION_EVALUATE, verdict, NULL, 0, call));
    MicroBatches divided;
    Status status = feeder_divide(&trainer->feeder, &divided, error);
    if (status == STATUS_OK)
        status = engine_evaluate(&trainer->engine, &divided, evaluation, error);
    return trainer_settle_engine(trainer, status, error);
}

sl_status sl_trainer_evaluate(sl_trainer *trainer, const int64_t *tokens, const int64_t *labels,
                              const int64_t *mask, int64_t rows, int64_t length, double *loss,
                              int64_t *targets) {
    Call call = call_begin();
    Evaluation evaluation = {0};
    Status status =
        evaluate(trainer, (Rows){tokens, labels, mask, rows, length}, &evaluation, &call);
    if (status == STATUS_OK && loss)
        *loss = evaluation_loss(&evaluation);
    if (status == STATUS_OK && targets)
        *targets = evaluation.targets;
    return call_end(&call, status);
}
