// The user's data as numbered rows. One rank prepares it, which may take long; then all open it.
#pragma once

#include "base/progress.h"
#include "data/token_file.h"
#include "data/tokenizer.h"
#include "graph/step.h"

typedef struct {
    const char *const *arguments; // files, folders and globs; or "random" alone
    int32_t argument_count;
    const char *option;          // "--data" or "--eval-data", for messages
    const char *excluded_folder; // --out, which folders and globs pass over; may be NULL
    const char *cache_folder;    // created when needed; "random" needs none
    TokenizerOptions tokenizer;  // read only if there is text; the path may be NULL otherwise
    int32_t vocabulary;          // the model's; every id must be less
    TokenType token_type;        // of raw .bin files
    int32_t row_length;          // --seq-len
    uint64_t seed;               // of random tokens
    int32_t threads;             // that tokenise; at least 1
} DatasetOptions;

// Whether any file is text. Reads only the options down to the cache folder.
Status dataset_needs_tokenizer(const DatasetOptions *options, bool *needed, Error *error);

// Tokenises text into the cache folder and checks every id, unless that was done before for the
// same tokenizer and files. Several processes may do so at once. Progress comes on this thread.
Status dataset_prepare(const DatasetOptions *options, const Progress *progress, Error *error);

// One thread at a time.
typedef struct Dataset Dataset;

// Cheap. The options must be those it was prepared with (row_length and threads aside), and need
// not outlive the call.
Status dataset_open(Dataset **dataset, const DatasetOptions *options, Error *error);
void dataset_close(Dataset *dataset); // NULL is allowed

typedef struct {
    bool endless;          // random tokens: no run reaches the end, so it needs a step or row limit
    int64_t rows, targets; // in an epoch; both at least 1
    int32_t longest_row;   // at most row_length
    uint64_t fingerprint;  // of the rows' contents; not of the files' names, times or formats
} DatasetFacts;

DatasetFacts dataset_facts(const Dataset *dataset);

typedef struct {
    int32_t length, targets;
} RowShape;

RowShape dataset_row_shape(const Dataset *dataset, int64_t row);

// Fills as many slots as the row is long. Allocates nothing.
Status dataset_read_row(Dataset *dataset, int64_t row, int32_t example, Slot *slots, Error *error);
