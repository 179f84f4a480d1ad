// Ranks talk only between steps and on their first thread, so a save in the background has stages.
// Each rank's thread writes its shard. After the first step that finds them all done, the
// checkpoint gets its name. Rank 0's thread then removes the surplus ones.
#include "job/checkpoints.h"

#include "engine/saving.h"
#include "job/phase.h"
#include "job/references.h"

RunRecord checkpoints_record(const Job *job) {
    RunRecord record = {
        .options = job_chosen_options(job),
        .start = job->engine.start,
        .past = job->engine.stamps,
        .has_data = true,
        .old_rules = job->datasets.old_rules,
        .hub_commits = job->datasets.sources.pins,
        .date = datasets_written_date(&job->datasets),
        .split_length = job->datasets.split_length,
        .evaluations = job->evaluations,
        .evaluates_by_path = job->datasets.eval_data.count > 1,
        .references = job->references,
    };
    phase_record(job, &record);
    return record;
}

Status checkpoints_set_earlier_run_aside(Job *job, Error *error) {
    return world_agree(job->world, earlier_run_set_aside(&job->earlier, &job->folder, error),
                       error);
}

static void take_stock(Job *job) {
    Saving *saving = &job->saving;
    saving->author = engine_author(&job->engine);
    saving->updates = job->engine.counters.updates;
    saving->best_step = job->options->keep_best ? job_result_step(job) : NONE;
    saving->healthy = health_is_good(&job->engine);
}

static Status begin(Job *job, ShardedState state, Error *error) {
    Saving *saving = &job->saving;
    take_stock(job);
    TRY(run_folder_checkpoint(&job->folder, job->engine.counters.steps, saving->folder, error));
    TRY(checkpoints_set_earlier_run_aside(job, error));
    RunRecord record = checkpoints_record(job);
    return engine_begin_save(&job->engine, state, saving->folder, false, &record, &saving->save,
                             error);
}

static Status write_shard(void *context, const Progress *progress, Error *error) {
    Job *job = context;
    return checkpoint_write(job->saving.save, progress, error);
}

static Status end(Job *job, Status written, Error *error) {
    Saving *saving = &job->saving;
    TRY(checkpoint_end(&saving->save, written, error));
    progress_note(job->progress, "Saved %s", saving->folder);
    references_drop_scores(job);
    job->saved_step = saving->author.stamp.step;
    job->saved_updates = saving->updates;
    job->saved_at = clock_seconds();
    if (saving->healthy)
        job->healthy_step = job->saved_step;
    return STATUS_OK;
}

Status checkpoints_write(Job *job, Error *error) {
    activity_set(job->world->activity, "saving a checkpoint");
    TRY(begin(job, engine_state(&job->engine), error));
    return end(job, write_shard(job, job->progress, error), error);
}

static Status remove_surplus(void *context, const Progress *progress, Error *error) {
    Job *job = context;
    const Saving *saving = &job->saving;
    if (job->world->rank != 0 || !saving->healthy)
        return STATUS_OK;
    TRY(earlier_run_delete(&job->earlier, &job->folder, progress, error));
    return run_folder_prune(&job->folder, job->options->keep, saving->best_step, &saving->author,
                            progress, error);
}

Status checkpoints_remove_surplus(Job *job, Error *error) {
    activity_set(job->world->activity, "removing old checkpoints");
    take_stock(job);
    return world_agree(job->world, remove_surplus(job, job->progress, error), error);
}

Status checkpoints_start(Job *job, Error *error) {
    Saving *saving = &job->saving;
    activity_set(job->world->activity, "copying the state for a checkpoint");
    ShardedState state;
    TRY(world_agree(job->world, state_copy_take(&saving->copy, &state, error), error));
    TRY(begin(job, state, error));
    job->saved_at = clock_seconds();
    saving->awaits_verdict = !job->engine.health.judged;
    saving->stage = SAVING_SHARD;
    task_start(&saving->task, write_shard, job);
    return STATUS_OK;
}

// The next step measures the saved weights' loss anyway, which spares a forward pass. If that
// leaves a doubt, they share the verdict on the weights that it gave.
Status checkpoints_judge(Job *job, bool vouched, Error *error) {
    Saving *saving = &job->saving;
    Engine *engine = &job->engine;
    bool in_doubt = saving->awaits_verdict && !vouched;
    saving->awaits_verdict = false;
    if (!in_doubt)
        return STATUS_OK;
    saving->healthy = false;
    if (engine->broken)
        return STATUS_OK;
    TRY(health_judge(engine, error));
    saving->healthy = !engine->counters.diverged;
    checkpoint_set_diverged(saving->save, engine->counters.diverged);
    return STATUS_OK;
}

Status checkpoints_advance(Job *job, Error *error) {
    Saving *saving = &job->saving;
    bool wrote = saving->stage == SAVING_SHARD;
    activity_set(job->world->activity, wrote ? "saving a checkpoint" : "removing old checkpoints");
    Status status = task_finish(&saving->task, job->progress, error);
    saving->stage = SAVING_NOTHING;
    if (!wrote)
        return world_agree(job->world, status, error);
    TRY(end(job, status, error));
    saving->stage = SAVING_SURPLUS;
    task_start(&saving->task, remove_surplus, job);
    return STATUS_OK;
}

Status checkpoints_settle(Job *job, Error *error) {
    TRY(checkpoints_judge(job, false, error));
    while (job->saving.stage != SAVING_NOTHING)
        TRY(checkpoints_advance(job, error));
    return STATUS_OK;
}

void checkpoints_close(Job *job) {
    task_finish(&job->saving.task, NULL, IGNORED_ERROR);
    checkpoint_discard(&job->saving.save);
    state_copy_close(&job->saving.copy);
}
