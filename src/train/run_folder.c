// Checks --out before any slow work.
#include "train/run_folder.h"

#include "base/text.h"
#include "model/export.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

Status run_folder_name(RunFolder *folder, const Options *options, Error *error) {
    TRY(path_join(folder->model, options->out, "model", error));
    return path_join(folder->metrics, options->out, "metrics.jsonl", error);
}

// Judges by the nearest folder that exists.
static Status check_writable(const char *out, Error *error) {
    char nearest[PATH_MAX];
    TRY(path_join(nearest, "", out, error));
    while (!path_exists(nearest) && strcmp(nearest, ".") != 0) {
        char *slash = strrchr(nearest, '/');
        if (slash)
            slash[slash == nearest] = '\0';
        else
            snprintf(nearest, sizeof nearest, ".");
    }
    if (!path_is_folder(nearest))
        return FAIL(error, STATUS_BAD_INPUT, "--out %s: %s is not a folder; choose another", out,
                    nearest);
    if (access(nearest, W_OK | X_OK) != 0)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "--out %s: cannot write in %s", out, nearest);
    return STATUS_OK;
}

static bool lies_within(const char *path, const char *place) {
    char real_path[PATH_MAX];
    char real_place[PATH_MAX];
    if (!realpath(path, real_path) || !realpath(place, real_place) ||
        !text_starts_with(real_path, real_place))
        return false;
    char next = real_path[strlen(real_place)];
    return next == '\0' || next == '/';
}

static Status check_input(const RunFolder *folder, const char *option, const char *path,
                          Error *error) {
    if (path && (lies_within(path, folder->model) || lies_within(path, folder->metrics)))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--%s %s is an input, and this run's output would replace it; choose another "
                    "--out",
                    option, path);
    return STATUS_OK;
}

// The export itself sets aside an earlier model that is --model or holds --tokenizer.
static Status check_inputs(const RunFolder *folder, const Options *options, Error *error) {
    TRY(check_input(folder, "config", options->config, error));
    for (int32_t index = 0; index < options->data.count; index++)
        TRY(check_input(folder, "data", options->data.items[index], error));
    for (int32_t index = 0; index < options->eval_data.count; index++)
        TRY(check_input(folder, "eval-data", options->eval_data.items[index], error));
    return STATUS_OK;
}

Status run_folder_check(const RunFolder *folder, const Options *options, Error *error) {
    TRY(check_writable(options->out, error));
    TRY(check_inputs(folder, options, error));
    if (!options->overwrite && (path_exists(folder->metrics) || path_exists(folder->model)))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--out %s already holds a run; give --overwrite to replace it, or choose "
                    "another folder",
                    options->out);
    return export_check(folder->model, error);
}
