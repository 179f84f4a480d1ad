// Opens --data and --eval-data for a model. The functions that can fail are collective, and all
// ranks get the same status.
#pragma once

#include "data/mixture.h"
#include "data/read/data_files.h"
#include "engine/feeding/data_sources.h"

// Set `model`, and the next six members if they apply, and zero the rest.
typedef struct {
    ModelFiles *model;          // with the options and the world
    const char *cache_fallback; // a folder for tokens, if the user's cache cannot be written
    uint64_t saved_fingerprint; // on resuming, that of the run's data
    bool old_rules;             // and how the run read it, as in DatasetOptions
    int32_t date;               // and what its chat template took for today, or 0
    bool joins_eval_data;       // and whether it evaluated all of --eval-data's paths as one
    int32_t split_length;       // and the --seq-len at which it first held rows out, or 0

    DataSources sources;
    int64_t length;          // of a row, or AUTO while that is unknown
    Mixture data, eval_data; // a source has no dataset until it is opened
} Datasets;

// Lists the files of --data, and reads none.
Status datasets_find_files(Datasets *datasets, Pool *pool, DataFiles *files, Error *error);

// Settles `length`. If --seq-len leaves it to examples, it opens them to find the longest. It also
// opens those that are to be classified, and gives the model their classes if it has none.
Status datasets_measure(Datasets *datasets, Error *error);

Status datasets_open(Datasets *datasets, Error *error);  // after datasets_measure
int32_t datasets_written_date(const Datasets *datasets); // by a chat template, or 0; not collective
void datasets_close(Datasets *datasets);
