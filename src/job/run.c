// A prepared run's steps and evaluations.
#include "job/run.h"

#include "engine/machine.h"
#include "job/run_parts.h"

#include <inttypes.h>
#include <math.h>

Status run_alone(Run *run, Status status, Error *error) {
    run->broken |= status != STATUS_OK;
    if (status != STATUS_OK && run->world->size > 1) {
        run->stranded = true;
        error_prefix(error, "rank %d", run->world->rank);
    }
    return status;
}

// A rank that cannot read its rows goes on with padding until the ranks next compare statuses, so
// that none is left waiting, and together they can still save.
typedef struct {
    const World *world;
    Loader *loader;
    int64_t step;  // for messages; 0 in an evaluation
    Status status; // this rank's
    Error error;
    bool refused; // the ranks have agreed on a failure
} Feed;

static Status feed_agree(void *context, Error *error) {
    Feed *feed = context;
    if (feed->status != STATUS_OK) {
        *error = feed->error;
        if (feed->step > 0)
            error_prefix(error, "step %" PRId64, feed->step);
        if (feed->world->size > 1)
            error_prefix(error, "rank %d", feed->world->rank);
    }
    Status status = world_agree(feed->world, feed->status, error);
    feed->refused = status != STATUS_OK;
    return status;
}

static Status feed_begin(Feed *feed, DataPosition position, StepData *data, Error *error) {
    feed->status = loader_begin_step(feed->loader, position, data, &feed->error);
    return feed_agree(feed, error);
}

static Status feed_fill(void *context, int32_t micro_batch, Batch *batch, Error *error) {
    static const Slot padding = {.target = NO_TARGET};
    (void)error;
    Feed *feed = context;
    if (feed->status == STATUS_OK)
        feed->status = loader_fill(feed->loader, micro_batch, batch, &feed->error);
    if (feed->status != STATUS_OK)
        *batch = (Batch){1, 1, &padding};
    return STATUS_OK;
}

// Each rank gets its own signals, so one that is told to stop decides for all.
static Status hear_stop(Run *run, Error *error) {
    int64_t wanted = run->stop_wanted && *run->stop_wanted;
    TRY(run_alone(run, world_combine(run->world, COMBINE_MAX, &wanted, 1, error), error));
    run->interrupted = wanted;
    return STATUS_OK;
}

static Status evaluate_batch(Run *run, Feed *feed, int32_t micro_batches, double *loss_sum,
                             Error *error) {
    for (int32_t micro_batch = 0; micro_batch < micro_batches; micro_batch++) {
        Batch batch;
        TRY(feed_fill(feed, micro_batch, &batch, error));
        TRY(feed_agree(feed, error));
        TRY(hear_stop(run, error));
        if (run->interrupted)
            break;
        double micro_batch_sum = 0;
        TRY(run_alone(run, runtime_evaluate(run->trainer.runtime, &batch, &micro_batch_sum, error),
                      error));
        TRY(trace_append(&run->trace, &run->trainer, error));
        *loss_sum += micro_batch_sum;
    }
    return STATUS_OK;
}

Status run_evaluate(Run *run, Evaluation *evaluation, Error *error) {
    Feed feed = {.world = run->world, .loader = run->eval_loader};
    int64_t steps = loader_steps_per_epoch(run->eval_loader);
    DataPosition position = {0, 0};
    double loss_sum = 0;
    int64_t tokens = 0;
    for (int64_t step = 0; step < steps && !run->interrupted; step++) {
        progress_advance(run->progress, "Evaluating", PROGRESS_ITEMS, step, steps);
        StepData data;
        TRY(feed_begin(&feed, position, &data, error));
        TRY(evaluate_batch(run, &feed, data.micro_batches, &loss_sum, error));
        tokens += data.targets;
        position = data.next;
    }
    progress_advance(run->progress, "Evaluating", PROGRESS_ITEMS, steps, steps);
    *evaluation = (Evaluation){loss_sum / (double)tokens, tokens};
    return STATUS_OK;
}

Status run_predict(Run *run, const Batch *batch, float *logits, Error *error) {
    TRY(run_alone(run, runtime_predict(run->trainer.runtime, batch, logits, error), error));
    return trace_append(&run->trace, &run->trainer, error);
}

static Status train(Run *run, StepMetrics *metrics, Error *error) {
    const TrainerState *state = &run->trainer.state;
    double start = clock_seconds();
    activity_set_step(run->world->activity, state->steps + 1);
    activity_set(run->world->activity, "reading a batch");
    Feed feed = {.world = run->world, .loader = run->loader, .step = state->steps + 1};
    StepData data;
    TRY(feed_begin(&feed, run->position, &data, error));
    *metrics = (StepMetrics){
        .step = state->steps + 1,
        .learning_rate = schedule_rate(&run->schedule, state->updates),
        .tokens = data.targets,
        .scaled = state->scaler.dynamic,
    };
    MicroBatches micro_batches = {data.micro_batches, data.targets, feed_fill, &feed, feed_agree};
    Status status = trainer_step(&run->trainer, &micro_batches, metrics->learning_rate,
                                 &metrics->outcome, error);
    if (feed.refused)
        return status;
    if (status != STATUS_OK) {
        error_prefix(error, "step %" PRId64, metrics->step);
        return run_alone(run, status, error);
    }
    metrics->seconds = clock_seconds() - start;
    run->position = data.next;
    run->owes_evaluation = run_evaluation_is_due(run);
    return STATUS_OK;
}

bool run_evaluation_is_due(const Run *run) {
    int64_t step = run->trainer.state.steps;
    int64_t every = run->options->eval_every;
    return run->eval_loader && step > 0 &&
           (step == run->schedule.steps || (every > 0 && step % every == 0));
}

static Status evaluate_if_owed(Run *run, StepMetrics *metrics, Error *error) {
    if (!run->owes_evaluation)
        return STATUS_OK;
    Evaluation evaluation;
    TRY(run_evaluate(run, &evaluation, error));
    if (run->interrupted)
        return STATUS_OK;
    run->owes_evaluation = false;
    metrics->evaluated = true;
    metrics->eval_loss = evaluation.loss;
    if (evaluation.tokens > 0)
        health_record_evaluation(&run->trainer, evaluation.loss);
    return STATUS_OK;
}

// Each rank has its own clock too.
static Status confer(Run *run, StepMetrics *metrics, bool *due_by_clock, Error *error) {
    activity_set(run->world->activity, "recording metrics");
    int64_t views[] = {machine_peak_memory(), save_is_due_by_clock(run),
                       run->stop_wanted && *run->stop_wanted};
    Status status = world_combine(run->world, COMBINE_MAX, views, COUNT_OF(views), error);
    TRY(run_alone(run, status, error));
    metrics->peak_memory = views[0];
    *due_by_clock = views[1];
    run->interrupted = views[2];
    return STATUS_OK;
}

static Status record(Run *run, StepMetrics *metrics, bool *due_by_clock, Error *error) {
    TRY(confer(run, metrics, due_by_clock, error));
    Status status = run->metrics.open ? metrics_append(&run->metrics, metrics, error) : STATUS_OK;
    run->unrecorded = status == STATUS_OK ? (StepMetrics){0} : *metrics;
    plots_add(&run->plots, metrics);
    return world_agree(run->world, status, error);
}

static void note_skip(const Run *run, const StepMetrics *metrics) {
    const char *reason = metrics->tokens == 0              ? "it has no targets"
                         : isfinite(metrics->outcome.loss) ? "its gradient is not finite"
                                                           : "its loss is not finite";
    if (metrics->scaled)
        progress_note(run->progress, "Step %" PRId64 " skipped: %s; the loss scale is now %.10g",
                      metrics->step, reason, run->trainer.state.scaler.scale);
    else
        progress_note(run->progress, "Step %" PRId64 " skipped: %s", metrics->step, reason);
}

// A step that was taken gets its line, whatever fails after it.
Status run_step(Run *run, StepMetrics *metrics, Error *error) {
    TRY(train(run, metrics, error));
    Status status =
        metrics->tokens > 0 ? trace_append(&run->trace, &run->trainer, error) : STATUS_OK;
    if (metrics->outcome.skipped)
        note_skip(run, metrics);
    if (status == STATUS_OK)
        status = evaluate_if_owed(run, metrics, error);
    bool due_by_clock = false;
    if (status != STATUS_OK) {
        Error ignored;
        if (!run->broken)
            record(run, metrics, &due_by_clock, &ignored);
        return status;
    }
    TRY(record(run, metrics, &due_by_clock, error));
    if (loss_scaler_gave_up(&run->trainer.state.scaler))
        return run_fail_diverged(run, error);
    return save_after_step(run, metrics, due_by_clock, error);
}

void run_open_plots(Run *run) {
    plots_close(&run->plots);
    run->plots =
        (Plots){.options = run->options, .plan = &run->planning.plan, .progress = run->progress};
    plots_open(&run->plots, run->folder.metrics);
}

Status run_catch_up(Run *run, StepMetrics *metrics, Error *error) {
    *metrics = (StepMetrics){.step = run->trainer.state.steps};
    TRY(evaluate_if_owed(run, metrics, error));
    if (!metrics->evaluated)
        return STATUS_OK;
    Status status = STATUS_OK;
    if (run->world->rank == 0) {
        status = metrics_add_evaluation(&run->metrics, metrics->eval_loss, error);
        run_open_plots(run);
    }
    return world_agree(run->world, status, error);
}
