// The library's checkpoints are the command's, but for a place in the data.
#include "train/run_library.h"

#include "model/byte_tokenizer.h"
#include "train/run_parts.h"

#include <stdio.h>
#include <unistd.h>

static Status anchor(Pool *pool, const char **path, Error *error) {
    char here[PATH_MAX];
    if (!*path || **path == '/')
        return STATUS_OK;
    if (!getcwd(here, sizeof here))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot find the working folder");
    *path = pool_format(pool, "%s/%s", here, *path);
    return POOL_STATUS(pool, error);
}

Status run_anchor_paths(Run *run, Error *error) {
    Options *options = run->options;
    Status status = anchor(&options->pool, &run->inputs.source.folder, error);
    if (status == STATUS_OK && options->tokenizer &&
        strcmp(options->tokenizer, BYTE_TOKENIZER) != 0)
        status = anchor(&options->pool, &options->tokenizer, error);
    return world_agree(run->world, status, error);
}

Status run_save_as(Run *run, const char *folder, Error *error) {
    CheckpointRequest request = save_request(run, folder);
    request.replaces = true;
    request.run = run_record_to_json(run->options, 0, (DataPosition){0, 0});
    Status status = world_agree(run->world, request.run ? STATUS_OK : FAIL_NO_MEMORY(error), error);
    if (status == STATUS_OK)
        status = checkpoint_save(&run->trainer, &request, error);
    json_decref(request.run);
    return status;
}

Status run_export_as(Run *run, const char *folder, Error *error) {
    bool merge = run->options->merge;
    return run_write_model(run, merge ? folder : NULL, merge ? NULL : folder, error);
}

static Status check_fit(const Run *run, const Checkpoint *checkpoint, Error *error) {
    RunRecord record = {0};
    Status status = run_record_read(&record, checkpoint->manifest.run, checkpoint->folder, error);
    if (status == STATUS_OK)
        status =
            run_record_refuse_changes(run->options, &record.options, checkpoint->folder, error);
    options_free(&record.options);
    TRY(status);
    return checkpoint_match(checkpoint, &run->inputs.graph, error);
}

static Status load(Run *run, const Checkpoint *checkpoint, Error *error) {
    snprintf(run->origin.folder, sizeof run->origin.folder, "%s", checkpoint->folder);
    TRY(checkpoint_load(checkpoint, &run->trainer, run->progress, error));
    return frozen_keep_originals(run, error);
}

static Status check_and_load(Run *run, Checkpoint *checkpoint, const char *folder, Error *error) {
    TRY(checkpoint_open(checkpoint, run->world, folder, error));
    TRY(world_agree(run->world, check_fit(run, checkpoint, error), error));
    TRY(checkpoint_check(checkpoint, run->world, run->progress, error));
    Status status = load(run, checkpoint, error);
    return status == STATUS_BAD_INPUT ? STATUS_FAILED : status;
}

Status run_resume_from(Run *run, const char *folder, Error *error) {
    Status status = check_and_load(run, &run->origin.checkpoint, folder, error);
    checkpoint_close(&run->origin.checkpoint);
    return status;
}
