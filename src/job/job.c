// All that comes before a job's first step, from the cheapest check to the slowest.
#include "job/job.h"

#include "engine/ranks.h"
#include "engine/resume.h"
#include "engine/saving.h"
#include "engine/untrained_tokens.h"
#include "job/checkpoints.h"
#include "job/disk_space.h"
#include "job/evaluations.h"
#include "job/phase.h"
#include "job/references.h"
#include "job/resume.h"
#include "job/save.h"

static Status claim_folder(Job *job, Error *error) {
    const Options *options = job->options;
    TRY(run_folder_name(&job->folder, options->out, error));
    if (job->world->rank != 0)
        return STATUS_OK;
    TRY(run_folder_check_access(&job->folder, error));
    TRY(run_lock_take(&job->lock, options->out, job->progress, error));
    folder_sweep(options->out);
    folder_sweep(job->folder.checkpoints);
    return STATUS_OK;
}

// The options of a run that resumes are whole only when its checkpoint has been found.
static Status check_request(Job *job, Error *error) {
    const World *world = job->world;
    const Options *given = job->options;
    bool may_resume =
        given->resume && given->out && !(given->overwrite && options_resume_is_auto(given));
    if (!may_resume)
        TRY(world_agree(world, options_check(given, error), error));
    TRY(world_agree(world, claim_folder(job, error), error));
    TRY(run_lock_check_shared(&job->lock, given->out, world, error));
    if (may_resume) {
        TRY(resume_find(job, error));
        TRY(world_agree(world, options_check(job->options, error), error));
    }
    return ON_RANK_0(world, run_folder_check_contents(&job->folder, job->options, error), error);
}

Status job_plan(Job *job, const Options *options, const World *world, const Progress *progress,
                Error *error) {
    *job = (Job){.options = options,
                 .world = world,
                 .progress = progress,
                 .saved_step = NONE,
                 .healthy_step = NONE};
    TRY(check_request(job, error));
    Engine *engine = &job->engine;
    *engine = (Engine){
        .purpose = PURPOSE_TRAIN, .options = job->options, .world = world, .progress = progress};
    StandIn stand_in = resume_stand_in(job, options);
    TRY(engine_open(engine, &stand_in, error));
    job->datasets = (Datasets){.model = &engine->model, .cache_fallback = options->out};
    if (job_is_resumed(job))
        resume_describe_data(job);
    TRY(datasets_measure(&job->datasets, error));
    if (job_is_resumed(job))
        return resume_plan(job, options, error);
    TRY(engine_plan(engine, job->datasets.length, error));
    return untrained_tokens_train(engine, &job->datasets, error);
}

Options job_chosen_options(const Job *job) {
    return schedule_chosen_options(&job->schedule, engine_chosen_options(&job->engine));
}

static void note_surprises(const Job *job) {
    Options chosen = job_chosen_options(job);
    int64_t decay = job->schedule.decay_steps;
    if (chosen.steps > 0 && job->schedule.warmup_steps >= chosen.steps)
        progress_note(job->progress, "--warmup-steps outlasts the run, so --lr is never reached");
    else if (chosen.schedule == SCHEDULE_WSD && decay > chosen.steps - job->schedule.warmup_steps)
        progress_note(job->progress, "--decay-steps overlaps the warm-up, so --lr is never held");
    if (chosen.recompute == RECOMPUTE_NONE && chosen.recompute_modules)
        progress_note(job->progress, "--recompute-modules has no effect with --recompute none");
}

static Status start_engine(Job *job, Error *error) {
    Engine *engine = &job->engine;
    SavedRun *saved = job_is_resumed(job) ? &job->origin.saved : NULL;
    engine->start.replaced |=
        job->options->merge && path_lies_within(job->options->model, job->folder.model);
    if (saved && saved->checkpoint.lacks_only_frozen)
        TRY(frozen_mend(engine, &saved->checkpoint, error));
    TRY(engine_start(engine, saved, error));
    Options chosen = job_chosen_options(job);
    uint64_t data = mixture_facts(&job->datasets.data).fingerprint;
    TRY(world_agree(job->world, engine_identify(engine, &chosen, data, saved, error), error));
    if (!saved)
        return STATUS_OK;
    if (chosen.loss_scale != saved->record.options.loss_scale)
        engine->counters.scaler = loss_scaler_start(chosen.loss_scale);
    return STATUS_OK;
}

static Status reserve_copy(Job *job, Error *error) {
    Engine *engine = &job->engine;
    if (schedule_saves_on_the_way(&job->schedule, job->options, engine->counters.steps,
                                  engine->planning.plan.totals.seconds))
        engine_plan_copy(engine);
    if (engine->planning.copy_bytes == 0)
        return STATUS_OK;
    return world_agree(job->world, state_copy_open(&job->saving.copy, engine_state(engine), error),
                       error);
}

static Status take_folder_over(Job *job, const RunStart *start, Error *error) {
    job->earlier.in_place = start->overwrite;
    TRY(run_folder_start(&job->folder, start, &job->metrics, job->progress, error));
    job->plots = (Plots){.options = job_chosen_options(job),
                         .plan = &job->engine.planning.plan,
                         .evaluations = &job->evaluations,
                         .progress = job->progress};
    plots_open(&job->plots, job->folder.metrics);
    return STATUS_OK;
}

static Status check_outputs(Job *job, Error *error) {
    const World *world = job->world;
    RunStart *start = &job->start;
    TRY(world_agree(world, resume_describe_start(job, start, error), error));
    TRY(evaluations_restore(job, start, error));
    job->saved_step = start->kept_step == start->step ? start->step : NONE;
    TRY(world_broadcast(world, 0, &job->saved_step, sizeof job->saved_step, error));
    job->healthy_step = health_is_good(&job->engine) ? job->saved_step : NONE;
    job->saved_updates = job->engine.counters.updates;
    TRY(ON_RANK_0(world, disk_space_check(job, start, error), error));
    // The first save may be that of a stop, with seconds to spare.
    const char *place = path_is_folder(job->folder.checkpoints) ? job->folder.checkpoints : NULL;
    if (job->options->save_every != 0)
        TRY(frozen_store(&job->engine, place, CHECK_IF_TOUCHED, error));
    return trace_open(&job->engine, error);
}

Status job_start(Job *job, Error *error) {
    TRY(datasets_open(&job->datasets, error));
    const Mixture *data = &job->datasets.data;
    if (job_is_resumed(job))
        TRY(phase_continue(job, error));
    Options chosen = engine_chosen_options(&job->engine);
    TRY(schedule_make(&job->schedule, &chosen, data, job->phase, error));
    job->epoch_start = data->weighted
                           ? job->phase.step
                           : job->origin.saved.checkpoint.manifest.counters.steps -
                                 divide_up(job->place.sources[0].next.row, chosen.batch_size);
    if (job_is_resumed(job))
        TRY(resume_check_training(job, error));
    if (job->origin.outcome != 0 && !job->origin.begins_phase)
        job->origin.finished =
            job->origin.outcome ==
            save_outcome(job, job->origin.saved.checkpoint.manifest.counters.steps);
    if (job->origin.finished)
        return STATUS_OK;
    note_surprises(job);
    TRY(references_open(job, error));
    TRY(feed_create_loader(&job->engine, data, &job->loader, error));
    if (job_evaluates(job))
        TRY(feed_create_eval_loaders(&job->engine, &job->datasets.eval_data, &job->eval_loaders,
                                     error));
    TRY(start_engine(job, error));
    TRY(reserve_copy(job, error));
    return check_outputs(job, error);
}

// What an earlier run left is touched last, when nothing else can be refused.
Status job_begin(Job *job, Error *error) {
    TRY(references_complete(job, error));
    TRY(evaluations_begin(job, error));
    checkpoint_close(&job->origin.saved.checkpoint);
    if (job_is_resumed(job))
        resume_describe_exports(job, &job->start);
    TRY(ON_RANK_0(job->world, take_folder_over(job, &job->start, error), error));
    job->saved_at = clock_seconds();
    return STATUS_OK;
}

void job_close(Job *job) {
    checkpoints_close(job);
    plots_close(&job->plots);
    file_close(&job->metrics);
    feed_free_eval_loaders(&job->eval_loaders);
    loader_free(job->loader);
    datasets_close(&job->datasets);
    engine_close(&job->engine);
    earlier_run_close(&job->earlier, &job->folder, job->progress);
    run_lock_release(&job->lock);
    options_free(&job->origin.options);
    saved_run_close(&job->origin.saved);
    saved_run_close(&job->origin.best);
}
