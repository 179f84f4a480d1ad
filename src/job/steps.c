// A started job's steps, with their evaluations and metrics.
#include "engine/machine.h"
#include "engine/ranks.h"
#include "job/evaluations.h"
#include "job/phase.h"
#include "job/save.h"

#include <inttypes.h>
#include <math.h>

// For step `step`, with nothing measured yet.
static StepMetrics blank_metrics(const Job *job, int64_t step) {
    const Mixture *eval_data = &job->datasets.eval_data;
    // A lone path may be one of several in an earlier phase, whose curve then goes on.
    Names paths = job->options->eval_split > 0 ? job->options->data : job->options->eval_data;
    bool by_path = eval_data->count > 1 || (job->phase.step > 0 && paths.count == 1);
    return (StepMetrics){
        .step = step,
        .has_accuracy = job_has_accuracy(job),
        .eval_losses = job->eval_losses,
        .initial_eval_losses = job->initial_eval_losses,
        .eval_loss_count = by_path ? eval_data->count : 0,
    };
}

static Status train(Job *job, StepMetrics *metrics, Error *error) {
    const Counters *counters = &job->engine.counters;
    double start = clock_seconds();
    *metrics = blank_metrics(job, counters->steps + 1);
    metrics->learning_rate = schedule_learning_rate(&job->schedule, counters->updates);
    metrics->scaled = counters->scaler.dynamic;
    metrics->has_initial_eval_loss = job_evaluates(job) && counters->steps == 0;
    metrics->initial_eval_loss = job->evaluations.initial_loss;
    StepData data;
    TRY(feed_step(&job->engine, job->loader, &job->place, metrics->learning_rate, &data,
                  &metrics->outcome, error));
    metrics->tokens = data.targets;
    metrics->input_tokens = data.positions;
    job->tokens += data.targets;
    phase_measure(job, metrics);
    metrics->seconds = clock_seconds() - start;
    job->owes_evaluation = job_evaluation_is_due(job);
    return STATUS_OK;
}

static Status evaluate_if_owed(Job *job, StepMetrics *metrics, Error *error) {
    if (!job->owes_evaluation)
        return STATUS_OK;
    TRY(evaluations_make(job, &metrics->eval_loss, error));
    metrics->eval_accuracy = job->eval_accuracy;
    metrics->evaluated = !job->stop.agreed;
    job->owes_evaluation = !metrics->evaluated;
    return STATUS_OK;
}

// Each rank has its own clock and signals, so the ranks decide together.
static Status record(Job *job, StepMetrics *metrics, SaveViews *saves, Error *error) {
    activity_set(job->world->activity, "recording metrics");
    *saves = save_views(job);
    int64_t views[] = {machine_peak_memory(), saves->due_by_clock, saves->busy,
                       job->stop.wanted && *job->stop.wanted};
    Status status = world_combine(job->world, COMBINE_MAX, views, COUNT_OF(views), error);
    TRY(engine_alone(&job->engine, status, error));
    metrics->peak_memory = job->peak_memory = views[0];
    *saves = (SaveViews){views[1], views[2]};
    job->stop.agreed = views[3];

    status = job->metrics.open ? metrics_append(&job->metrics, metrics, error) : STATUS_OK;
    job->unrecorded = status == STATUS_OK ? (StepMetrics){0} : *metrics;
    plots_add(&job->plots, metrics);
    return world_agree(job->world, status, error);
}

static void note_skip(const Job *job, const StepMetrics *metrics) {
    const char *reason = metrics->tokens == 0              ? "it has no targets"
                         : isfinite(metrics->outcome.loss) ? "its gradient is not finite"
                                                           : "its loss is not finite";
    if (metrics->scaled)
        progress_note(job->progress, "Step %" PRId64 " skipped: %s; the loss scale is now %.10g",
                      metrics->step, reason, job->engine.counters.scaler.scale);
    else
        progress_note(job->progress, "Step %" PRId64 " skipped: %s", metrics->step, reason);
}

// A step that was taken gets its line, whatever fails after it.
Status job_step(Job *job, StepMetrics *metrics, Error *error) {
    TRY(train(job, metrics, error));
    Status status = metrics->tokens > 0 ? trace_append(&job->engine, error) : STATUS_OK;
    if (metrics->outcome.skipped)
        note_skip(job, metrics);
    if (status == STATUS_OK)
        status = evaluate_if_owed(job, metrics, error);
    SaveViews saves;
    if (status != STATUS_OK) {
        if (!job->engine.broken)
            record(job, metrics, &saves, IGNORED_ERROR);
        return status;
    }
    TRY(record(job, metrics, &saves, error));
    if (loss_scaler_gave_up(&job->engine.counters.scaler))
        return save_end_diverged(job, error);
    return save_after_step(job, metrics, saves, error);
}

static Status complete_line(Job *job, const StepMetrics *metrics, Error *error) {
    TRY(metrics_add_evaluation(&job->metrics, metrics, error));
    plots_open(&job->plots, job->folder.metrics);
    return STATUS_OK;
}

Status job_catch_up(Job *job, StepMetrics *metrics, Error *error) {
    *metrics = blank_metrics(job, job->engine.counters.steps);
    TRY(save_bring_best(job, error));
    TRY(evaluate_if_owed(job, metrics, error));
    if (metrics->evaluated && job->line_lacks_evaluation)
        TRY(ON_RANK_0(job->world, complete_line(job, metrics, error), error));
    return save_best_is_unsaved(job) ? job_pause(job, error) : STATUS_OK;
}
