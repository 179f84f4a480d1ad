// A job's claim on its folder: a locked file, so the claim ends with the process however it dies.
#pragma once

#include "base/file.h"
#include "base/progress.h"
#include "comm/world.h"

// Free when zeroed.
typedef struct {
    bool held;
    int descriptor;
    char path[PATH_MAX];
    size_t existing; // the length of the part of `path` that was there before; 0 is "."
    char owner[128]; // the file's text: a host, a process and a random number
} RunLock;

// For one rank. Creates the folder, and refuses one that another job holds.
Status run_lock_take(RunLock *lock, const char *out, const Progress *progress, Error *error);

// Collective, after rank 0 has taken the lock. Refuses a rank whose `out` is another folder.
Status run_lock_check_shared(const RunLock *lock, const char *out, const World *world,
                             Error *error);

// Also removes the folders that were made for it, if they are still empty.
void run_lock_release(RunLock *lock);
