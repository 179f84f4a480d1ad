// Counts evaluations as transformers' Trainer does: the first after a step is the best so far, and
// only a strictly lower loss takes its place.
#include "job/evaluations.h"

#include "base/hash.h"
#include "engine/ranks.h"
#include "engine/resume.h"
#include "engine/saving.h"
#include "options/resumed.h"
#include "options/table.h"

#include <inttypes.h>

uint64_t evaluations_fingerprint(const Job *job) {
    if (!job_evaluates(job))
        return 0;
    uint64_t parts[] = {mixture_facts(&job->datasets.eval_data).fingerprint,
                        (uint64_t)job->options->eval_rows};
    return XXH3_64bits(parts, sizeof parts);
}

static void count(EvalHistory *history, int64_t step, double loss, bool diverged) {
    if (step <= history->latest_step)
        return;
    history->latest_step = step;
    history->latest_loss = loss;
    history->misses++;
    if (isfinite(loss) && !diverged && (history->best_step == 0 || loss < history->best_loss)) {
        history->best_step = step;
        history->best_loss = loss;
        history->misses = 0;
    }
}

static Status measure(Job *job, Evaluation *evaluation, Error *error) {
    double start = clock_seconds();
    double losses[MAX_SOURCES];
    TRY(feed_evaluation(&job->engine, &job->eval_loaders, &job->stop, evaluation, losses, error));
    for (int32_t i = 0; i < job->eval_loaders.count; i++)
        job->eval_losses[i] = (NamedLoss){job->datasets.eval_data.sources[i].name, losses[i]};
    job->eval_accuracy = evaluation_accuracy(evaluation);
    job->evaluation_seconds = clock_seconds() - start;
    return STATUS_OK;
}

// Weights that have diverged are not worth keeping, even for want of better ones.
Status evaluations_make(Job *job, double *loss, Error *error) {
    Engine *engine = &job->engine;
    Evaluation evaluation;
    TRY(measure(job, &evaluation, error));
    *loss = job->stop.agreed ? NAN : evaluation_loss(&evaluation);
    if (job->stop.agreed)
        return STATUS_OK;
    if (evaluation.targets > 0)
        health_record_evaluation(engine, *loss);
    if (job->options->keep_best)
        TRY(health_judge(engine, error));
    count(&job->evaluations, engine->counters.steps, *loss,
          job->options->keep_best && engine->counters.diverged);
    return STATUS_OK;
}

// A checkpoint's history lacks its own step's evaluation if a stop or a failure cut that short. The
// metrics may have gained it since, and they have all those of a run from before there were
// histories.
static Status consult_metrics(Job *job, const char *path, bool comparable, Error *error) {
    const Counters *counters = &job->engine.counters;
    EvalHistory *history = &job->evaluations;
    bool from_the_start = job->origin.saved.record.evaluations.fingerprint == 0;
    MetricsWalk walk = {path, .error = error};
    for (bool reads = job->world->rank == 0 && path_exists(path); reads && metrics_next(&walk);) {
        const StepMetrics *line = &walk.metrics;
        bool own = line->step == counters->steps;
        if (own)
            job->line_lacks_evaluation = !line->evaluated;
        if (comparable && line->evaluated &&
            (own || (from_the_start && line->step < counters->steps)))
            count(history, line->step, line->eval_loss, own && counters->diverged);
    }
    TRY(world_agree(job->world, walk.status, error));
    TRY(world_broadcast(job->world, 0, &job->line_lacks_evaluation, sizeof(bool), error));
    return world_broadcast(job->world, 0, history, sizeof *history, error);
}

// Opens `folder` as the job's best, if it is a valid checkpoint of this run at that step.
static Status open_best(Job *job, const char *folder, int64_t step, Error *error) {
    SavedRun *best = &job->origin.best;
    TRY(saved_run_open(best, job->world, folder, error));
    Author author = engine_author(&job->engine);
    author.overwrite = false;
    Stamp stamp = manifest_stamp(&best->checkpoint.manifest);
    if (stamp.step != step || !author_may_delete(&author, stamp))
        return FAIL(error, STATUS_BAD_INPUT, "%s is another run's", folder);
    return frozen_check_and_mend(&job->engine, &best->checkpoint, error);
}

// The best lies beside the checkpoint that is resumed, unless only that one was set aside.
static Status find_best(Job *job, int64_t step, RunStart *start, Error *error) {
    char path[PATH_MAX];
    TRY(run_folder_checkpoint(&job->folder, step, path, error));
    Status status = start->overwrite ? STATUS_BAD_INPUT : open_best(job, path, step, error);
    if (status == STATUS_OK)
        start->kept_step = size_max(start->kept_step, step);
    if (status != STATUS_BAD_INPUT)
        return status;
    char trimmed[PATH_MAX];
    RunFolder beside;
    TRY(path_trim(trimmed, job->origin.folder, error));
    path_parent(beside.checkpoints, trimmed);
    TRY(run_folder_checkpoint(&beside, step, path, error));
    status = open_best(job, path, step, error);
    job->origin.brings_best = status == STATUS_OK;
    return status;
}

// Going on without the best would end by replacing an exported model with a worse one.
static Status require_best(Job *job, RunStart *start, Error *error) {
    int64_t step = job->evaluations.best_step;
    if (!job->options->keep_best || step == 0 || step == job->engine.counters.steps)
        return STATUS_OK;
    Status status = find_best(job, step, start, error);
    if (status != STATUS_BAD_INPUT)
        return status;
    if (job->origin.saved.record.options.keep_best) {
        error_prefix(error,
                     "--keep-best needs the checkpoint of step %" PRId64
                     ", the best; restore it, or give --keep-best=off to export the last weights",
                     step);
        return status;
    }
    progress_note(job->progress,
                  "Step %" PRId64 " was the best but has no checkpoint, so --keep-best chooses "
                  "from step %" PRId64 " on",
                  step, job->engine.counters.steps);
    job->evaluations.best_step = 0;
    job->origin.compares_afresh = true;
    return STATUS_OK;
}

// A checkpoint from before there were histories has only its options to go by.
static bool evaluates_the_same_rows(const Job *job) {
    const RunRecord *record = &job->origin.saved.record;
    if (record->evaluations.fingerprint != 0)
        return record->evaluations.fingerprint == evaluations_fingerprint(job);
    return record->options.eval_data.count > 0 &&
           record->options.eval_rows == job->options->eval_rows &&
           option_is_same(option_named("eval-data"), &record->options, job->options);
}

Status evaluations_restore(Job *job, RunStart *start, Error *error) {
    EvalHistory *history = &job->evaluations;
    const EvalHistory *saved = &job->origin.saved.record.evaluations;
    uint64_t rows = evaluations_fingerprint(job);
    int64_t step = job->engine.counters.steps;
    *history = eval_history_empty(rows);
    if (step == 0 || !job_evaluates(job))
        return STATUS_OK;
    if (saved->fingerprint != 0)
        *history = *saved;
    // Under another RoPE, an earlier step's weights are no longer the model that was evaluated.
    bool same_model = !options_change_config(job->options, &job->origin.saved.record.options);
    if (!same_model)
        history->best_step = 0;
    bool same_loss = job->options->dpo_beta == job->origin.saved.record.options.dpo_beta;
    bool comparable = same_model && same_loss && evaluates_the_same_rows(job);
    TRY(consult_metrics(job, start->history, comparable, error));
    if (job->origin.begins_phase) // it has a patience of its own
        history->misses = 0;
    bool uncounted = saved->fingerprint == rows && history->latest_step < step;
    job->owes_evaluation = job_evaluation_is_due(job) && (job->line_lacks_evaluation || uncounted);
    TRY(require_best(job, start, error));
    if (comparable)
        return STATUS_OK;

    if (options_evaluates(&job->origin.saved.record.options))
        progress_note(
            job->progress,
            "The %s changed, so the earlier eval losses no longer count towards the best step",
            !same_model ? "model's config has"
            : same_loss ? "eval rows have"
                        : "loss's beta has");
    int64_t contender = job->options->keep_best ? history->best_step : 0;
    *history = eval_history_empty(rows);
    history->best_step = contender;
    history->latest_step = job->owes_evaluation ? 0 : step;
    job->origin.compares_afresh = job->options->keep_best;
    return STATUS_OK;
}

// The job's own state comes back from its checkpoint, but for a loss scale that the command set.
static Status evaluate_earlier_best(Job *job, Error *error) {
    Engine *engine = &job->engine;
    Counters counters = engine->counters;
    Evaluation evaluation;
    TRY(engine_resume(engine, &job->origin.best, error));
    TRY(measure(job, &evaluation, error));
    count(&job->evaluations, engine->counters.steps, evaluation_loss(&evaluation), false);
    TRY(engine_resume(engine, &job->origin.saved, error));
    engine->counters = counters;
    return STATUS_OK;
}

// DPO's starting model is its own reference, so every pair's loss is -log sigmoid(0).
static void assume_no_preference(Job *job) {
    job->evaluations.initial_loss = job->evaluations.latest_loss = M_LN2;
    for (int32_t i = 0; i < job->eval_loaders.count; i++)
        job->initial_eval_losses[i] = job->eval_losses[i] = (NamedLoss){
            job->datasets.eval_data.sources[i].name, job->eval_loaders.loaders[i] ? M_LN2 : NAN};
}

Status evaluations_begin(Job *job, Error *error) {
    EvalHistory *history = &job->evaluations;
    int64_t step = job->engine.counters.steps;
    if (job_evaluates(job) && step == 0 && job->options->objective == OBJECTIVE_DPO) {
        assume_no_preference(job);
        return STATUS_OK;
    }
    if (job_evaluates(job) && step == 0) {
        Evaluation evaluation;
        TRY(measure(job, &evaluation, error));
        history->initial_loss = history->latest_loss = evaluation_loss(&evaluation);
        memcpy(job->initial_eval_losses, job->eval_losses, sizeof job->eval_losses);
        return STATUS_OK;
    }
    if (!job->origin.compares_afresh)
        return STATUS_OK;
    bool has_contender = history->best_step > 0 && history->best_step < step;
    history->best_step = history->latest_step = history->misses = 0;
    if (has_contender)
        TRY(evaluate_earlier_best(job, error));
    return evaluations_make(job, &(double){0}, error);
}
