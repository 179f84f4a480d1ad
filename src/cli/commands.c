// Each command is a set-up, whose failure blames the input, and then its work.
#include "cli/commands.h"

#include "cli/data_summary.h"
#include "cli/display.h"
#include "cli/generate_command.h"
#include "cli/launch/watchdog.h"
#include "cli/results.h"
#include "cli/signals.h"
#include "cli/words.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

static Status draw_plan(const Run *run, Error *error) {
    const char *path = run->options->html;
    Status status = STATUS_OK;
    if (path && run->world->rank == 0)
        status = report_page_write(path, run->options, &run->planning.plan, NULL, error);
    if (status != STATUS_OK)
        error_prefix(error, "--html");
    return world_agree(run->world, status, error);
}

static Status set_up(Run *run, Options *options, const World *world, Display *display,
                     Error *error) {
    TRY(run_plan(run, options, world, &display->progress, error));
    if (options->command == COMMAND_PLAN) {
        TRY(run_measure_data(run, error));
        return draw_plan(run, error);
    }
    if (options->command == COMMAND_TRAIN && world->rank == 0) {
        display_clear(display);
        report_plan_summary(run);
    }
    return run_prepare(run, error);
}

static void show_data(const Run *run, Display *display) {
    const Inputs *inputs = &run->inputs;
    int64_t steps = run->schedule.steps;
    char epochs[48] = "";
    if (!dataset_facts(inputs->data).endless)
        snprintf(epochs, sizeof epochs, " (%.2f epochs)",
                 (double)steps / (double)loader_steps_per_epoch(run->loader));
    char length[128];
    snprintf(length, sizeof length, "; %s step%s%s", words_count(steps).text, words_plural(steps),
             epochs);
    data_summary_show(display, "Data", inputs->data, run->options->seq_len, length);
    if (inputs->eval_data && dataset_facts(inputs->eval_data).examples)
        data_summary_show(display, "Held out", inputs->eval_data, run->options->seq_len, "");
}

static void show_eval_loss(Display *display, double loss, int64_t step, int64_t steps) {
    char when[48];
    if (step == 0 || step == steps)
        snprintf(when, sizeof when, "%s training", step == 0 ? "before" : "after");
    else
        snprintf(when, sizeof when, "after step %" PRId64, step);
    display_line(display, "Held-out loss %s: %.4f (perplexity %.5g)", when, loss, exp(loss));
}

static Status pause_training(Run *run, Display *display, Error *error) {
    TRY(run_pause(run, error));
    display_line(display,
                 "Stopped after step %" PRId64 " of %" PRId64 ". To go on, give --resume auto%s",
                 run->trainer.state.steps, run->schedule.steps,
                 run->interrupted ? "" : " and a later --stop-after, or none");
    return STATUS_OK;
}

static Status take_steps(Run *run, Display *display, Error *error) {
    int64_t steps = run->schedule.steps;
    StepMetrics metrics;
    TRY(run_catch_up(run, &metrics, error));
    for (;;) {
        if (metrics.evaluated)
            show_eval_loss(display, metrics.eval_loss, metrics.step, steps);
        if (run_is_over(run))
            return run_export(run, error);
        if (run_should_pause(run))
            return pause_training(run, display, error);
        TRY(run_step(run, &metrics, error));
        display_step(display, &metrics, steps);
    }
}

static Status train(Run *run, Display *display, Error *error) {
    if (run->origin.finished) {
        display_line(display, "The run has finished already. The %s is in %s",
                     run->options->merge ? "model" : "adapter", run_result(run));
        return STATUS_OK;
    }
    int64_t steps = run->schedule.steps;
    double start = clock_seconds();
    show_data(run, display);
    if (run_is_resumed(run)) {
        display_line(display, "Resuming after step %" PRId64 ", from %s", run->trainer.state.steps,
                     run->origin.folder);
    } else if (run->eval_loader) {
        Evaluation before;
        TRY(run_evaluate(run, &before, error));
        show_eval_loss(display, before.loss, 0, steps);
    }
    run->stop_wanted = signals_defer(run->world->rank == 0);
    watchdog_heed(run->stop_wanted);
    Status status = take_steps(run, display, error);
    if (status != STATUS_OK)
        run_rescue(run, error);
    if (status != STATUS_OK || !run_is_over(run))
        return status;
    if (run->options->lora_rank > 0 && run->options->merge)
        display_line(display, "The adapter is in %s", run->folder.adapter);
    display_line(display, "Done in %s. The %s is in %s",
                 words_duration(clock_seconds() - start).text,
                 run->options->merge ? "model" : "adapter", run_result(run));
    return STATUS_OK;
}

static Status evaluate(Run *run, Error *error) {
    Evaluation evaluation;
    TRY(run_evaluate(run, &evaluation, error));
    if (run->world->rank != 0)
        return STATUS_OK;
    if (run->options->json)
        return report_evaluation_json(&evaluation, error);
    report_evaluation(&evaluation);
    return STATUS_OK;
}

static Status show_plan(const Run *run, Error *error) {
    const Planning *planning = &run->planning;
    if (run->options->json)
        return report_plan_json(run, error);
    report_plan_table(run);
    bool on_gpu = run->options->device == DEVICE_CUDA;
    if (planning->exceeds_limit)
        printf("\nEven this lean plan exceeds a rank's share of %s, %s.\nGive --memory-limit to "
               "plan for other machines%s.\n",
               on_gpu ? "the GPU" : "this machine", text_bytes(planning->memory_limit).text,
               on_gpu ? "" : ", or to let the planner offload");
    return STATUS_OK;
}

static Status work(Run *run, Display *display, Error *error) {
    if (run->options->command == COMMAND_TRAIN)
        return train(run, display, error);
    if (run->inputs.data && dataset_facts(run->inputs.data).examples)
        data_summary_show(display, "Data", run->inputs.data, run->options->seq_len, "");
    if (run->options->command == COMMAND_GENERATE) {
        display_clear(display);
        TRY(generate_and_print(run, error));
    } else {
        TRY(run->options->command == COMMAND_PLAN ? show_plan(run, error) : evaluate(run, error));
    }
    return report_flush(error);
}

void command_print_error(const Error *error) {
    fflush(stdout);
    fprintf(stderr, "shardline: %s\n", error->message);
}

// If several ranks failed alike, the first has ended the job before the others wake to repeat it.
static void end_job(const World *world, const Error *error) {
    sleep((unsigned)size_min(world->rank, 3));
    command_print_error(error);
    world_abort(world, EXIT_FAILED);
}

int command_run(Options *options, const World *world) {
    // Only `train` has no result to keep standard output clear for.
    FILE *messages = options->command == COMMAND_TRAIN ? stdout : stderr;
    Display display;
    display_open(&display, world->rank == 0 ? messages : NULL);

    Run run;
    Error error;
    int exit_status = EXIT_DONE;
    if (set_up(&run, options, world, &display, &error) != STATUS_OK)
        exit_status = EXIT_BAD_INPUT;
    else if (work(&run, &display, &error) != STATUS_OK)
        exit_status = EXIT_FAILED;
    else if (run.interrupted && !run_is_over(&run))
        exit_status = EXIT_STOPPED;

    display_clear(&display);
    if (run.stranded)
        end_job(world, &error);
    else if (exit_status != EXIT_DONE && exit_status != EXIT_STOPPED && world->rank == 0)
        command_print_error(&error);
    run_close(&run);
    return exit_status;
}
