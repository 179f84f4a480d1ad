// A folder that is filled under a hidden name and then swapped into place. It keeps a list of the
// files that it was given, so that whoever replaces it deletes those and nothing else.
#pragma once

#include "base/file.h"
#include "base/progress.h"

typedef struct {
    char target[PATH_MAX];
    char path[PATH_MAX]; // where to write
    bool unfinished;     // `path` holds only what is to be thrown away on closing
    int lock;            // tells other processes that `path` is in use; or -1
} StagedFolder;

// Refuses a target that is neither absent, nor an empty folder, nor an earlier staged folder.
Status staged_check(const char *target, Error *error);

// Also clears away what a killed process left for this target. Close it after a failure too.
Status staged_open(StagedFolder *staged, const char *target, Error *error);

// Files that others added to the earlier folder move to the new one. With `keep_earlier`, or if
// they cannot move, the earlier folder stays as <target>.previous-N, and a note says so.
Status staged_commit(StagedFolder *staged, bool keep_earlier, const Progress *progress,
                     Error *error);

void staged_close(StagedFolder *staged);
