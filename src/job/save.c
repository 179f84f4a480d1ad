// When a job saves and exports.
#include "job/save.h"

#include "base/hash.h"
#include "engine/ranks.h"
#include "engine/resume.h"
#include "engine/saving.h"
#include "job/checkpoints.h"
#include "job/evaluations.h"
#include "job/references.h"
#include "options/resumed.h"

#include <inttypes.h>
#include <stdio.h>

// Metrics reach the disk first, so that no saved step lacks its line.
static Status sync_metrics(Job *job, Error *error) {
    Status status = STATUS_OK;
    if (job->world->rank == 0) {
        status = file_sync(&job->metrics, error);
        plots_flush(&job->plots);
    }
    return world_agree(job->world, status, error);
}

// The next save waits for the one before, so that there is one copy, and --keep is one over at
// most.
static Status save(Job *job, bool in_background, Error *error) {
    TRY(checkpoints_settle(job, error));
    if (job->saved_step == job->engine.counters.steps)
        return STATUS_OK;
    if (!in_background || job->engine.counters.diverged)
        TRY(health_judge(&job->engine, error));
    TRY(sync_metrics(job, error));
    return in_background ? checkpoints_start(job, error) : checkpoints_write(job, error);
}

bool save_best_is_unsaved(const Job *job) {
    int64_t step = job->engine.counters.steps;
    return job->options->keep_best && step > 0 && job->evaluations.best_step == step &&
           job->saved_step != step;
}

Status save_bring_best(Job *job, Error *error) {
    Origin *origin = &job->origin;
    int64_t step = origin->best.checkpoint.manifest.counters.steps;
    if (origin->brings_best && step == job->evaluations.best_step) {
        char folder[PATH_MAX];
        activity_set(job->world->activity, "copying a checkpoint");
        TRY(run_folder_checkpoint(&job->folder, step, folder, error));
        TRY(checkpoints_set_earlier_run_aside(job, error));
        TRY(ON_RANK_0(job->world,
                      checkpoint_copy(&origin->best.checkpoint, folder, job->progress, error),
                      error));
        progress_note(job->progress, "Copied the best checkpoint so far to %s", folder);
        job->saved_step = job->healthy_step = step;
    }
    saved_run_close(&origin->best);
    return STATUS_OK;
}

SaveViews save_views(const Job *job) {
    return (SaveViews){
        .due_by_clock = job->options->save_every == AUTO && job->saving.stage == SAVING_NOTHING &&
                        clock_seconds() - job->saved_at >= SECONDS_BETWEEN_SAVES,
        .busy = task_is_busy(&job->saving.task),
    };
}

Status job_pause(Job *job, Error *error) {
    TRY(save(job, false, error));
    return checkpoints_remove_surplus(job, error);
}

// A job that takes no further step has nothing to do beside a save.
static Status save_and_go_on(Job *job, Error *error) {
    double start = clock_seconds();
    bool goes_on = job->saving.copy.values && !job_is_over(job) && !job_should_pause(job);
    TRY(goes_on ? save(job, true, error) : job_pause(job, error));
    job->save_seconds = clock_seconds() - start;
    return STATUS_OK;
}

// Diverged weights are not saved unasked, lest they fill the disk, once a step has confirmed the
// verdict. Nor are they the first of a run that --overwrite began.
Status save_after_step(Job *job, const StepMetrics *metrics, SaveViews views, Error *error) {
    const Engine *engine = &job->engine;
    TRY(checkpoints_judge(job, metrics->tokens > 0 && !health_step_was_bad(engine), error));
    if (job->saving.stage != SAVING_NOTHING && !views.busy)
        TRY(checkpoints_advance(job, error));
    if (save_best_is_unsaved(job))
        return save_and_go_on(job, error);
    int64_t every = job->schedule.save_every;
    bool due = views.due_by_clock || job_step_is_due(job, job->options->save_every, every);
    if (!due || engine->counters.scaler.hopeless_steps > 0)
        return STATUS_OK;
    bool displaces =
        job->options->overwrite && job->saved_step == NONE && job->saving.stage == SAVING_NOTHING;
    bool must_be_healthy = displaces || health_step_was_bad(engine);
    if (must_be_healthy)
        TRY(health_judge(&job->engine, error));
    if (!must_be_healthy || !engine->counters.diverged)
        return save_and_go_on(job, error);
    progress_note(job->progress, "Step %" PRId64 " is not saved, as training has diverged",
                  metrics->step);
    job->saved_at = clock_seconds();
    return STATUS_OK;
}

// The failure may be that of the metrics, so they get one more try and no say. If it was that of
// saving the best step, a later checkpoint could not be resumed; an earlier one leads there again.
void job_rescue(Job *job, Error *error) {
    const Counters *counters = &job->engine.counters;
    Error cause;
    if (!job->engine.stranded && checkpoints_settle(job, &cause) != STATUS_OK)
        progress_note(job->progress, "An earlier save failed: %s", cause.message);
    if (job->engine.broken || health_judge(&job->engine, &cause) != STATUS_OK || counters->diverged)
        return;
    int64_t result = job_result_step(job);
    bool lacks_best = result < counters->steps && result > job->saved_step;
    if (counters->updates > job->saved_updates && !lacks_best) {
        if (job->unrecorded.step > 0)
            metrics_append(&job->metrics, &job->unrecorded, &cause);
        sync_metrics(job, &cause);
        if (checkpoints_write(job, &cause) != STATUS_OK)
            progress_note(job->progress, "The run could not be saved: %s", cause.message);
    }
    if (job->saved_step == counters->steps) {
        cause = *error;
        error_write(error, "%.900s. Step %" PRId64 " is saved; to go on, give --resume auto",
                    cause.message, counters->steps);
    }
}

uint64_t save_outcome(const Job *job, int64_t saved_step) {
    Options chosen = job_chosen_options(job);
    int64_t parts[] = {saved_step,   chosen.steps,     chosen.export_precision, chosen.eval_every,
                       chosen.merge, chosen.keep_best, chosen.patience};
    return XXH3_64bits_withSeed(parts, sizeof parts,
                                options_hash_training(&chosen, evaluations_fingerprint(job)));
}

// With an outcome, the mark only spares the same command a second export.
static Status mark_finished(const Job *job, bool can_go_on, Error *error) {
    RunRecord record = checkpoints_record(job);
    json_t *object = run_record_to_json(&record);
    if (can_go_on)
        object = json_with_member(object, "outcome", json_hash(save_outcome(job, job->saved_step)));
    Status status =
        object ? json_write_file(job->folder.finished, object, error) : FAIL_NO_MEMORY(error);
    json_decref(object);
    return status;
}

// Whether --keep-best holds weights that are worth exporting even if later ones have diverged.
static bool has_good_best(const Job *job) {
    const EvalHistory *history = &job->evaluations;
    return job_result_step(job) < job->engine.counters.steps &&
           !(history->best_loss >= history->initial_loss);
}

static Status fail_diverged(Job *job, Error *error) {
    char result[PATH_MAX + 64] = "no model was written";
    if (has_good_best(job))
        snprintf(result, sizeof result, "%s has the weights of step %" PRId64 ", the best",
                 job_result(job), job_result_step(job));
    char healthy[PATH_MAX] = "";
    if (job->healthy_step != NONE)
        run_folder_checkpoint(&job->folder, job->healthy_step, healthy, error);
    bool fp16 = job->engine.planning.plan.options.precision == TYPE_FP16;
    char sequel[2 * PATH_MAX + 192];
    snprintf(sequel, sizeof sequel, "so %s; lower --lr%s%s%s", result,
             fp16 ? " or use --precision bf16" : "", *healthy ? ", and go on with --resume " : "",
             healthy);
    return health_fail(&job->engine, sequel, error);
}

static Status export_from(Job *job, const Checkpoint *checkpoint, Error *error) {
    char aside[PATH_MAX];
    ExportPlaces places = {
        .model = job->options->merge ? job->folder.model : NULL,
        .adapter = job->options->lora_rank > 0 ? job->folder.adapter : NULL,
        .set_aside = run_folder_find_set_aside(&job->folder, aside) ? aside : NULL,
    };
    return engine_export(&job->engine, checkpoint, places, error);
}

static Status write_model(Job *job, Error *error) {
    int64_t step = job_result_step(job);
    if (step == job->engine.counters.steps)
        return export_from(job, NULL, error);
    char folder[PATH_MAX];
    TRY(run_folder_checkpoint(&job->folder, step, folder, error));
    activity_set(job->world->activity, "checking a checkpoint");
    Checkpoint best;
    Status status = checkpoint_open(&best, job->world, folder, error);
    if (status == STATUS_OK)
        status = frozen_check_and_mend(&job->engine, &best, error);
    if (status == STATUS_OK)
        status = export_from(job, &best, error);
    else
        error_prefix(error, "cannot export the best step");
    checkpoint_close(&best);
    return status;
}

// The run fails, as it has not trained as it was asked to, but a good best step is still exported.
Status save_end_diverged(Job *job, Error *error) {
    TRY(checkpoints_settle(job, error));
    if (has_good_best(job)) {
        TRY(sync_metrics(job, error));
        TRY(checkpoints_set_earlier_run_aside(job, error));
        TRY(write_model(job, error));
    }
    return fail_diverged(job, error);
}

// A run too short to exhaust the scaler's patience is judged by how many steps were skipped.
static Status check_result(Job *job, Error *error) {
    const Counters *counters = &job->engine.counters;
    TRY(health_judge(&job->engine, error));
    if (counters->diverged || loss_scaler_gave_up(&counters->scaler) ||
        counters->scaler.hopeless_steps > counters->updates)
        return save_end_diverged(job, error);
    if (counters->steps > 0 && counters->updates == 0)
        return FAIL(error, STATUS_FAILED, "every step was skipped, so no model was written; %s",
                    counters->scaler.dynamic ? "lower --loss-scale, or give more --steps"
                                             : "check that the data has targets");
    return STATUS_OK;
}

// The model is smaller than a checkpoint, and matters more: it may fit where that did not.
Status job_finish(Job *job, Error *error) {
    const Options *options = job->options;
    TRY(check_result(job, error));
    Status status = checkpoints_settle(job, error);
    if (status == STATUS_OK)
        status = options->save_every == 0 ? checkpoints_set_earlier_run_aside(job, error)
                                          : save(job, false, error);
    if (status != STATUS_OK) {
        if (write_model(job, IGNORED_ERROR) == STATUS_OK)
            error_prefix(error, "the model is complete in %s, but the last checkpoint is not",
                         job_result(job));
        return status;
    }
    TRY(write_model(job, error));
    references_drop_scores(job);
    bool saved = job->saved_step == job->engine.counters.steps;
    if (!saved)
        TRY(sync_metrics(job, error));
    bool can_go_on = saved || options->save_every != 0;
    if (!can_go_on)
        TRY(ON_RANK_0(job->world, mark_finished(job, false, error), error));
    TRY(checkpoints_remove_surplus(job, error));
    if (can_go_on && (options->keep_best || options->patience > 0))
        TRY(ON_RANK_0(job->world, mark_finished(job, true, error), error));
    return STATUS_OK;
}
