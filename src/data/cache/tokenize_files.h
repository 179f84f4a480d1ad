// Tokenises text files into one token file, on several threads and in bounded memory.
#pragma once

#include "data/read/data_files.h"
#include "format/npy.h"

// Appends each text file's ids and the end token to `out`, and sets that file's entry in `counts`.
Status tokenize_files(const DataFiles *files, const DatasetOptions *options, NpyFile *out,
                      int64_t *counts, const Progress *progress, Error *error);
