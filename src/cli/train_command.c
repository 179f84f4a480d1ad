// The train command: drives a job, and tells a person how it is going.
#include "cli/commands.h"
#include "cli/data_summary.h"
#include "cli/launch/watchdog.h"
#include "cli/plan_text.h"
#include "cli/signals.h"
#include "cli/words.h"
#include "job/job.h"

#include <inttypes.h>
#include <math.h>

static Status set_up(Job *job, const Options *options, const World *world, Display *display,
                     Error *error) {
    TRY(job_plan(job, options, world, &display->progress, error));
    if (world->rank == 0) {
        display_clear(display);
        plan_text_summary(&job->engine);
    }
    return job_start(job, error);
}

static void show_data(const Job *job, Display *display) {
    const Datasets *datasets = &job->datasets;
    int64_t steps = job->schedule.steps;
    char epochs[48] = "";
    if (!dataset_facts(datasets->data).endless)
        snprintf(epochs, sizeof epochs, " (%.2f epochs)",
                 (double)steps / (double)loader_steps_per_epoch(job->loader));
    char length[128];
    snprintf(length, sizeof length, "; %s step%s%s", words_count(steps).text, words_plural(steps),
             epochs);
    data_summary_show(display, "Data", datasets->data, datasets->length, length);
    if (datasets->eval_data && dataset_facts(datasets->eval_data).examples)
        data_summary_show(display, "Eval", datasets->eval_data, datasets->length, "");
}

static void show_eval_loss(Display *display, double loss, int64_t step, int64_t steps) {
    char when[48];
    if (step == 0 || step == steps)
        snprintf(when, sizeof when, "%s training", step == 0 ? "before" : "after");
    else
        snprintf(when, sizeof when, "after step %" PRId64, step);
    display_line(display, "Eval loss %s: %.4f (perplexity %.5g)", when, loss, exp(loss));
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
    int64_t steps = job->schedule.steps;
    StepMetrics metrics;
    TRY(job_catch_up(job, &metrics, error));
    for (;;) {
        if (metrics.evaluated)
            show_eval_loss(display, metrics.eval_loss, metrics.step, steps);
        if (job_is_over(job))
            return job_finish(job, error);
        if (job_should_pause(job))
            return pause_training(job, display, error);
        TRY(job_step(job, &metrics, error));
        display_step(display, &metrics, steps);
    }
}

static Status train(Job *job, Display *display, Error *error) {
    if (job->origin.finished) {
        display_line(display, "The run has finished already. The %s is in %s",
                     job->options->merge ? "model" : "adapter", job_result(job));
        return STATUS_OK;
    }
    int64_t steps = job->schedule.steps;
    double start = clock_seconds();
    show_data(job, display);
    if (job_is_resumed(job)) {
        display_line(display, "Resuming after step %" PRId64 ", from %s",
                     job->engine.counters.steps, job->origin.folder);
    } else if (job->eval_loader) {
        Evaluation before;
        TRY(feed_evaluation(&job->engine, job->eval_loader, &job->stop, &before, error));
        show_eval_loss(display, evaluation_loss(&before), 0, steps);
    }
    job->stop.wanted = signals_defer(job->world->rank == 0);
    watchdog_heed(job->stop.wanted);
    Status status = take_steps(job, display, error);
    if (status != STATUS_OK)
        job_rescue(job, error);
    if (status != STATUS_OK || !job_is_over(job))
        return status;
    if (job->options->lora_rank > 0 && job->options->merge)
        display_line(display, "The adapter is in %s", job->folder.adapter);
    display_line(display, "Done in %s. The %s is in %s",
                 words_duration(clock_seconds() - start).text,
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
