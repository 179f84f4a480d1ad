// Examples as numbered rows, kept in the cache folder under a key: KEY.examples holds their ids,
// and KEY-LENGTH-OVERLONG.rows lists the rows, so that another --seq-len needs no tokenising.
#pragma once

#include "data/cache/cache_folder.h"
#include "data/cache/example_file.h"

Status examples_prepare(const CacheRequest *request, Error *error);

// A zeroed Examples is closed.
typedef struct {
    File file, index;
    DatasetFacts facts;
    ExampleBuffer buffer;
    DataFiles files;
    Labels labels;
} Examples;

// The buffer and the labels live in the pool, and the request's files must last as long. Call
// examples_close whatever the status.
Status examples_open(Examples *examples, Pool *pool, const CacheRequest *request, Error *error);
void examples_close(Examples *examples);

Status examples_row_shape(const Examples *examples, int64_t row, RowShape *shape, Error *error);
Status examples_row_file(const Examples *examples, int64_t row, int32_t *file, Error *error);
Status examples_find_used_ids(const Examples *examples, bool *used, Error *error);
Status examples_row_label(const Examples *examples, int64_t row, FoundLabel **found, Error *error);
Status examples_read(const Examples *examples, int64_t row, int32_t side, RowTokens *tokens,
                     Error *error);
