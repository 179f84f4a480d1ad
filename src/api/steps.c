// Steps, evaluation and log-probabilities on the caller's rows.
#include "api/handles.h"

#include <float.h>
#include <math.h>
#include <string.h>
#include <xxhash.h>

typedef struct {
    Action action;
    Rows rows;
    double learning_rate;
    const double *loss; // this rank's term of what is reported in place of the step's own; or NULL
    double *loss_out, *gradient_norm_out;
    int *skipped_out;
} StepRequest;

// A term goes in as two floats, which keep 48 of its bits. If a rank has none, the step's own loss
// stands.
static Status sum_terms(Engine *engine, const double *term, double *loss, Error *error) {
    int64_t counts[EXACT_SUM_WORDS + 1] = {[EXACT_SUM_WORDS] = !term};
    ExactSum sum = {{0}};
    if (term) {
        exact_sum_add(&sum, (float)*term);
        exact_sum_add(&sum, (float)(*term - (float)*term));
    }
    memcpy(counts, sum.words, sizeof sum.words);
    Status status = world_combine(engine->world, COMBINE_SUM, counts, COUNT_OF(counts), error);
    memcpy(sum.words, counts, sizeof sum.words);
    if (counts[EXACT_SUM_WORDS] == 0)
        *loss = exact_sum_value(&sum);
    return engine_alone(engine, status, error);
}

// The caller decides the data and the learning rate, so here the run's id follows the steps.
static Status step_on_rows(sl_trainer *trainer, const StepRequest *request, StepOutcome *outcome,
                           Error *error) {
    Engine *engine = &trainer->engine;
    MicroBatches rows;
    TRY(feeder_divide(&trainer->feeder, &rows, error));
    rows.weighted = request->action == ACTION_STEP_WEIGHTED;
    TRY(engine_step(engine, &rows, request->learning_rate, outcome, error));
    double facts[] = {request->learning_rate, isfinite(outcome->loss) ? outcome->loss : -1};
    engine->id = XXH3_64bits_withSeed(facts, sizeof facts, engine->id);
    trainer->gradient_scale = rows.targets > 0 ? outcome->loss_scale : 0;
    return rows.weighted ? sum_terms(engine, request->loss, &outcome->loss, error) : STATUS_OK;
}

static Status check_step(sl_trainer *trainer, const StepRequest *request, Error *error) {
    const Rows *rows = &request->rows;
    if (!(request->learning_rate >= 0 && request->learning_rate <= FLT_MAX))
        return FAIL(error, STATUS_BAD_INPUT, "the learning rate must be from 0 to %g, not %g",
                    FLT_MAX, request->learning_rate);
    TRY(feeder_check(&trainer->feeder, *rows, error));
    if (request->action == ACTION_STEP)
        return STATUS_OK;
    if (!rows->weights && rows->count * rows->length > 0)
        return FAIL(error, STATUS_BAD_INPUT, "weights is NULL");
    if (request->loss && !(fabs(*request->loss) <= FLT_MAX))
        return FAIL(error, STATUS_BAD_INPUT, "the loss is %g; it must be finite", *request->loss);
    if (trainer->options.z_loss > 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--z-loss is a mean over targets, so it does not combine with weights or a "
                    "loss function; leave it out");
    return STATUS_OK;
}

// `verdict` is this rank's on the arguments so far.
static Status step(sl_trainer *trainer, const StepRequest *request, Status verdict, Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    if (verdict == STATUS_OK)
        verdict = check_step(trainer, request, error);
    TRY(trainer_meet(trainer, request->action, verdict, &request->learning_rate, sizeof(double),
                     call));
    StepOutcome outcome = {0};
    TRY(trainer_settle_engine(trainer, step_on_rows(trainer, request, &outcome, error), error));
    if (request->loss_out)
        *request->loss_out = outcome.loss;
    if (request->gradient_norm_out)
        *request->gradient_norm_out = outcome.gradient_norm;
    if (request->skipped_out)
        *request->skipped_out = outcome.skipped;
    return STATUS_OK;
}

sl_status sl_trainer_step(sl_trainer *trainer, const int64_t *tokens, const int64_t *labels,
                          const int64_t *mask, int64_t rows, int64_t length, double learning_rate,
                          double *loss, double *gradient_norm, int *skipped) {
    Call call = call_begin();
    StepRequest request = {ACTION_STEP,   {tokens, labels, mask, rows, length, NULL},
                           learning_rate, NULL,
                           loss,          gradient_norm,
                           skipped};
    return call_end(&call, step(trainer, &request, STATUS_OK, &call));
}

static Status read_batch(const sl_batch *given, sl_batch *batch, Error *error) {
    return call_read_struct(batch, sizeof *batch, given, "batch", error);
}

static Rows rows_of(const sl_batch *batch, const float *weights) {
    return (Rows){batch->tokens, batch->labels, batch->mask, batch->rows, batch->length, weights};
}

sl_status sl_trainer_step_weighted(sl_trainer *trainer, const sl_batch *batch, double learning_rate,
                                   double *loss, double *gradient_norm, int *skipped) {
    Call call = call_begin();
    sl_batch own;
    Status verdict = read_batch(batch, &own, &call.error);
    StepRequest request = {ACTION_STEP_WEIGHTED,
                           rows_of(&own, own.weights),
                           learning_rate,
                           own.loss,
                           loss,
                           gradient_norm,
                           skipped};
    return call_end(&call, step(trainer, &request, verdict, &call));
}

// Given an `owner`, it allocates the log-probabilities there, and as many again after them.
static Status check_logprobs(sl_trainer *trainer, const sl_batch *batch, Pool *owner,
                             float **logprobs, Error *error) {
    TRY(feeder_check(&trainer->feeder, rows_of(batch, NULL), error));
    int64_t count = batch->rows * batch->length;
    if (owner) {
        *logprobs = POOL_NEW(owner, float, 2 * count + 1);
        return POOL_STATUS(owner, error);
    }
    return *logprobs || count == 0 ? STATUS_OK : FAIL(error, STATUS_BAD_INPUT, "logprobs is NULL");
}

static Status give_logprobs(sl_trainer *trainer, const sl_batch *batch, Status verdict, Pool *owner,
                            float **logprobs, Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    if (verdict == STATUS_OK)
        verdict = check_logprobs(trainer, batch, owner, logprobs, error);
    bool dropout = batch->dropout != 0;
    TRY(trainer_meet(trainer, ACTION_LOGPROBS, verdict, &dropout, sizeof dropout, call));
    if (*logprobs) // which a rank without rows need not give
        memset(*logprobs, 0, (size_t)(batch->rows * batch->length) * sizeof(float));
    trainer->feeder.logprobs = *logprobs;
    MicroBatches rows;
    Status status = feeder_divide(&trainer->feeder, &rows, error);
    if (status == STATUS_OK)
        status = engine_give_values(&trainer->engine, &rows, dropout, feeder_take_values, error);
    return trainer_settle_engine(trainer, status, error);
}

sl_status sl_trainer_logprobs(sl_trainer *trainer, const sl_batch *batch, float *logprobs) {
    Call call = call_begin();
    sl_batch own;
    Status verdict = read_batch(batch, &own, &call.error);
    return call_end(&call, give_logprobs(trainer, &own, verdict, NULL, &logprobs, &call));
}

// The function runs between two calls, and so in the caller's own locale and floating-point mode.
sl_status sl_trainer_step_with_loss(sl_trainer *trainer, const sl_batch *batch,
                                    sl_loss_function *function, void *context, double learning_rate,
                                    double *loss, double *gradient_norm, int *skipped) {
    Call call = call_begin();
    Pool pool = {0};
    sl_batch own;
    float *logprobs = NULL;
    Status verdict = read_batch(batch, &own, &call.error);
    if (verdict == STATUS_OK && !function)
        verdict = FAIL(&call.error, STATUS_BAD_INPUT, "function is NULL");
    own.dropout = 1;
    sl_status status =
        call_end(&call, give_logprobs(trainer, &own, verdict, &pool, &logprobs, &call));
    if (status == SL_OK && function && logprobs) {
        double term = 0;
        float *weights = logprobs + own.rows * own.length;
        int code = function(context, logprobs, &term, weights);
        call = call_begin();
        for (int64_t at = 0; at < own.rows * own.length; at++)
            weights[at] = -weights[at];
        StepRequest request = {ACTION_STEP_WEIGHTED,
                               rows_of(&own, weights),
                               learning_rate,
                               &term,
                               loss,
                               gradient_norm,
                               skipped};
        verdict = code == 0
                      ? STATUS_OK
                      : FAIL(&call.error, STATUS_BAD_INPUT, "the loss function returned %d", code);
        status = call_end(&call, step(trainer, &request, verdict, &call));
    }
    pool_free(&pool);
    return status;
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
        evaluate(trainer, (Rows){tokens, labels, mask, rows, length, NULL}, &evaluation, &call);
    if (status == STATUS_OK && loss)
        *loss = evaluation_loss(&evaluation);
    if (status == STATUS_OK && targets)
        *targets = evaluation.targets;
    return call_end(&call, status);
}
