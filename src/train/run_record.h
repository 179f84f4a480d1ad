// What a checkpoint says about its run: the options and the place in the data. A resumed run takes
// from it what the user left open, and is compared with it.
#pragma once

#include "base/progress.h"
#include "data/sampler.h"
#include "train/options.h"

typedef struct {
    Options options; // as chosen
    bool has_data;   // false if the library saved it
    uint64_t data_fingerprint;
    DataPosition position;
} RunRecord;

// NULL when memory runs out. The library's has only the options.
json_t *run_record_to_json(const Options *options, uint64_t data_fingerprint,
                           DataPosition position);

// Messages start with `name`. Call options_free on its options whatever the status.
Status run_record_read(RunRecord *record, json_t *object, const char *name, Error *error);

// Each gives the saved values to options that are still open. Texts are borrowed from `saved`.
void run_record_adopt_training(Options *options, const Options *saved);
void run_record_adopt_plan(Options *options, const Options *saved);

// Refuses changes after which the saved state or the place in the data would mean something else.
// `name` is where `saved` came from.
Status run_record_refuse_changes(const Options *options, const Options *saved, const char *name,
                                 Error *error);

// Notes each other change that alters the training, and returns how many there are.
int32_t run_record_state_changes(const Options *options, const Options *saved,
                                 const Progress *progress);
