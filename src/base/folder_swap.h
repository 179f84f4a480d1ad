// Puts a finished folder in place of an earlier one, and takes that one apart without deleting
// anything that Shardline did not write. Exports and checkpoints are both replaced this way.
#pragma once

#include "base/path.h"

// Finds the first name <folder>.<word>-N that is free.
Status folder_name_spare(char out[PATH_MAX], const char *folder, const char *word, Error *error);

// Renames `fresh` to `target`, durably. Without `previous`, the target must be absent or empty.
// With it, the earlier folder becomes <target>.previous-N, whose path `previous` receives. That
// name is not hidden, so the earlier folder outlives a kill at any moment.
Status folder_swap_in(const char *fresh, const char *target, char previous[PATH_MAX], Error *error);

typedef enum { FILE_FOREIGN, FILE_OWN, FILE_EDITED } FileOrigin;

// Tells the files that Shardline wrote into a folder from those that others added or edited.
typedef struct {
    const char *index; // the name of the file that lists them
    FileOrigin (*origin)(const void *list, const char *folder, const char *name);
    const void *list;
} Inventory;

// Removes the folder's own files, and moves foreign ones to `heir` unless that is NULL. The index
// stays, so that the job can be finished after a kill. `cleared` is set if it is all that is left.
Status folder_clear(const char *folder, const Inventory *inventory, const char *heir, bool *cleared,
                    Error *error);
