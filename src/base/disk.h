// How much can be written to a folder.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct {
    dev_t device;
    bool in_memory;       // as tmpfs is
    int64_t free_bytes;   // for this user; INT64_MAX / 2 where the file system does not say
    int64_t largest_file; // by `ulimit -f`
} Disk;

// The folder need not exist yet.
Disk disk_holding(const char *folder);
