// The run's folder, --out: what may be replaced there, and what may not. All but run_folder_name
// and run_folder_checkpoint are for rank 0.
#pragma once

#include "base/file.h"
#include "base/progress.h"
#include "train/options.h"

typedef struct {
    const char *out; // borrowed
    char model[PATH_MAX];
    char adapter[PATH_MAX];
    char metrics[PATH_MAX];
    char checkpoints[PATH_MAX];
    char finished[PATH_MAX];    // the record of a run that ended without a checkpoint
    char description[PATH_MAX]; // a resumed run's config and tokenizer, while it runs
} RunFolder;

Status run_folder_name(RunFolder *folder, const char *out, Error *error);
Status run_folder_checkpoint(const RunFolder *folder, int64_t step, char out[PATH_MAX],
                             Error *error);

// These change nothing. The first refuses a folder that cannot be written, or in which the run
// would replace an input; the second, one that holds a run without --resume or --overwrite, or a
// model that Shardline did not write.
Status run_folder_check_access(const RunFolder *folder, const Options *options, Error *error);
Status run_folder_check_contents(const RunFolder *folder, const Options *options, Error *error);

// The steps that have a checkpoint, sound or not, in rising order.
typedef ARRAY(int64_t) StepList;
Status run_folder_list(const RunFolder *folder, Pool *pool, StepList *steps, Error *error);

// Removes all but the newest `keep` checkpoints. One that will not go is noted, and stays.
Status run_folder_prune(const RunFolder *folder, int64_t keep, const Progress *progress,
                        Error *error);

// Where a run starts from, and so which of the folder's contents no longer belong to it.
typedef struct {
    bool overwrite;      // later checkpoints are removed, instead of set aside
    int64_t kept_step;   // checkpoints after it are later; NONE makes them all so
    bool keeps_model;    // or else it is set aside
    bool keeps_adapter;  // likewise
    const char *history; // a metrics file, which need not exist
    int64_t step;        // its lines up to this one open the new metrics
} RunStart;

// Makes way for the run, and opens its metrics. What is set aside goes to <out>/set-aside-N, which
// is laid out as a run's folder. After a kill at any point, the same start can be made again.
Status run_folder_start(const RunFolder *folder, const RunStart *start, File *metrics,
                        const Progress *progress, Error *error);
