// Finds the checkpoint to resume from, and holds the command against the run that saved it.
#include "engine/machine.h"
#include "job/resumed_options.h"
#include "job/run_parts.h"
#include "options/trainer_flags.h"

#include <inttypes.h>
#include <stdio.h>

static bool same_text(const char *a, const char *b) {
    return a && b && strcmp(a, b) == 0;
}

static Status read_record(Run *run, json_t *object, const char *name, Error *error) {
    TRY(run_record_read(&run->origin.record, object, name, error));
    if (!run->origin.record.has_data)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s was saved through the library, so it has no schedule or place in the data "
                    "to go on from; resume it there, or use shardline export and train that model",
                    name);
    return STATUS_OK;
}

static Status open_valid(Run *run, const char *folder, Error *error) {
    Checkpoint *checkpoint = &run->origin.checkpoint;
    activity_set(run->world->activity, "checking a checkpoint");
    checkpoint_close(checkpoint);
    TRY(checkpoint_open(checkpoint, run->world, folder, error));
    TRY(checkpoint_check(checkpoint, run->world, run->progress, error));
    snprintf(run->origin.folder, sizeof run->origin.folder, "%s", folder);
    Status status = read_record(run, checkpoint->manifest.run, folder, error);
    return world_agree(run->world, status, error);
}

// Only rank 0 has the list.
static Status open_newest(Run *run, const StepList *steps, Error *error) {
    Error first_damage = {""};
    for (int32_t index = steps->count - 1;; index--) {
        int64_t step = index >= 0 ? steps->items[index] : NONE;
        TRY(world_broadcast(run->world, 0, &step, sizeof step, error));
        if (step == NONE)
            break;
        char folder[PATH_MAX];
        TRY(run_folder_checkpoint(&run->folder, step, folder, error));
        Status status = open_valid(run, folder, error);
        if (status == STATUS_OK || run->origin.checkpoint.fault != FAULT_DAMAGED)
            return status;
        progress_note(run->progress, "Passing over a damaged checkpoint: %s", error->message);
        if (!*first_damage.message)
            first_damage = *error;
    }
    if (*first_damage.message)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--resume auto: no checkpoint in %s is sound; restore one, or give --overwrite "
                    "in place of --resume to start afresh. In the newest, %s",
                    run->folder.checkpoints, first_damage.message);
    progress_note(run->progress, "There is no checkpoint in %s, so the run starts at step 1",
                  run->folder.out);
    return STATUS_OK;
}

static Status read_finished(const RunFolder *folder, RunRecord *record, Error *error) {
    json_t *object = NULL;
    TRY(json_read_object(folder->finished, MANIFEST_MAX_BYTES, &object, error));
    Status status = run_record_read(record, object, folder->finished, error);
    json_decref(object);
    return status;
}

// The exported model stands in for a checkpoint's config and tokenizer. An adapter has no config.
static Status open_finished(Run *run, Error *error) {
    Origin *origin = &run->origin;
    TRY(read_finished(&run->folder, &origin->record, error));
    const char *result = origin->record.options.merge ? run->folder.model : run->folder.adapter;
    origin->finished = path_exists(result);
    if (origin->finished)
        snprintf(origin->folder, sizeof origin->folder, "%s", result);
    else
        options_free(&origin->record.options);
    return STATUS_OK;
}

static Status find_automatically(Run *run, Error *error) {
    const World *world = run->world;
    bool finished = path_exists(run->folder.finished);
    TRY(world_broadcast(world, 0, &finished, sizeof finished, error));
    if (finished)
        TRY(world_agree(world, open_finished(run, error), error));
    if (run->origin.finished)
        return STATUS_OK;

    Pool pool = {0};
    StepList steps = {0};
    Status status =
        world->rank == 0 ? run_folder_list(&run->folder, &pool, &steps, error) : STATUS_OK;
    status = world_agree(world, status, error);
    if (status == STATUS_OK)
        status = open_newest(run, &steps, error);
    pool_free(&pool);
    return status;
}

static Status find_named(Run *run, const char *folder, Error *error) {
    char inner[PATH_MAX];
    TRY(path_join(inner, folder, "checkpoints", error));
    Status status = STATUS_OK;
    if (!path_is_folder(folder) || path_is_folder(inner))
        status = FAIL(error, STATUS_BAD_INPUT,
                      "--resume %s is not a checkpoint's folder; give one such as "
                      "run/checkpoints/step-100, or auto for the newest in --out",
                      folder);
    TRY(world_agree(run->world, status, error));
    return open_valid(run, folder, error);
}

Status resume_find(Run *run, Error *error) {
    Options *options = run->options;
    Origin *origin = &run->origin;
    TRY(options_resume_is_auto(options) ? find_automatically(run, error)
                                        : find_named(run, options->resume, error));
    if (!run_is_resumed(run))
        return STATUS_OK;
    const Options *saved = &origin->record.options;
    origin->names_model = options->model != NULL;
    run->start = origin->record.start;
    run->inputs.saved_fingerprint = origin->record.data_fingerprint;
    if (!origin->finished || saved->merge) {
        run->inputs.saved_model = origin->folder;
        run->inputs.saved_tokenizer =
            !options->tokenizer || same_text(options->tokenizer, saved->tokenizer);
    }
    Status status = options_adopt(options, &origin->record, run->progress, error);
    TRY(world_agree(run->world, status, error));
    return options_refuse_changes(options, saved, origin->folder, error);
}

static Status peek_at(const char *folder, RunRecord *record, Error *error) {
    World alone = world_alone();
    Checkpoint checkpoint;
    Status status = checkpoint_open(&checkpoint, &alone, folder, error);
    if (status == STATUS_OK)
        status = run_record_read(record, checkpoint.manifest.run, folder, error);
    checkpoint_close(&checkpoint);
    return status;
}

// Reads no more than a manifest. Trainer's flags may be what names the checkpoint.
static Status peek(Options *copy, RunRecord *record, Error *error) {
    World alone = world_alone();
    copy->ranks = 1;
    TRY(aliases_apply(copy, &alone, error));
    if (!copy->resume || !copy->out)
        return STATUS_BAD_INPUT;
    if (!options_resume_is_auto(copy))
        return peek_at(copy->resume, record, error);
    RunFolder folder;
    StepList steps;
    TRY(run_folder_name(&folder, copy->out, error));
    TRY(run_folder_list(&folder, &copy->pool, &steps, error));
    Status status = STATUS_BAD_INPUT;
    for (int32_t index = steps.count - 1; index >= 0 && status == STATUS_BAD_INPUT; index--) {
        char path[PATH_MAX];
        options_free(&record->options);
        TRY(run_folder_checkpoint(&folder, steps.items[index], path, error));
        status = peek_at(path, record, error);
    }
    return status;
}

void run_adopt_launch(Options *options, bool has_launcher) {
    Options copy;
    RunRecord record = {0};
    Error ignored;
    if (options_copy(&copy, options, &ignored) == STATUS_OK &&
        peek(&copy, &record, &ignored) == STATUS_OK) {
        const Options *saved = &record.options;
        if (options->ranks == AUTO && !has_launcher && options_given(saved, "ranks"))
            options->ranks = saved->ranks;
        if (options->device == AUTO && options_given(saved, "device"))
            options->device = saved->device;
        if (!options_given(options, "timeout"))
            options->timeout = saved->timeout;
    }
    options_free(&record.options);
    options_free(&copy);
}

static Status choose_plan(Run *run, Error *error) {
    return planning_choose(&run->planning, run->options, run->world, &run->hardware,
                           &run->inputs.graph, &run->inputs.facts, error);
}

static void restore_options(Run *run, Options earlier) {
    plan_free(&run->planning.plan);
    earlier.pool = run->options->pool;
    *run->options = earlier;
}

// The micro-batch is given up last, since it decides the order in which gradients are summed.
Status resume_plan(Run *run, Error *error) {
    Options *options = run->options;
    const Options *saved = &run->origin.record.options;
    bool same_layout = options->ranks == saved->ranks && options->device == saved->device;
    int64_t cores = machine_thread_share(run->world->local_size, false);
    TRY(world_combine(run->world, COMBINE_MIN, &cores, 1, error));
    if (same_layout && options->threads == AUTO && saved->threads <= cores)
        options->threads = saved->threads;

    Options asked = *options;
    options_adopt_plan(options, saved, same_layout);
    Status status = choose_plan(run, error);
    if (status == STATUS_BAD_INPUT && same_layout && asked.micro_batch == AUTO) {
        restore_options(run, asked);
        options->micro_batch = saved->micro_batch;
        status = choose_plan(run, error);
    }
    if (status != STATUS_BAD_INPUT)
        return status;
    restore_options(run, asked);
    TRY(choose_plan(run, error));
    if (same_layout && options->micro_batch != saved->micro_batch && asked.micro_batch == AUTO)
        progress_note(run->progress,
                      "The saved --micro-batch %" PRId64 " no longer fits, so rounding will differ",
                      saved->micro_batch);
    return STATUS_OK;
}

// Every rank has the same options, data and record, and so the same status.
Status resume_check_training(Run *run, Error *error) {
    const Origin *origin = &run->origin;
    const RunRecord *record = &origin->record;
    DatasetFacts facts = dataset_facts(run->inputs.data);
    if (facts.fingerprint != record->data_fingerprint || record->position.row >= facts.rows)
        return FAIL(
            error, STATUS_BAD_INPUT,
            "--data gives other tokens than %s was trained on; give the same files, "
            "fields, --tokenizer and --end-token, or start a new run from its exported model",
            origin->folder);
    int64_t step = origin->checkpoint.manifest.state.steps;
    if (!origin->finished && run->options->steps < step)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is at step %" PRId64 ", beyond the run's %" PRId64
                    "; raise --steps or --epochs, or resume from an earlier checkpoint",
                    origin->folder, step, run->options->steps);
    bool changed = options_state_changes(run->options, &record->options, run->progress) > 0;
    if (changed && options_resume_is_auto(run->options) && path_exists(run->folder.earlier_metrics))
        return FAIL(
            error, STATUS_BAD_INPUT,
            "%s is of the run that --overwrite had begun to replace, and the new run has no "
            "checkpoint; give --overwrite to start that again, or --resume %s to go on with "
            "the earlier run",
            origin->folder, origin->folder);
    if (changed && origin->finished)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the run in %s finished under --save-every 0, so it cannot go on with other "
                    "options; start a new run with --model %s",
                    run->folder.out, run->folder.model);
    return STATUS_OK;
}

Status resume_load(Run *run, Error *error) {
    const RunRecord *record = &run->origin.record;
    TRY(checkpoint_load(&run->origin.checkpoint, &run->trainer, run->progress, error));
    if (run->options->loss_scale != record->options.loss_scale)
        run->trainer.state.scaler = loss_scaler_start(run->options->loss_scale);
    run->position = record->position;
    TRY(frozen_keep_originals(run, error));
    checkpoint_close(&run->origin.checkpoint);
    return STATUS_OK;
}

static Status keep_last(void *last, const StepMetrics *metrics, Error *error) {
    (void)error;
    *(StepMetrics *)last = *metrics;
    return STATUS_OK;
}

// A stop or a failure during an evaluation leaves the step's line without its result.
Status resume_find_owed_evaluation(Run *run, Error *error) {
    if (!run_evaluation_is_due(run))
        return STATUS_OK;
    StepMetrics last = {0};
    Status status = run->world->rank == 0
                        ? metrics_read(run->folder.metrics, keep_last, &last, error)
                        : STATUS_OK;
    TRY(world_agree(run->world, status, error));
    run->owes_evaluation = last.step == run->trainer.state.steps && !last.evaluated;
    return world_broadcast(run->world, 0, &run->owes_evaluation, sizeof(bool), error);
}

static bool lies_in_model(const Run *run, const char *path) {
    return path && path_lies_within(path, run->folder.model);
}

// A checkpoint in another run's folder brings that run's metrics.
static Status find_history(const Run *run, char history[PATH_MAX], Error *error) {
    char out[PATH_MAX];
    RunFolder other;
    TRY(path_join(out, run->origin.folder, "../..", error));
    TRY(run_folder_name(&other, out, error));
    bool brought = path_lies_within(run->origin.folder, other.checkpoints) &&
                   path_exists(run_folder_history(&other));
    const char *own = run->options->overwrite ? "" : run_folder_history(&run->folder);
    return path_copy(history, brought ? run_folder_history(&other) : own, error);
}

Status resume_describe_start(const Run *run, RunStart *start, char history[PATH_MAX],
                             Error *error) {
    const Options *options = run->options;
    bool model_is_input =
        lies_in_model(run, options->model) || lies_in_model(run, options->tokenizer);
    // A model that stays is replaced by the export, which spares one that this run reads.
    *start = (RunStart){
        .overwrite = options->overwrite,
        .kept_step = NONE,
        .keeps_model = (!options->resume && options->merge) || model_is_input,
        .keeps_adapter = !options->resume && options->lora_rank > 0,
    };
    if (!run_is_resumed(run))
        return STATUS_OK;

    const char *origin = run->origin.folder;
    char place[PATH_MAX];
    start->step = run->trainer.state.steps;
    TRY(run_folder_checkpoint(&run->folder, start->step, place, error));
    bool in_place = path_lies_within(origin, place);
    if (in_place || path_lies_within(origin, run->folder.checkpoints))
        start->kept_step = start->step - !in_place;
    bool replaceable = options->overwrite || (in_place && run_is_over(run));
    start->keeps_adapter = replaceable && options->lora_rank > 0;
    start->keeps_model = (model_is_input ? !options->merge : replaceable && options->merge) ||
                         lies_in_model(run, inputs_exported_tokenizer(&run->inputs));
    start->history = history;
    return find_history(run, history, error);
}
