// Feeds each step's metrics to the event file and to the report's curves.
#include "train/pictures.h"

#include "format/tensorboard.h"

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

static void give_up_events(Pictures *pictures, const Error *cause) {
    progress_note(pictures->progress, "Going on without TensorBoard events: %s", cause->message);
    file_close(&pictures->events);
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
static Status open_events(Pictures *pictures, const char *metrics_path, Error *error) {
    char folder[PATH_MAX];
    double now = wall_time();
    TRY(path_join(folder, pictures->options->out, "tensorboard", error));
    TRY(tensorboard_create(&pictures->events, folder, now, error));
    Replay replay = {&pictures->events, now - pictures->curves->seconds};
    return metrics_read(metrics_path, replay_to_events, &replay, error);
}

static Status write_report(const Pictures *pictures, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, pictures->options->out, REPORT_NAME, error));
    return report_page_write(path, pictures->options, pictures->plan, pictures->curves, error);
}

static void update_report(Pictures *pictures) {
    if (!pictures->stale)
        return;
    Error cause;
    pictures->stale = write_report(pictures, &cause) != STATUS_OK;
    if (pictures->stale && !pictures->complained)
        progress_note(pictures->progress, "The report was not written: %s", cause.message);
    pictures->complained = pictures->stale;
}

void pictures_open(Pictures *pictures, const char *metrics_path) {
    Error cause;
    Curves *curves = POOL_NEW(&pictures->pool, Curves, 1);
    Status status = curves ? metrics_read(metrics_path, replay_to_curves, curves, &cause)
                           : FAIL_NO_MEMORY(&cause);
    if (status != STATUS_OK) {
        progress_note(pictures->progress, "Going on without pictures: %s", cause.message);
        return;
    }
    pictures->curves = curves;
    if (open_events(pictures, metrics_path, &cause) != STATUS_OK)
        give_up_events(pictures, &cause);
    pictures->stale = true;
    update_report(pictures);
}

void pictures_add(Pictures *pictures, const StepMetrics *metrics) {
    if (!pictures->curves)
        return;
    curves_add(pictures->curves, metrics);
    pictures->stale = true;
    Error cause;
    if (pictures->events.open &&
        append_event(&pictures->events, metrics, wall_time(), &cause) != STATUS_OK)
        give_up_events(pictures, &cause);
}

void pictures_flush(Pictures *pictures) {
    Error cause;
    if (pictures->events.open && file_sync(&pictures->events, &cause) != STATUS_OK)
        give_up_events(pictures, &cause);
    update_report(pictures);
}

void pictures_close(Pictures *pictures) {
    update_report(pictures);
    file_close(&pictures->events);
    pool_free(&pictures->pool);
    *pictures = (Pictures){0};
}
