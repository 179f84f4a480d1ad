// The run's folder, --out: what may be replaced there, and what may not. All but run_folder_name
// and run_folder_checkpoint are for rank 0.
#pragma once

#include "base/file.h"
#include "base/progress.h"
#include "format/author.h"
#include "options/options.h"

typedef struct {
    const char *out; // borrowed
    char model[PATH_MAX];
    char adapter[PATH_MAX];
    char metrics[PATH_MAX];
    char checkpoints[PATH_MAX];
    char finished[PATH_MAX]; // the record of a run whose checkpoints do not show its end
    char scores[PATH_MAX];   // DPO's references, until a checkpoint or the end makes them needless
    // The metrics of a run that --overwrite has begun to replace. While this file exists, the
    // checkpoints are that run's.
    char earlier_metrics[PATH_MAX];
} RunFolder;

Status run_folder_name(RunFolder *folder, const char *out, Error *error);
Status run_folder_checkpoint(const RunFolder *folder, int64_t step, char out[PATH_MAX],
                             Error *error);

// The file of metrics that belongs with the checkpoints.
static inline const char *run_folder_history(const RunFolder *folder) {
    return path_exists(folder->earlier_metrics) ? folder->earlier_metrics : folder->metrics;
}

// Refuses a folder that cannot be written.
Status run_folder_check_access(const RunFolder *folder, Error *error);

// Refuses a folder in which the run would replace an input, or that holds a run without --resume or
// --overwrite, or a model that Shardline did not write.
Status run_folder_check_contents(const RunFolder *folder, const Options *options, Error *error);

// The steps that have a checkpoint, valid or not, in rising order.
typedef ARRAY(int64_t) StepList;
Status run_folder_list(const RunFolder *folder, Pool *pool, StepList *steps, Error *error);

// Finds the greatest step below `before` that has a checkpoint, or NONE.
Status run_folder_newest(const RunFolder *folder, int64_t before, int64_t *step, Error *error);

// Removes all but the newest `keep` checkpoints, as far as the author may delete them. It spares
// that of step `best`, which may be NONE, and any that --keep-best needs to resume from those that
// stay. One that will not go is noted, and stays.
Status run_folder_prune(const RunFolder *folder, int64_t keep, int64_t best, const Author *author,
                        const Progress *progress, Error *error);

// Where a run starts from, and so which of the folder's contents no longer belong to it.
typedef struct {
    bool overwrite;                  // later checkpoints stay for now, instead of being set aside
    int64_t kept_step;               // checkpoints after it are later; NONE makes them all so
    bool keeps_model, keeps_adapter; // what is not kept is set aside
    char history[PATH_MAX];          // a metrics file, which need not exist
    int64_t step;                    // its lines up to this one open the new metrics
} RunStart;

// Makes way for the run, and opens its metrics. What is set aside goes to <out>/set-aside-N, which
// is laid out as a run's folder. After a kill at any point, the same start can be made again.
Status run_folder_start(const RunFolder *folder, const RunStart *start, File *metrics,
                        const Progress *progress, Error *error);

// The latest set-aside-N that holds a model or an adapter, if there is one.
bool run_folder_find_set_aside(const RunFolder *folder, char path[PATH_MAX]);

// The run that --overwrite replaces. It stays where it is until the new one has something to save,
// is then set aside, and is deleted once that is known to be whole and healthy.
typedef struct {
    bool in_place;
    char aside[PATH_MAX]; // empty unless its checkpoints are there
} EarlierRun;

// Setting aside does nothing unless the run is in place, nor deleting unless it is aside. What
// cannot be deleted stays.
Status earlier_run_set_aside(EarlierRun *earlier, const RunFolder *folder, Error *error);
Status earlier_run_delete(EarlierRun *earlier, const RunFolder *folder, const Progress *progress,
                          Error *error);

// When the new run ends. If it has saved nothing, the earlier one gets its metrics back.
void earlier_run_close(const EarlierRun *earlier, const RunFolder *folder,
                       const Progress *progress);
