// Examples as numbered rows, kept in the cache folder under a key: KEY.examples holds their ids,
// and KEY-LENGTH-OVERLONG.rows lists the rows, so that another --seq-len needs no tokenising.
#pragma once

#include "data/cache/example_file.h"
#include "data/read/data_files.h"

// For examples_prepare and examples_open, files->has_text must say whether the rows have text.
Status examples_prepare(const DataFiles *files, const DatasetOptions *options,
                        const Progress *progress, Error *error);

// A zeroed Examples is closed.
typedef struct {
    File file, index;
    DatasetFacts facts;
    ExampleBuffer buffer;
} Examples;

// The buffer lives in the pool. Call examples_close whatever the status.
Status examples_open(Examples *examples, Pool *pool, const DataFiles *files,
                     const DatasetOptions *options, Error *error);
void examples_close(Examples *examples);

Status examples_row_shape(const Examples *examples, int64_t row, RowShape *shape, Error *error);
Status examples_read(const Examples *examples, int64_t row, RowTokens *tokens, Error *error);
