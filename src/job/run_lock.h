// A job's claim on its folder.
#pragma once

#include "base/file_lock.h"
#include "base/progress.h"
#include "comm/world.h"

#include <stddef.h>

// Free when zeroed.
typedef struct {
    FileLock file;
    size_t existing; // the length of the part of its path that was there before; 0 is "."
    char owner[128]; // the file's text: a host, a process and a random number
} RunLock;

// For one rank. Creates the folder, and refuses one that another job holds.
Status run_lock_take(RunLock *lock, const char *out, const Progress *progress, Error *error);

// Collective, after rank 0 has taken the lock. Refuses a rank whose `out` is another folder.
Status run_lock_check_shared(const RunLock *lock, const char *out, const World *world,
                             Error *error);

// Also removes the folders that were made for it, if they are still empty.
void run_lock_release(RunLock *lock);
