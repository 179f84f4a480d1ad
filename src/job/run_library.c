// The library's checkpoints are the command's, but for a place in the data.
#include "job/run_library.h"

#include "job/resumed_options.h"
#include "job/run_parts.h"
#include "model/byte_tokenizer.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>
#include <xxhash.h>

static Status anchor(Pool *pool, const char **path, Error *error) {
    char here[PATH_MAX];
    if (!*path || **path == '/')
        return STATUS_OK;
    if (!getcwd(here, sizeof here))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot find the working folder");
    *path = pool_format(pool, "%s/%s", here, *path);
    return POOL_STATUS(pool, error);
}

// An export must still know the inputs, which it does not delete.
Status run_anchor_paths(Run *run, Error *error) {
    Options *options = run->options;
    Status status = anchor(&options->pool, &run->inputs.source.folder, error);
    if (status == STATUS_OK && options->tokenizer &&
        strcmp(options->tokenizer, BYTE_TOKENIZER) != 0)
        status = anchor(&options->pool, &options->tokenizer, error);
    return world_agree(run->world, status, error);
}

void run_note_step(Run *run, double learning_rate, double loss) {
    double facts[] = {learning_rate, isfinite(loss) ? loss : -1};
    run->id = XXH3_64bits_withSeed(facts, sizeof facts, run->id);
}

// So that what is written or resumed now may be replaced later.
static Status remember_stamp(Run *run, Error *error) {
    bool added = ARRAY_PUSH(&run->options->pool, &run->stamps, run_author(run).stamp);
    return world_agree(run->world, added ? STATUS_OK : FAIL_NO_MEMORY(error), error);
}

Status run_save_as(Run *run, const char *folder, Error *error) {
    TRY(run_judge(run, error));
    if (run->trainer.state.diverged) {
        bool taken = path_exists(folder) && !folder_is_empty(folder);
        const char *sequel = "so the earlier checkpoint stays; resume from it with a lower "
                             "learning rate, or save to a new folder";
        TRY(world_agree(run->world, taken ? health_fail(&run->trainer, sequel, error) : STATUS_OK,
                        error));
    }
    TRY(remember_stamp(run, error));
    CheckpointRequest request = save_request(run, folder);
    request.replaces = true;
    request.run = run_record_to_json(&(RunRecord){.options = *run->options, .start = run->start});
    Status status = world_agree(run->world, request.run ? STATUS_OK : FAIL_NO_MEMORY(error), error);
    if (status == STATUS_OK)
        status = checkpoint_save(&run->trainer, &request, error);
    json_decref(request.run);
    return status;
}

Status run_export_as(Run *run, const char *folder, Error *error) {
    TRY(run_judge(run, error));
    if (run->trainer.state.diverged)
        return health_fail(&run->trainer, "so no model was written; lower the learning rate",
                           error);
    TRY(remember_stamp(run, error));
    bool merge = run->options->merge;
    return run_write_model(run, merge ? folder : NULL, merge ? NULL : folder, error);
}

// An adapter names the trainer's model as its base, so that must be the one that it was trained on.
static Status check_record(const Run *run, const Checkpoint *checkpoint, RunRecord *record,
                           Error *error) {
    TRY(run_record_read(record, checkpoint->manifest.run, checkpoint->folder, error));
    TRY(options_refuse_changes(run->options, &record->options, checkpoint->folder, error));
    uint64_t own = run->start.fingerprint;
    uint64_t saved = record->start.fingerprint;
    if (run->options->lora_rank > 0 && own != 0 && saved != 0 && own != saved)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has adapters for %s, whose weights are not those of %s; give the trainer "
                    "that model",
                    checkpoint->folder, record->options.model, run->options->model);
    return STATUS_OK;
}

static Status check_fit(const Run *run, const Checkpoint *checkpoint, Error *error) {
    RunRecord record = {0};
    Status status = check_record(run, checkpoint, &record, error);
    options_free(&record.options);
    TRY(status);
    return checkpoint_match(checkpoint, &run->inputs.graph, error);
}

static Status load(Run *run, const Checkpoint *checkpoint, Error *error) {
    snprintf(run->origin.folder, sizeof run->origin.folder, "%s", checkpoint->folder);
    TRY(checkpoint_load(checkpoint, &run->trainer, run->progress, error));
    run->id = manifest_stamp(&checkpoint->manifest).run;
    TRY(remember_stamp(run, error));
    return frozen_keep_originals(run, error);
}

static Status check_and_load(Run *run, Checkpoint *checkpoint, const char *folder, Error *error) {
    TRY(checkpoint_open(checkpoint, run->world, folder, error));
    TRY(world_agree(run->world, check_fit(run, checkpoint, error), error));
    TRY(checkpoint_check(checkpoint, run->world, run->progress, error));
    TRY(world_agree(run->world, resume_check_config(run, folder, error), error));
    Status status = load(run, checkpoint, error);
    return status == STATUS_BAD_INPUT ? STATUS_FAILED : status;
}

Status run_resume_from(Run *run, const char *folder, Error *error) {
    Status status = check_and_load(run, &run->origin.checkpoint, folder, error);
    checkpoint_close(&run->origin.checkpoint);
    return status;
}
