// Removes old checkpoints, and moves aside what a run that starts earlier would otherwise mix with.
#include "train/checkpoint.h"
#include "train/metrics.h"
#include "train/run_folder.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

static Status prune(const RunFolder *folder, const StepList *steps, int64_t keep,
                    const Progress *progress, Error *error) {
    for (int32_t index = 0; index < steps->count - keep; index++) {
        char path[PATH_MAX];
        TRY(run_folder_checkpoint(folder, steps->items[index], path, error));
        Error cause;
        if (checkpoint_remove(path, progress, &cause) != STATUS_OK)
            progress_note(progress, "An old checkpoint was not removed: %s", cause.message);
    }
    return STATUS_OK;
}

Status run_folder_prune(const RunFolder *folder, int64_t keep, const Progress *progress,
                        Error *error) {
    Pool pool = {0};
    StepList steps;
    Status status = run_folder_list(folder, &pool, &steps, error);
    if (status == STATUS_OK)
        status = prune(folder, &steps, keep, progress, error);
    pool_free(&pool);
    return status;
}

// Made when it is first needed.
typedef struct {
    const RunFolder *run;
    const Progress *progress;
    char path[PATH_MAX];
    RunFolder folder;
} Aside;

// It gets a copy of the metrics, so that a run resumed from there has its history.
static Status make_aside(Aside *aside, Error *error) {
    if (*aside->path)
        return STATUS_OK;
    int32_t number = 0;
    do {
        char name[32];
        snprintf(name, sizeof name, "set-aside-%d", ++number);
        TRY(path_join(aside->path, aside->run->out, name, error));
    } while (path_exists(aside->path));
    TRY(run_folder_name(&aside->folder, aside->path, error));
    TRY(folder_create(aside->folder.checkpoints, error));
    File copy;
    Status status =
        metrics_create(&copy, aside->folder.metrics, aside->run->metrics, INT64_MAX, error);
    file_close(&copy);
    return status;
}

static Status move(const Aside *aside, const char *from, const char *to, Error *error) {
    if (rename(from, to) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot move %s to %s", from, to);
    progress_note(aside->progress, "Moved %s to %s", from, to);
    return STATUS_OK;
}

static Status set_checkpoint_aside(Aside *aside, int64_t step, const char *path, Error *error) {
    char to[PATH_MAX];
    TRY(make_aside(aside, error));
    TRY(run_folder_checkpoint(&aside->folder, step, to, error));
    if (rename(path, to) == 0) {
        progress_note(aside->progress, "Moved %s to %s", path, to);
        return STATUS_OK;
    }
    // The checkpoints may have a disk of their own.
    if (errno != EXDEV ||
        snprintf(to, sizeof to, "%s.%s", path, strrchr(aside->path, '/') + 1) >= PATH_MAX)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot move %s aside", path);
    return move(aside, path, to, error);
}

// Oldest first, so that until the last has gone, --resume auto finds what it would have before.
static Status clear_later(Aside *aside, const RunStart *start, const StepList *steps,
                          Error *error) {
    for (int32_t index = 0; index < steps->count; index++) {
        int64_t step = steps->items[index];
        char path[PATH_MAX];
        if (step <= start->kept_step)
            continue;
        TRY(run_folder_checkpoint(aside->run, step, path, error));
        if (!start->overwrite || checkpoint_remove(path, aside->progress, error) != STATUS_OK)
            TRY(set_checkpoint_aside(aside, step, path, error));
    }
    return steps->count > 0 ? folder_sync(aside->run->checkpoints, error) : STATUS_OK;
}

static Status make_way(Aside *aside, const RunStart *start, Pool *pool, Error *error) {
    const RunFolder *folder = aside->run;
    StepList steps;
    TRY(run_folder_list(folder, pool, &steps, error));
    if (unlink(folder->finished) != 0 && errno != ENOENT)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot remove %s", folder->finished);
    if (!start->keeps_model && path_exists(folder->model)) {
        TRY(make_aside(aside, error));
        TRY(move(aside, folder->model, aside->folder.model, error));
    }
    Error foreign;
    if (!start->keeps_adapter && path_exists(folder->adapter) &&
        export_check(folder->adapter, &foreign) == STATUS_OK) {
        TRY(make_aside(aside, error));
        TRY(move(aside, folder->adapter, aside->folder.adapter, error));
    }
    return clear_later(aside, start, &steps, error);
}

Status run_folder_start(const RunFolder *folder, const RunStart *start, File *metrics,
                        const Progress *progress, Error *error) {
    Aside aside = {.run = folder, .progress = progress};
    Pool pool = {0};
    Status status = make_way(&aside, start, &pool, error);
    pool_free(&pool);
    TRY(status);
    return metrics_create(metrics, folder->metrics, start->history, start->step, error);
}
