// Finds a run's newest valid checkpoint, and decides what a command may change about that run.
#include "job/resume.h"

#include "engine/machine.h"
#include "engine/model_match.h"
#include "engine/ranks.h"
#include "engine/resume.h"
#include "options/resumed.h"

#include <inttypes.h>

// If it `may_mend`, a damaged frozen shard is left to frozen_mend.
static Status open_valid(Job *job, const char *folder, bool may_mend, Error *error) {
    SavedRun *saved = &job->origin.saved;
    activity_set(job->world->activity, "checking a checkpoint");
    TRY(saved_run_open(saved, job->world, folder, error));
    Status status = checkpoint_check(&saved->checkpoint, job->world, job->progress, error);
    if (!may_mend || !saved->checkpoint.lacks_only_frozen)
        TRY(status);
    if (!saved->record.has_data)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s was saved through the library, so it has no schedule or place in the data "
                    "to go on from; resume it there, or use shardline export and train that model",
                    folder);
    return path_copy(job->origin.folder, folder, error);
}

// Checkpoints share their frozen shard, so damage to it may leave no earlier one to go back to.
static Status open_newest(Job *job, Error *error) {
    Error first_damage = {""};
    char mendable[PATH_MAX] = "";
    for (int64_t step = INT64_MAX;;) {
        TRY(ON_RANK_0(job->world, run_folder_newest(&job->folder, step, &step, error), error));
        TRY(world_broadcast(job->world, 0, &step, sizeof step, error));
        if (step == NONE)
            break;
        char folder[PATH_MAX];
        TRY(run_folder_checkpoint(&job->folder, step, folder, error));
        Status status = open_valid(job, folder, false, error);
        if (status == STATUS_OK || job->origin.saved.checkpoint.fault != FAULT_DAMAGED)
            return status;
        progress_note(job->progress, "Passing over a damaged checkpoint: %s", error->message);
        if (!*first_damage.message)
            first_damage = *error;
        if (!*mendable && job->origin.saved.checkpoint.lacks_only_frozen)
            TRY(path_copy(mendable, folder, error));
    }
    if (*mendable)
        return open_valid(job, mendable, true, error);
    if (*first_damage.message)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--resume auto: no checkpoint in %s is valid; restore one, or give --overwrite "
                    "in place of --resume to start afresh. In the newest, %s",
                    job->folder.checkpoints, first_damage.message);
    if (job->options->new_phase)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--new-phase needs a checkpoint, and %s has none; give --resume the one that "
                    "the phase begins from",
                    job->folder.out);
    progress_note(job->progress, "There is no checkpoint in %s, so the run starts at step 1",
                  job->folder.out);
    return STATUS_OK;
}

// The exported model stands in for a checkpoint's config and tokenizer. An adapter has no config.
// A run that can go on from its checkpoint is known to be finished only once its options are.
static Status open_finished(Job *job, Error *error) {
    Origin *origin = &job->origin;
    json_t *object = NULL;
    TRY(json_read_object(job->folder.finished, MANIFEST_MAX_BYTES, &object, error));
    Status status = run_record_read(&origin->saved.record, object, job->folder.finished, error);
    uint64_t outcome = json_hash_value(json_object_get(object, "outcome"));
    json_decref(object);
    TRY(status);
    const char *result =
        origin->saved.record.options.merge ? job->folder.model : job->folder.adapter;
    if (!path_exists(result))
        return STATUS_OK;
    int64_t newest = NONE;
    if (outcome != 0)
        TRY(run_folder_newest(&job->folder, INT64_MAX, &newest, error));
    origin->finished = newest == NONE;
    origin->outcome = origin->finished ? 0 : outcome;
    return origin->finished ? path_copy(origin->folder, result, error) : STATUS_OK;
}

static Status find_automatically(Job *job, Error *error) {
    const World *world = job->world;
    bool finished = path_exists(job->folder.finished);
    TRY(world_broadcast(world, 0, &finished, sizeof finished, error));
    if (finished)
        TRY(world_agree(world, open_finished(job, error), error));
    return job->origin.finished ? STATUS_OK : open_newest(job, error);
}

static Status find_named(Job *job, const char *folder, Error *error) {
    char inner[PATH_MAX];
    TRY(path_join(inner, folder, "checkpoints", error));
    Status status = STATUS_OK;
    if (!path_is_folder(folder) || path_is_folder(inner))
        status = FAIL(error, STATUS_BAD_INPUT,
                      "--resume %s is not a checkpoint's folder; give one such as "
                      "run/checkpoints/step-100, or auto for the newest in --out",
                      folder);
    TRY(world_agree(job->world, status, error));
    return open_valid(job, folder, true, error);
}

// Only a run that turns out to begin needs the folder of its --adapter.
static Status take_adapter(Job *job, Error *error) {
    Options *own = &job->origin.options;
    TRY(options_copy(own, job->options, error));
    job->options = own;
    return options_take_adapter(own, error);
}

static bool is_as_saved(const char *given, const char *saved) {
    return !given || (saved && strcmp(given, saved) == 0);
}

// Without a new phase, the data's fingerprint shows whether a tokenizer gives other ids.
static Status refuse_other_tokenizer(const Job *job, const Options *given, Error *error) {
    const Origin *origin = &job->origin;
    if (!given->new_phase ||
        is_as_saved(given->tokenizer, origin->saved.record.options.tokenizer) ||
        !folder_has(origin->folder, TOKENIZER_FILE))
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "--tokenizer %s is not what %s was trained with, and a new phase keeps the "
                "model's tokenizer; leave it out, as the checkpoint has its own",
                given->tokenizer, origin->folder);
}

Status resume_find(Job *job, Error *error) {
    const Options *given = job->options;
    Origin *origin = &job->origin;
    TRY(options_resume_is_auto(given) ? find_automatically(job, error)
                                      : find_named(job, given->resume, error));
    if (!job_is_resumed(job))
        return given->adapter ? world_agree(job->world, take_adapter(job, error), error)
                              : STATUS_OK;
    const RunRecord *record = &origin->saved.record;
    Status status = options_merge(&origin->options, given, &record->options, record->working_folder,
                                  job->progress, error);
    TRY(world_agree(job->world, status, error));
    job->options = &origin->options;
    TRY(options_refuse_changes(job->options, &record->options, true, origin->folder, error));
    TRY(refuse_other_tokenizer(job, given, error));
    if (origin->finished && !record->options.merge && origin->options.adapter)
        origin->options.adapter = origin->folder; // it has all that the first one had
    return STATUS_OK;
}

// A finished run's adapter has no config, so its model is read again. A checkpoint's tokenizer has
// the template that its run was given, whatever has become of that file.
StandIn resume_stand_in(const Job *job, const Options *given) {
    const Options *saved = &job->origin.saved.record.options;
    if (!job_is_resumed(job) || (job->origin.finished && !saved->merge))
        return (StandIn){0};
    bool same_tokenizer = is_as_saved(given->tokenizer, saved->tokenizer);
    return (StandIn){job->origin.folder, same_tokenizer,
                     same_tokenizer && is_as_saved(given->chat_template, saved->chat_template),
                     .changes_made = saved->set.count};
}

void resume_describe_data(Job *job) {
    const RunRecord *record = &job->origin.saved.record;
    Datasets *datasets = &job->datasets;
    datasets->saved_fingerprint = record->data_fingerprint;
    datasets->old_rules =
        record->old_rules && !options_take_other_data(job->options, &record->options);
    bool as_many = job->options->eval_data.count == record->options.eval_data.count;
    datasets->joins_eval_data = datasets->old_rules || (as_many && !record->evaluates_by_path);
    if (job->options->eval_split > 0 && record->options.eval_split > 0 &&
        (record->split_length > 0 || job->options->seq_len != record->options.seq_len))
        datasets->split_length =
            record->split_length > 0 ? record->split_length : (int32_t)record->options.seq_len;
    datasets->date = record->date;
    datasets->sources.saved_pins = record->hub_commits;
}

Status resume_peek(const Options *options, SavedRun *saved, Error *error) {
    World alone = world_alone();
    if (!options_resume_is_auto(options))
        return saved_run_open(saved, &alone, options->resume, error);
    RunFolder folder;
    TRY(run_folder_name(&folder, options->out, error));
    Status status = STATUS_BAD_INPUT;
    for (int64_t step = INT64_MAX; status == STATUS_BAD_INPUT;) {
        char path[PATH_MAX];
        TRY(run_folder_newest(&folder, step, &step, error));
        if (step == NONE)
            return FAIL(error, STATUS_BAD_INPUT, "%s has no valid checkpoint", options->out);
        TRY(run_folder_checkpoint(&folder, step, path, error));
        status = saved_run_open(saved, &alone, path, error);
    }
    return status;
}

// The engine reads the origin's options, and the checkpoints record them, so each try goes there.
static Status plan_with(Job *job, Options options, Error *error) {
    job->origin.options = options;
    return engine_plan(&job->engine, job->datasets.length, error);
}

// The saved plan comes first. Its micro-batch is given up last, since that decides the order in
// which gradients are summed.
Status resume_plan(Job *job, const Options *given, Error *error) {
    Engine *engine = &job->engine;
    const RunRecord *record = &job->origin.saved.record;
    const Options *saved = &record->options;
    TRY(model_match_start(engine, record, job->origin.folder, given->model != NULL,
                          job->folder.model, error));
    Options asked = *job->options;
    bool same_layout = asked.ranks == saved->ranks && engine->hardware.device == saved->device;
    int64_t cores = machine_rank_threads(job->world->local_size, false);
    TRY(world_combine(job->world, COMBINE_MIN, &cores, 1, error));
    if (same_layout && asked.threads == AUTO && saved->threads <= cores)
        asked.threads = saved->threads;

    bool same_step =
        same_layout && asked.seq_len == saved->seq_len && asked.batch_size == saved->batch_size;
    Status status = plan_with(job, options_with_saved_plan(&asked, saved, same_step), error);
    bool keeps_order = same_step && asked.micro_batch == AUTO;
    if (status == STATUS_BAD_INPUT && keeps_order) {
        Options ordered = asked;
        ordered.micro_batch = saved->micro_batch;
        status = plan_with(job, ordered, error);
    }
    if (status != STATUS_BAD_INPUT)
        return status;
    TRY(plan_with(job, asked, error));
    if (keeps_order && engine->planning.plan.options.micro_batch != saved->micro_batch)
        progress_note(job->progress,
                      "The saved --micro-batch %" PRId64 " no longer fits, so rounding will differ",
                      saved->micro_batch);
    return STATUS_OK;
}

// A branch equals the run that was planned so only if its decay lies wholly after the checkpoint.
static void note_missed_decay(const Job *job) {
    const SavedRun *saved = &job->origin.saved;
    const Options *before = &saved->record.options;
    const Schedule *schedule = &job->schedule;
    int64_t updates = saved->checkpoint.manifest.counters.updates;
    Options now = job_chosen_options(job);
    bool moved = now.steps != before->steps || now.decay_steps != before->decay_steps;
    if (moved && now.schedule == SCHEDULE_WSD && updates < now.steps &&
        updates > now.steps - schedule->decay_steps + 1)
        progress_note(
            job->progress,
            "The decay of %" PRId64 " steps would have begun before this checkpoint, so "
            "the learning rate goes to %.4g at once; --decay-steps %" PRId64 " begins it here",
            schedule->decay_steps, schedule_learning_rate(schedule, updates), now.steps - updates);
}

// Every rank has the same options, data and record, and so the same status.
Status resume_check_training(Job *job, Error *error) {
    const Origin *origin = &job->origin;
    const RunRecord *record = &origin->saved.record;
    int64_t step = origin->saved.checkpoint.manifest.counters.steps;
    if (!origin->finished && job->schedule.steps < step)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is at step %" PRId64 ", beyond the run's %" PRId64
                    "; raise --steps, --tokens or --epochs, or resume from an earlier checkpoint",
                    origin->folder, step, job->schedule.steps);
    if (!origin->finished && origin->begins_phase && job->schedule.steps == step)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the run ends at step %" PRId64 ", so --new-phase would have no steps; raise "
                    "--steps or --tokens, which count from the run's start, or give --epochs",
                    step);
    Options chosen = job_chosen_options(job);
    bool changed =
        options_note_changes(&chosen, &record->options, job->progress) > 0 || origin->begins_phase;
    note_missed_decay(job);
    if (changed && options_resume_is_auto(job->options) && path_exists(job->folder.earlier_metrics))
        return FAIL(
            error, STATUS_BAD_INPUT,
            "%s is of the run that --overwrite had begun to replace, and the new run has no "
            "checkpoint; give --overwrite to start that again, or --resume %s to go on with "
            "the earlier run",
            origin->folder, origin->folder);
    if (changed && origin->finished)
        return FAIL(
            error, STATUS_BAD_INPUT,
            "the run in %s finished %s, so it cannot go on with other options; start a new run "
            "with --model %s",
            job->folder.out,
            record->options.save_every == 0 ? "under --save-every 0"
                                            : "and its checkpoints have gone",
            job->folder.model);
    return STATUS_OK;
}

static bool lies_in_model(const Job *job, const char *path) {
    return path && path_lies_within(path, job->folder.model);
}

// A checkpoint in another run's folder brings that run's metrics.
static Status find_history(const Job *job, char history[PATH_MAX], Error *error) {
    char out[PATH_MAX];
    RunFolder other;
    TRY(path_join(out, job->origin.folder, "../..", error));
    TRY(run_folder_name(&other, out, error));
    bool brought = path_lies_within(job->origin.folder, other.checkpoints) &&
                   path_exists(run_folder_history(&other));
    const char *own = job->options->overwrite ? "" : run_folder_history(&job->folder);
    return path_copy(history, brought ? run_folder_history(&other) : own, error);
}

static bool model_is_input(const Job *job) {
    return lies_in_model(job, job->options->model) || lies_in_model(job, job->options->tokenizer);
}

Status resume_describe_start(const Job *job, RunStart *start, Error *error) {
    const Options *options = job->options;
    // A model that stays is replaced by the export, which spares one that this run reads.
    *start = (RunStart){
        .overwrite = options->overwrite,
        .kept_step = NONE,
        .keeps_model = (!options->resume && options->merge) || model_is_input(job),
        .keeps_adapter =
            (!options->resume && options->lora_rank > 0) ||
            (options->adapter && path_lies_within(options->adapter, job->folder.adapter)),
    };
    if (!job_is_resumed(job))
        return STATUS_OK;

    const char *origin = job->origin.folder;
    char place[PATH_MAX];
    start->step = job->engine.counters.steps;
    TRY(run_folder_checkpoint(&job->folder, start->step, place, error));
    bool in_place = path_lies_within(origin, place);
    if (in_place || path_lies_within(origin, job->folder.checkpoints))
        start->kept_step = start->step - !in_place;
    return find_history(job, start->history, error);
}

void resume_describe_exports(const Job *job, RunStart *start) {
    const Options *options = job->options;
    bool replaceable = options->overwrite || (start->kept_step == start->step && job_is_over(job));
    start->keeps_adapter = replaceable && options->lora_rank > 0;
    start->keeps_model = (model_is_input(job) ? !options->merge : replaceable && options->merge) ||
                         lies_in_model(job, model_files_given_tokenizer(&job->engine.model));
}
