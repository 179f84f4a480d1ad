// Turns the arguments of --data into the files that they name.
#pragma once

#include "data/dataset.h"
#include "data/read/data_format.h"

typedef struct {
    const char *path; // as the user would write it
    DataFormat format;
    int64_t size;
} DataFile;

typedef struct {
    ARRAY(DataFile) list; // in reading order; never empty
    bool examples;        // rather than streams of text or tokens; the two do not mix
    bool has_text;        // for a stream to tokenise, in text files or in rows
    bool has_rows;
    const char *note;     // for the user, on what was chosen and left out; or NULL
    uint64_t fingerprint; // of each file's real path, size and times
} DataFiles;

// Looks into few of the files, so that it stays cheap.
Status data_files_find(Pool *pool, DataFiles *files, const DatasetOptions *options, Error *error);

// Puts a row's place before the message. The cache gives `file`, so any number is safe.
void data_files_locate(const DataFiles *files, int32_t file, int64_t line, Error *error);

// Refuses any other file that is not what it would be read as. Call it before filling a cache.
Status data_files_check(const DataFiles *files, const DatasetOptions *options, Error *error);
