// Finds the checkpoint to resume from, and holds the command against the run that saved it.
#include "train/machine.h"
#include "train/run_parts.h"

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

static Status open_sound(Run *run, const char *folder, Error *error) {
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
        Status status = open_sound(run, folder, error);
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

// The exported model stands in for a checkpoint's config and tokenizer. An adapter has neither.
static Status open_finished(Run *run, Error *error) {
    run->origin.finished = true;
    snprintf(run->origin.folder, sizeof run->origin.folder, "%s", run_result(run));
    json_t *object = NULL;
    TRY(json_read_object(run->folder.finished, MANIFEST_MAX_BYTES, &object, error));
    Status status = read_record(run, object, run->folder.finished, error);
    json_decref(object);
    return status;
}

static Status find_automatically(Run *run, Error *error) {
    const World *world = run->world;
    bool finished = path_exists(run->folder.finished) && path_exists(run_result(run));
    TRY(world_broadcast(world, 0, &finished, sizeof finished, error));
    if (finished)
        return world_agree(world, open_finished(run, error), error);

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
    return open_sound(run, folder, error);
}

Status resume_find(Run *run, Error *error) {
    Options *options = run->options;
    if (options->command != COMMAND_TRAIN || !options->resume)
        return STATUS_OK;
    TRY(options_resume_is_auto(options) ? find_automatically(run, error)
                                        : find_named(run, options->resume, error));
    if (!run_is_resumed(run))
        return STATUS_OK;
    const Options *saved = &run->origin.record.options;
    run_record_adopt_training(options, saved);
    if (!run->origin.finished || options->merge) {
        run->inputs.saved_model = run->origin.folder;
        run->inputs.saved_tokenizer = same_text(options->tokenizer, saved->tokenizer);
    }
    return run_record_refuse_changes(options, saved, run->origin.folder, error);
}

static bool same_weights(const Graph *a, const Graph *b) {
    if (a->weights.count != b->weights.count)
        return false;
    for (int32_t index = 0; index < a->weights.count; index++) {
        const Weight *x = &a->weights.items[index];
        const Weight *y = &b->weights.items[index];
        if (strcmp(x->name, y->name) != 0 || x->rows != y->rows || x->columns != y->columns)
            return false;
    }
    return true;
}

// --model is not needed any more, so it is compared only if it is at hand.
static bool names_another_shape(const Run *run) {
    SourceRequest request = {.name = run->options->model, .cache_only = true};
    Source source;
    Graph graph = {0};
    ModelFacts facts;
    Error ignored;
    bool differs = source_open(&source, &request, &ignored) == STATUS_OK &&
                   model_build_tuned(&source, DROPOUT_FROM_CONFIG, options_tuning(run->options),
                                     &graph, &facts, &ignored) == STATUS_OK &&
                   !same_weights(&graph, &run->inputs.graph);
    graph_free(&graph);
    source_close(&source);
    return differs;
}

Status resume_check_model(Run *run, Error *error) {
    const char *given = run->options->model;
    const char *saved = run->origin.record.options.model;
    Status status = STATUS_OK;
    if (run->world->rank == 0 && names_another_shape(run))
        status = FAIL(error, STATUS_BAD_INPUT,
                      "--model %s has another shape than the model in %s, which came from %s; give "
                      "that model, or start a new run in another --out",
                      given, run->origin.folder, saved);
    else if (!same_text(given, saved))
        progress_note(run->progress,
                      "Changed  --model from %s to %s, to no effect: the weights and the config "
                      "are the saved ones",
                      saved, given);
    return world_agree(run->world, status, error);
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
    if (options->ranks != saved->ranks || options->device != saved->device)
        return choose_plan(run, error);
    int64_t cores = machine_thread_share(run->world->local_size, false);
    TRY(world_combine(run->world, COMBINE_MIN, &cores, 1, error));
    if (options->threads == AUTO && saved->threads <= cores)
        options->threads = saved->threads;

    Options asked = *options;
    run_record_adopt_plan(options, saved);
    Status status = choose_plan(run, error);
    if (status == STATUS_BAD_INPUT && asked.micro_batch == AUTO) {
        restore_options(run, asked);
        options->micro_batch = saved->micro_batch;
        status = choose_plan(run, error);
    }
    if (status != STATUS_BAD_INPUT)
        return status;
    restore_options(run, asked);
    TRY(choose_plan(run, error));
    if (options->micro_batch != saved->micro_batch && asked.micro_batch == AUTO)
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
    if (run_record_state_changes(run->options, &record->options, run->progress) > 0 &&
        origin->finished)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the run in %s finished under --save-every 0, so it cannot go on with other "
                    "options; start a new run with --model %s",
                    run->folder.out, run->folder.model);
    return STATUS_OK;
}

static Status copy_description(const Run *run, Error *error) {
    Export request = {
        .folder = run->folder.description,
        .source = &run->inputs.source,
        .type = (DataType)run->options->export_precision,
    };
    folder_discard(run->folder.description);
    TRY(folder_create(request.folder, error));
    return export_description(&request, error);
}

// Later checkpoints and the export need its config and tokenizer, and by then it may have gone.
Status resume_load(Run *run, Error *error) {
    const RunRecord *record = &run->origin.record;
    TRY(checkpoint_load(&run->origin.checkpoint, &run->trainer, run->progress, error));
    if (run->options->loss_scale != record->options.loss_scale)
        run->trainer.state.scaler = loss_scaler_start(run->options->loss_scale);
    run->position = record->position;
    TRY(frozen_keep_originals(run, error));
    checkpoint_close(&run->origin.checkpoint);
    Status status = run->world->rank == 0 ? copy_description(run, error) : STATUS_OK;
    TRY(world_agree(run->world, status, error));
    run->inputs.source.folder = run->folder.description;
    return STATUS_OK;
}

static bool lies_in_model(const Run *run, const char *path) {
    return path && path_lies_within(path, run->folder.model);
}

// A checkpoint in another run's folder brings that run's metrics.
static Status find_history(const Run *run, char history[PATH_MAX], Error *error) {
    char siblings[PATH_MAX];
    TRY(path_join(siblings, run->origin.folder, "../../checkpoints", error));
    TRY(path_join(history, run->origin.folder, "../../metrics.jsonl", error));
    if (!path_lies_within(run->origin.folder, siblings) || !path_exists(history))
        snprintf(history, PATH_MAX, "%s", run->options->overwrite ? "" : run->folder.metrics);
    return STATUS_OK;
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
    start->keeps_model = (replaceable && options->merge && !model_is_input) ||
                         lies_in_model(run, inputs_exported_tokenizer(&run->inputs));
    start->history = history;
    return find_history(run, history, error);
}
