// Feeds each step's metrics to the event file and to the report's curves.
#include "report/plots.h"

#include "report/tensorboard.h"

#include <time.h>

static double wall_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

typedef struct {
    Scalar items[20 + 3 * MAX_SOURCES];
    int32_t count;
} Scalars;

static void add(Scalars *scalars, const char *tag, const char *path, double value) {
    if (scalars->count < COUNT_OF(scalars->items))
        scalars->items[scalars->count++] = (Scalar){tag, value, path};
}

static void add_losses(Scalars *scalars, double loss, const NamedLoss *losses, int32_t count) {
    add(scalars, "eval/loss", NULL, loss);
    for (int32_t index = 0; index < count; index++)
        add(scalars, "eval/loss", losses[index].name, losses[index].loss);
}

static Status append_event(File *events, const StepMetrics *metrics, double time, Error *error) {
    Scalars scalars;
    scalars.count = 0;
    if (metrics->has_initial_eval_loss) {
        add_losses(&scalars, metrics->initial_eval_loss, metrics->initial_eval_losses,
                   metrics->eval_loss_count);
        TRY(tensorboard_append(events, 0, time - metrics->seconds, scalars.items, scalars.count,
                               error));
        scalars.count = 0;
    }
    add(&scalars, "train/loss", NULL, metrics->outcome.loss);
    add(&scalars, "train/grad_norm", NULL, metrics->outcome.gradient_norm);
    add(&scalars, "train/lr", NULL, metrics->learning_rate);
    add(&scalars, "system/tokens_per_second", NULL, (double)metrics->tokens / metrics->seconds);
    add(&scalars, "system/peak_rss_bytes", NULL, (double)metrics->peak_memory);
    if (metrics->epoch > 0)
        add(&scalars, "train/epoch", NULL, metrics->epoch);
    if (metrics->has_accuracy)
        add(&scalars, "train/accuracy", NULL, metrics->outcome.accuracy);
    if (metrics->has_accuracy && metrics->evaluated)
        add(&scalars, "eval/accuracy", NULL, metrics->eval_accuracy);
    const ExpertLoad *experts = &metrics->outcome.experts;
    if (experts->balances)
        add(&scalars, "train/aux_loss", NULL, experts->aux_loss);
    if (experts->present) {
        add(&scalars, "experts/load_max", NULL, experts->most);
        add(&scalars, "experts/load_min", NULL, experts->least);
        add(&scalars, "experts/idle", NULL, (double)experts->idle);
    }
    if (metrics->scaled)
        add(&scalars, "train/loss_scale", NULL, metrics->outcome.loss_scale);
    if (metrics->evaluated)
        add_losses(&scalars, metrics->eval_loss, metrics->eval_losses, metrics->eval_loss_count);
    for (int32_t index = 0; index < metrics->source_count; index++) {
        const SourceUse *use = &metrics->sources[index];
        add(&scalars, "source_tokens", use->name, (double)use->tokens);
        add(&scalars, "source_epochs", use->name, use->epochs);
    }
    return tensorboard_append(events, metrics->step, time, scalars.items, scalars.count, error);
}

static void give_up_events(Plots *plots, const Error *cause) {
    progress_note(plots->progress, "Going on without TensorBoard events: %s", cause->message);
    file_close(&plots->events);
}

// Metrics hold no time of day, so earlier steps are dated as if they had just run without a pause.
static Status open_events(Plots *plots, const char *metrics_path, Error *error) {
    char folder[PATH_MAX];
    double now = wall_time();
    TRY(path_join(folder, plots->options.out, "tensorboard", error));
    TRY(tensorboard_create(&plots->events, folder, now, error));
    MetricsWalk walk = {metrics_path, .error = error};
    for (double time = now - plots->curves->seconds; metrics_next(&walk);) {
        time += walk.metrics.seconds;
        walk.status = append_event(&plots->events, &walk.metrics, time, error);
    }
    return walk.status;
}

static Status write_report(const Plots *plots, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, plots->options.out, REPORT_NAME, error));
    TRY(POOL_STATUS(&plots->curves->pool, error));
    plots->curves->best_step = plots->evaluations->best_step;
    plots->curves->best_loss = plots->evaluations->best_loss;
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
    plots_close(plots);
    Error cause;
    Curves *curves = POOL_NEW(&plots->pool, Curves, 1);
    int64_t skipped_lines = 0;
    if (!curves || curves_read(curves, metrics_path, &skipped_lines, &cause) != STATUS_OK) {
        progress_note(plots->progress, "Going on without plots: %s",
                      curves ? cause.message : "out of memory");
        if (curves)
            curves_free(curves);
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
    if (plots->curves)
        curves_free(plots->curves);
    pool_free(&plots->pool);
    *plots = (Plots){.options = plots->options,
                     .plan = plots->plan,
                     .evaluations = plots->evaluations,
                     .progress = plots->progress};
}
