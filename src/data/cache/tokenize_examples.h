// Tokenises files of rows into one file of examples, on several threads and in bounded memory.
#pragma once

#include "base/file.h"
#include "data/read/data_files.h"

// Finds whether any file's rows are text rather than ids, by reading each file's first row.
Status examples_have_text(const DataFiles *files, RecordFields fields, bool *has_text,
                          Error *error);

// Appends every row to `out`, an example file. The tokenizer is loaded if `files` has text.
Status tokenize_examples(const DataFiles *files, const DatasetOptions *options, File *out,
                         const Progress *progress, Error *error);
