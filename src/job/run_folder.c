// Names the parts of --out, checks it before any slow work, and lists its checkpoints.
#include "job/run_folder.h"

#include "base/size.h"
#include "base/text.h"
#include "model/export.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define STEP_PREFIX "step-"

Status run_folder_name(RunFolder *folder, const char *out, Error *error) {
    folder->out = out;
    TRY(path_join(folder->model, out, "model", error));
    TRY(path_join(folder->adapter, out, "adapter", error));
    TRY(path_join(folder->metrics, out, "metrics.jsonl", error));
    TRY(path_join(folder->checkpoints, out, "checkpoints", error));
    TRY(path_join(folder->earlier_metrics, out, ".shardline-earlier-metrics.jsonl", error));
    TRY(path_join(folder->scores, out, ".shardline-scores.safetensors", error));
    return path_join(folder->finished, out, ".shardline-finished.json", error);
}

Status run_folder_checkpoint(const RunFolder *folder, int64_t step, char out[PATH_MAX],
                             Error *error) {
    return path_format(out, error, "%s/" STEP_PREFIX "%" PRId64, folder->checkpoints, step);
}

// Only names that run_folder_checkpoint gives: "step-5.bak" and "step-05" are the user's own.
static bool read_step(const char *name, int64_t *step) {
    if (!text_starts_with(name, STEP_PREFIX))
        return false;
    const char *digits = name + strlen(STEP_PREFIX);
    return options_read_count(digits, step) && *step <= INT32_MAX && (*digits != '0' || !digits[1]);
}

static int compare_steps(const void *first, const void *second) {
    int64_t a = *(const int64_t *)first;
    int64_t b = *(const int64_t *)second;
    return (a > b) - (a < b);
}

Status run_folder_list(const RunFolder *folder, Pool *pool, StepList *steps, Error *error) {
    *steps = (StepList){0};
    FolderWalk walk = {folder->checkpoints, .error = error};
    for (int64_t step = 0; folder_next(&walk);)
        if (read_step(walk.name, &step) && !ARRAY_PUSH(pool, steps, step))
            walk.status = FAIL_NO_MEMORY(error);
    if (steps->count > 1)
        qsort(steps->items, (size_t)steps->count, sizeof *steps->items, compare_steps);
    return walk.cause == ENOENT ? STATUS_OK : walk.status;
}

Status run_folder_newest(const RunFolder *folder, int64_t before, int64_t *step, Error *error) {
    *step = NONE;
    FolderWalk walk = {folder->checkpoints, .error = error};
    for (int64_t found = 0; folder_next(&walk);)
        if (read_step(walk.name, &found) && found < before)
            *step = size_max(*step, found);
    return walk.cause == ENOENT ? STATUS_OK : walk.status;
}

// Judges by the nearest folder that exists.
static Status check_writable(const char *out, const char *path, Error *error) {
    char nearest[PATH_MAX];
    TRY(path_copy(nearest, path, error));
    while (!path_exists(nearest) && strcmp(nearest, ".") != 0) {
        char parent[PATH_MAX];
        path_parent(parent, nearest);
        TRY(path_copy(nearest, parent, error));
    }
    if (!path_is_folder(nearest))
        return FAIL(error, STATUS_BAD_INPUT, "--out %s: %s is not a folder; choose another", out,
                    nearest);
    if (access(nearest, W_OK | X_OK) != 0)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "--out %s: cannot write in %s", out, nearest);
    return STATUS_OK;
}

static Status check_input(const char *option, const char *path, const char *output, Error *error) {
    if (path && path_lies_within(path, output))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--%s %s is an input, and this run's output would replace it; choose another "
                    "--out",
                    option, path);
    return STATUS_OK;
}

static Status check_files(const Options *options, const char *output, Error *error) {
    TRY(check_input("config", options->config, output, error));
    for (int32_t index = 0; index < options->data.count; index++)
        TRY(check_input("data", options->data.items[index], output, error));
    for (int32_t index = 0; index < options->eval_data.count; index++)
        TRY(check_input("eval-data", options->eval_data.items[index], output, error));
    return STATUS_OK;
}

Status run_folder_check_access(const RunFolder *folder, Error *error) {
    TRY(check_writable(folder->out, folder->out, error));
    return check_writable(folder->out, folder->checkpoints, error);
}

// An earlier model that is --model or holds --tokenizer is set aside instead of replaced.
static Status check_inputs(const RunFolder *folder, const Options *options, Error *error) {
    TRY(check_files(options, folder->model, error));
    if (options->lora_rank > 0)
        TRY(check_files(options, folder->adapter, error));
    TRY(check_files(options, folder->metrics, error));
    TRY(check_files(options, folder->checkpoints, error));
    TRY(check_input("model", options->model, folder->checkpoints, error));
    TRY(check_input("tokenizer", options->tokenizer, folder->checkpoints, error));
    return options->overwrite ? check_input("resume", options->resume, folder->checkpoints, error)
                              : STATUS_OK;
}

Status run_folder_check_contents(const RunFolder *folder, const Options *options, Error *error) {
    TRY(check_inputs(folder, options, error));
    int64_t newest = NONE;
    TRY(run_folder_newest(folder, INT64_MAX, &newest, error));
    bool holds_run = newest != NONE || path_exists(folder->metrics) || path_exists(folder->model);
    if (holds_run && !options->overwrite && !options->resume)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--out %s already holds a run; give --resume auto to continue it or "
                    "--overwrite to replace it, or choose another folder",
                    options->out);
    if (options->lora_rank > 0)
        TRY(export_check(folder->adapter, true, error));
    return export_check(folder->model, false, error);
}
