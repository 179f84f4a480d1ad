// What this host offers the process: cores, memory and a place for caches.
#pragma once

#include "base/file.h"

// What follows `key` in the first line that holds it, in a file of /proc or /sys.
bool machine_read_after(const char *path, const char *key, char out[PATH_MAX]);

// The cores that affinity and the cgroup's quota allow, divided among the ranks; at least 1. Ranks
// that a launcher has `bound_apart` do not divide their affinity again. The user's OMP_NUM_THREADS
// overrides it all.
int32_t machine_rank_threads(int32_t local_ranks, bool bound_apart);
int32_t machine_first_core(void); // of those that this process may use

// The machine's or cgroup's total memory, less a margin, divided among the ranks.
int64_t machine_rank_memory(int32_t local_ranks);

void machine_return_memory(void);        // that has been freed, from the allocator to the system
void machine_allow_files(int64_t count); // to be open, as far as the hard limit does

int64_t machine_peak_memory(void); // of this process, in bytes; 0 if unknown

// Names a folder `name` in the user's cache folder. Where that cannot be written, it is in
// `fallback`, or if that is NULL, in a private part of the temporary folder.
Status machine_cache_folder(const char *name, const char *fallback, char out[PATH_MAX],
                            Error *error);
