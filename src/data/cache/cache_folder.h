// The folder of the token cache. It is kept to its owner, since tokens give their text away.
#pragma once

#include "base/file.h"
#include "data/read/data_files.h"

// What an entry of the cache is made from, and where it lies.
typedef struct {
    const DatasetOptions *options;
    const Progress *progress;
    DataFiles files; // none for random tokens
    TokenizerNeed need;
    const char *folder; // options->cache_folder, or a folder in the run's own
    const Crew *crew;   // that divides the work; NULL unless it does
} CacheRequest;

// Keeps other users out of the cache folder and its entries, as far as this user may.
void cache_folder_protect(const CacheRequest *request);

Status cache_folder_create(const CacheRequest *request, Error *error); // it may exist

// Makes an entry private. Call it while the entry is still empty.
void cache_file_protect(const File *file);

// Explains the failure in `error` to open an entry that should have been prepared.
Status cache_refuse_stale(const CacheRequest *request, Error *error);
