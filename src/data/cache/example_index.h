// Which examples are rows for some --seq-len and --overlong, and where each lies in the example
// file. The index stays on disk, so that memory does not grow with the data.
#pragma once

#include "data/cache/cache_folder.h"

// A pair has one for each side.
typedef struct {
    int64_t offset; // in the example file
    int32_t count;  // of the ids that are kept
    RowShape shape;
    int32_t first; // of those, in a text that takes several rows
} IndexedRow;

// Refuses an overlong example if the options say so, and data without a target.
Status example_index_write(const char *path, const File *examples, const CacheRequest *request,
                           Error *error);

// `facts` keeps its origins. Close `index` whatever the status.
Status example_index_open(File *index, const char *path, DatasetFacts *facts, Error *error);

Status example_index_read(const File *index, const DatasetFacts *facts, int64_t row, int32_t side,
                          IndexedRow *entry, Error *error);

Status example_index_read_labels(const File *index, const DatasetFacts *facts, int32_t vocabulary,
                                 Pool *pool, Labels *labels, Error *error);

Status example_index_refuse(const File *index, Error *error); // as damaged

// Sets the flags of the ids that some row holds, and leaves the others.
Status example_index_read_used(const File *index, const DatasetFacts *facts, int32_t vocabulary,
                               bool *used, Error *error);
