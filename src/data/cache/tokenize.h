// Tokenises data files into one file of the cache, on several threads and in bounded memory.
#pragma once

#include "data/cache/cache_folder.h"
#include "format/npy.h"

// Appends the ids of the documents in this member's stretch to `out`. The status, each file's entry
// in `counts` and the number of bad rows are the whole crew's. The last two start as zeros.
Status tokenize_files(const CacheRequest *request, NpyFile *out, int64_t *counts, int64_t *skipped,
                      Error *error);

// Appends every row to `out`, an example file. `origins` starts as zeros.
Status tokenize_examples(const CacheRequest *request, File *out, ExampleOrigins *origins,
                         Error *error);
