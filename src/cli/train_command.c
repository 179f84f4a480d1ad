// The train command: drives a job, and tells a person how it is going.
#include "cli/commands.h"
#include "cli/data_summary.h"
#include "cli/launch/watchdog.h"
#include "cli/plan_text.h"
#include "cli/signals.h"
#include "cli/words.h"
#include "engine/machine.h"
#include "job/merged.h"

#include <inttypes.h>
#include <math.h>

enum { MOST_SOURCES_SHOWN = 12 }; // with each eval loss; the metrics have them all

static void show_data(const Job *job, Display *display) {
    const Datasets *datasets = &job->datasets;
    int64_t steps = job->schedule.steps;
    char epochs[48] = "";
    if (job->schedule.epoch_steps > 0 && !datasets->data.weighted)
        snprintf(epochs, sizeof epochs, " (%.2f epochs%s)",
                 (double)(steps - job->phase.step) / (double)job->schedule.epoch_steps,
                 job->phase.step > 0 ? " in this phase" : "");
    char length[128];
    snprintf(length, sizeof length, "; %s step%s%s", words_count(steps).text, words_plural(steps),
             epochs);
    data_summary_show(display, "Data", &datasets->data, datasets->length, length,
                      (steps - job->phase.step) * job->options->batch_size);
    if (job_evaluates(job) && mixture_facts(&datasets->eval_data).examples)
        data_summary_show(display, "Eval", &datasets->eval_data, datasets->length, "", 0);
}

static void show_eval_loss(const Job *job, Display *display, double loss, int64_t step) {
    int64_t steps = job->schedule.steps;
    char when[48];
    if (step == 0 || step == steps)
        snprintf(when, sizeof when, "%s training", step == 0 ? "before" : "after");
    else
        snprintf(when, sizeof when, "after step %" PRId64, step);
    if (!job_has_accuracy(job))
        display_line(display, "Eval loss %s: %.4f (perplexity %.5g)", when, loss, exp(loss));
    else if (step > 0 || job->options->objective != OBJECTIVE_DPO)
        display_line(display, "Eval loss %s: %.4f (accuracy %.4f)", when, loss, job->eval_accuracy);
    else
        display_line(display, "Eval loss %s: %.4f", when, loss);
    int32_t sources = job->datasets.eval_data.count;
    for (int32_t i = 0; sources > 1 && sources <= MOST_SOURCES_SHOWN && i < sources; i++)
        if (job->eval_loaders.loaders[i])
            display_line(display, "  %.4f on %s", job->eval_losses[i].loss,
                         words_escape(job->eval_losses[i].name).text);
}

static Status set_up(Job *job, const Options *options, const World *world, Display *display,
                     Error *error) {
    TRY(job_plan(job, options, world, &display->progress, error));
    if (world->rank == 0) {
        display_clear(display);
        plan_text_summary(&job->engine);
    }
    TRY(job_start(job, error));
    if (job->origin.finished)
        return STATUS_OK;
    display->log_every = job->options->log_every;
    show_data(job, display);
    if (world->rank == 0)
        plan_text_saves(&job->engine);
    int64_t step = job->engine.counters.steps;
    if (job_is_resumed(job))
        display_line(display, "Resuming after step %" PRId64 ", from %s", step, job->origin.folder);
    TRY(job_begin(job, error));
    if (job_evaluates(job) && step == 0)
        show_eval_loss(job, display, job->evaluations.initial_loss, 0);
    return STATUS_OK;
}

static void show_step(const Job *job, Display *display, const StepMetrics *metrics) {
    const EvalHistory *history = &job->evaluations;
    int64_t steps = job->schedule.steps;
    double evaluations = (double)job_count_due(job, job->schedule.eval_every);
    double saves =
        fmax((double)job_count_due(job, job->schedule.save_every), // each new best is saved too
             job->options->keep_best ? evaluations : 0);
    RunView run = {
        .steps = steps,
        .last = metrics->step == steps || job_is_over(job),
        .pauses = job_should_pause(job),
        .evaluated = metrics->evaluated || !isnan(history->latest_loss),
        .eval_loss = history->latest_loss,
        .other_seconds_left = job->evaluation_seconds * evaluations + job->save_seconds * saves,
    };
    display_step(display, metrics, &run);
}

// Says how the evaluations went, unless the only one speaks for itself.
static void show_best(const Job *job, Display *display) {
    const EvalHistory *history = &job->evaluations;
    bool keeps = job->options->keep_best;
    if (history->best_step == 0) {
        if (keeps && job->engine.counters.steps > 0)
            display_line(display,
                         "No evaluation gave a finite loss, so the last weights are exported");
        return;
    }
    bool last = history->best_step == job->engine.counters.steps;
    if (job->schedule.eval_every > 0)
        display_line(display, "Best eval loss: %.4f, after step %" PRId64 "%s", history->best_loss,
                     history->best_step,
                     keeps  ? ", whose weights are exported"
                     : last ? ", the last"
                            : "; the last weights are exported (see --keep-best)");
    if (history->best_loss >= history->initial_loss)
        display_line(display,
                     "Training did not lower the eval loss: the starting model, at %.4f, is at "
                     "least as good",
                     history->initial_loss);
}

static Status finish_training(Job *job, Display *display, Error *error) {
    int64_t step = job->engine.counters.steps, misses = job->evaluations.misses;
    if (job_is_out_of_patience(job) && step < job->schedule.steps)
        display_line(display,
                     "Stopping early after step %" PRId64 " of %" PRId64 ": %" PRId64
                     " evaluation%s without a lower loss reached --patience",
                     step, job->schedule.steps, misses, words_plural(misses));
    TRY(job_finish(job, error));
    show_best(job, display);
    return STATUS_OK;
}

static Status pause_training(Job *job, Display *display, Error *error) {
    TRY(job_pause(job, error));
    display_line(display,
                 "Stopped after step %" PRId64 " of %" PRId64 ". To go on, give --resume auto%s",
                 job->engine.counters.steps, job->schedule.steps,
                 job->stop.agreed ? "" : " and a later --stop-after, or none");
    return STATUS_OK;
}

static Status take_steps(Job *job, Display *display, Error *error) {
    StepMetrics metrics;
    TRY(job_catch_up(job, &metrics, error));
    for (;;) {
        if (metrics.evaluated)
            show_eval_loss(job, display, metrics.eval_loss, metrics.step);
        if (job_is_over(job))
            return finish_training(job, display, error);
        if (job_should_pause(job))
            return pause_training(job, display, error);
        TRY(job_step(job, &metrics, error));
        show_step(job, display, &metrics);
    }
}

// The run's work is done and stored, so only a failure that strands other ranks is the command's.
static Status show_merged_loss(Job *job, Display *display, Error *error) {
    double loss = NAN;
    Status status = job_evaluate_merged(job, &loss, error);
    if (status != STATUS_OK)
        display_line(display, "The merged model is complete, but was not evaluated: %s",
                     error->message);
    else if (!job->stop.agreed)
        display_line(display, "Eval loss of the merged model, with the original weights: %.4f",
                     loss);
    return job->engine.stranded ? status : STATUS_OK;
}

static Status train(Job *job, Display *display, Error *error) {
    if (job->origin.finished) {
        display_line(display, "The run has finished already. The %s is in %s",
                     job->options->merge ? "model" : "adapter", job_result(job));
        return STATUS_OK;
    }
    double start = clock_seconds();
    job->stop.wanted = signals_defer(job->world->rank == 0);
    watchdog_heed(job->stop.wanted);
    Status status = take_steps(job, display, error);
    if (status != STATUS_OK)
        job_rescue(job, error);
    if (status != STATUS_OK || !job_is_over(job))
        return status;
    if (job_evaluates_merged(job))
        TRY(show_merged_loss(job, display, error));
    int64_t peak_memory = size_max(job->peak_memory, machine_peak_memory());
    if (job->options->lora_rank > 0 && job->options->merge)
        display_line(display, "The adapter is in %s", job->folder.adapter);
    display_line(display, "Done in %s, with a peak memory of %s. The %s is in %s",
                 words_duration(clock_seconds() - start).text, text_bytes(peak_memory).text,
                 job->options->merge ? "model" : "adapter", job_result(job));
    return STATUS_OK;
}

int command_train(const Options *options, const World *world) {
    Display display; // on standard output, as there is no result to keep that clear for
    display_open(&display, world->rank == 0 ? stdout : NULL);
    Job job;
    Error error;
    int exit_status = set_up(&job, options, world, &display, &error) != STATUS_OK ? EXIT_BAD_INPUT
                      : train(&job, &display, &error) != STATUS_OK                ? EXIT_FAILED
                      : job.stop.agreed && !job_is_over(&job)                     ? EXIT_STOPPED
                                                                                  : EXIT_DONE;
    command_abort_if_stranded(&job.engine, &display, &error);
    command_conclude(exit_status, &display, &error);
    job_close(&job);
    return exit_status;
}
