// A claim among processes: a locked file, so the claim ends with its process however that dies.
#pragma once

#include "base/path.h"

// A zeroed lock is not held.
typedef struct {
    bool held;
    bool enforced; // false on a file system without locks, where everybody gets it
    int descriptor;
    char path[PATH_MAX];
} FileLock;

// Creates the file, and does not wait: `held` stays false if another has the lock.
Status file_lock_try(FileLock *lock, const char *path, Error *error);

void file_lock_release(FileLock *lock); // removes the file, if it is held
