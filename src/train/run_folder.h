// The run's folder, --out: what may be replaced there, and what may not.
#pragma once

#include "base/file.h"
#include "train/options.h"

typedef struct {
    char model[PATH_MAX];
    char metrics[PATH_MAX];
} RunFolder;

Status run_folder_name(RunFolder *folder, const Options *options, Error *error);

// Changes nothing. Refuses a folder that cannot be written, that holds a run without --overwrite,
// or in which the new run would replace an input or anything that Shardline did not write.
Status run_folder_check(const RunFolder *folder, const Options *options, Error *error);
