// Feeds each step's metrics to the event file and to the report's curves.
#include "report/plots.h"

#include "report/tensorboard.h"

#include <time.h>

static double wall_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static Status append_event(File *events, const StepMetrics *metrics, double time, Error *error) {
    Scalar scalars[TENSORBOARD_MAX_SCALARS];
    int32_t count = 0;
    scalars[count++] = (Scalar){"train/loss", metrics->outcome.loss};
    scalars[count++] = (Scalar){"train/grad_norm", metrics->outcome.gradient_norm};
    scalars[count++] = (Scalar){"train/lr", metrics->learning_rate};
    scalars[count++] =
        (Scalar){"system/tokens_per_second", (double)metrics->tokens / metrics->seconds};
    scalars[count++] = (Scalar){"system/peak_rss_bytes", (double)metrics->peak_memory};
    if (metrics->scaled)
        scalars[count++] = (Scalar){"train/loss_scale", metrics->outcome.loss_scale};
    if (metrics->evaluated)
        scalars[count++] = (Scalar){"eval/loss", metrics->eval_loss};
    return tensorboard_append(events, metrics->step, time, scalars, count, error);
}

static void give_up_events(Plots *plots, const Error *cause) {
    progress_note(plots->progress, "Going on without TensorBoard events: %s", cause->message);
    file_close(&plots->events);
}

static Status replay_to_curves(void *curves, const StepMetrics *metrics, Error *error) {
    (void)error;
    curves_add(curves, metrics);
    return STATUS_OK;
}

typedef struct {
    File *events;
    double time;
} Replay;

static Status replay_to_events(void *context, const StepMetrics *metrics, Error *error) {
    Replay *replay = context;
    replay->time += metrics->seconds;
    return append_event(replay->events, metrics, replay->time, error);
}

// Metrics hold no time of day, so earlier steps are dated as if they had just run without a pause.
static Status open_events(Plots *plots, const char *metrics_path, Error *error) {
    char folder[PATH_MAX];
    double now = wall_time();
    TRY(path_join(folder, plots->options.out, "tensorboard", error));
    TRY(tensorboard_create(&plots->events, folder, now, error));
    Replay replay = {&plots->events, now - plots->curves->seconds};
    return metrics_read(metrics_path, replay_to_events, &replay, error);
}

static Status write_report(const Plots *plots, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, plots->options.out, REPORT_NAME, error));
    return report_page_write(path, &plots->options, plots->plan, plots->curves, error);
}

static void update_report(Plots *plots) {
    if (!plots->stale)
        return;
    Error cause;
    plots->stale = write_report(plots, &cause) != STATUS_OK;
    if (plots->stale && !plots->complained)
        progress_note(plots->progress, "The report was not written: %s", cause.message);
    plots->complained = plots->stale;
}

void plots_open(Plots *plots, const char *metrics_path) {
    Plots fresh = {.options = plots->options, .plan = plots->plan, .progress = plots->progress};
    plots_close(plots);
    *plots = fresh;
    Error cause;
    Curves *curves = POOL_NEW(&plots->pool, Curves, 1);
    Status status = curves ? metrics_read(metrics_path, replay_to_curves, curves, &cause)
                           : FAIL_NO_MEMORY(&cause);
    if (status != STATUS_OK) {
        progress_note(plots->progress, "Going on without plots: %s", cause.message);
        return;
    }
    plots->curves = curves;
    if (open_events(plots, metrics_path, &cause) != STATUS_OK)
        give_up_events(plots, &cause);
    plots->stale = true;
    update_report(plots);
}

void plots_add(Plots *plots, const StepMetrics *metrics) {
    if (!plots->curves)
        return;
    curves_add(plots->curves, metrics);
    plots->stale = true;
    Error cause;
    if (plots->events.open &&
        append_event(&plots->events, metrics, wall_time(), &cause) != STATUS_OK)
        give_up_events(plots, &cause);
}

void plots_flush(Plots *plots) {
    Error cause;
    if (plots->events.open && file_sync(&plots->events, &cause) != STATUS_OK)
        give_up_events(plots, &cause);
    update_report(plots);
}

void plots_close(Plots *plots) {
    update_report(plots);
    file_close(&plots->events);
    pool_free(&plots->pool);
    *plots = (Plots){0};
}
