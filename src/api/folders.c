// Saving, resuming and exporting, in folders that the caller names. The library's checkpoints are
// the command's, but for a place in the data.
#include "api/handles.h"

#include "engine/model_match.h"
#include "engine/resume.h"
#include "engine/saving.h"
#include "model/carried.h"
#include "options/resumed.h"

// So that what is written or resumed now may be replaced later.
static Status remember_stamp(Engine *engine, Error *error) {
    bool added = ARRAY_PUSH(&engine->pool, &engine->stamps, engine_author(engine).stamp);
    return world_agree(engine->world, added ? STATUS_OK : FAIL_NO_MEMORY(error), error);
}

static Status save(Engine *engine, const char *folder, Error *error) {
    TRY(health_judge(engine, error));
    if (engine->counters.diverged) {
        bool taken = path_exists(folder) && !folder_is_empty(folder);
        const char *sequel = "so the earlier checkpoint stays; resume from it with a lower "
                             "learning rate, or save to a new folder";
        TRY(world_agree(engine->world, taken ? health_fail(engine, sequel, error) : STATUS_OK,
                        error));
    }
    TRY(remember_stamp(engine, error));
    RunRecord record = {.options = engine_chosen_options(engine), .start = engine->start};
    return engine_save(engine, folder, true, &record, error);
}

static Status export(Engine *engine, const char *folder, Error *error) {
    TRY(health_judge(engine, error));
    if (engine->counters.diverged)
        return health_fail(engine, "so no model was written; lower the learning rate", error);
    TRY(remember_stamp(engine, error));
    bool merge = engine->options->merge;
    ExportPlaces places = {.model = merge ? folder : NULL, .adapter = merge ? NULL : folder};
    return engine_export(engine, NULL, places, error);
}

// Exports take the carried tensors from the trainer's own description, which only rank 0 has.
static bool carries_the_same(const Engine *engine, const Manifest *manifest) {
    uint64_t saved = 0;
    uint64_t own = 0;
    for (int32_t i = 0; i < manifest->description.count; i++)
        if (strcmp(manifest->description.items[i].name, CARRIED_FILE) == 0)
            saved = manifest->description.items[i].digest.checksum;
    for (int32_t i = 0; i < engine->description.files.count; i++)
        if (strcmp(engine->description.files.items[i].name, CARRIED_FILE) == 0)
            own = engine->description.files.items[i].digest.checksum;
    return own == saved || engine->world->rank != 0;
}

// An adapter names the trainer's model as its base, so that must be the one that it was trained on.
static Status check_fit(const Engine *engine, const SavedRun *saved, Error *error) {
    const char *folder = saved->checkpoint.folder;
    const RunRecord *record = &saved->record;
    Options chosen = engine_chosen_options(engine);
    TRY(options_refuse_changes(&chosen, &record->options, false, folder, error));
    uint64_t own = engine->start.fingerprint;
    uint64_t base = record->start.fingerprint;
    if (chosen.lora_rank > 0 && own != 0 && base != 0 && own != base)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has adapters for %s, whose weights are not those of %s; give the trainer "
                    "that model",
                    folder, record->options.model, chosen.model);
    TRY(checkpoint_match(&saved->checkpoint, &engine->model.graph, error));
    if (!carries_the_same(engine, &saved->checkpoint.manifest))
        return FAIL(
            error, STATUS_BAD_INPUT,
            "%s began from %s, whose untrained parts, such as a vision tower, are not those "
            "of %s; give the trainer that model",
            folder, record->options.model, chosen.model);
    return STATUS_OK;
}

static Status open_checked(const Engine *engine, SavedRun *saved, const char *folder,
                           Error *error) {
    TRY(saved_run_open(saved, engine->world, folder, error));
    TRY(world_agree(engine->world, check_fit(engine, saved, error), error));
    TRY(checkpoint_check(&saved->checkpoint, engine->world, NULL, error));
    return model_match_config(engine, folder, error);
}

static Status load(sl_trainer *trainer, const SavedRun *saved, Error *error) {
    trainer->gradient_scale = 0;
    TRY(engine_resume(&trainer->engine, saved, error));
    trainer->engine.id = manifest_stamp(&saved->checkpoint.manifest).run;
    return remember_stamp(&trainer->engine, error);
}

// Only a refusal of the checkpoint leaves the trainer of use.
static Status resume(sl_trainer *trainer, const char *folder, Error *error) {
    SavedRun saved = {0};
    Status status = open_checked(&trainer->engine, &saved, folder, error);
    if (status != STATUS_BAD_INPUT)
        status = trainer_settle(trainer,
                                status == STATUS_OK ? load(trainer, &saved, error) : status, error);
    saved_run_close(&saved);
    return status;
}

static Status use_folder(sl_trainer *trainer, Action action, const char *folder, Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    call->caller = (CallerText){.options = &trainer->options, .text = folder};
    size_t length = folder ? strlen(folder) : 0;
    Status status = length > 0 ? STATUS_OK
                               : FAIL(error, STATUS_BAD_INPUT, "folder is %s",
                                      folder ? "an empty string" : "NULL");
    TRY(trainer_meet(trainer, action, status, folder, length, call));
    if (action == ACTION_RESUME)
        return resume(trainer, folder, error);
    status = (action == ACTION_SAVE ? save : export)(&trainer->engine, folder, error);
    return trainer_settle_engine(trainer, status, error);
}

static sl_status call_with_folder(sl_trainer *trainer, Action action, const char *folder) {
    Call call = call_begin();
    return call_end(&call, use_folder(trainer, action, folder, &call));
}

sl_status sl_trainer_save(sl_trainer *trainer, const char *folder) {
    return call_with_folder(trainer, ACTION_SAVE, folder);
}

sl_status sl_trainer_resume(sl_trainer *trainer, const char *folder) {
    return call_with_folder(trainer, ACTION_RESUME, folder);
}

sl_status sl_trainer_export(sl_trainer *trainer, const char *folder) {
    return call_with_folder(trainer, ACTION_EXPORT, folder);
}
