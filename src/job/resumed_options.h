// The rules for options on resuming: one that is left out keeps its saved value, and one that
// changes is either refused or stated.
#pragma once

#include "base/progress.h"
#include "checkpoint/run_record.h"

// Both borrow texts from the saved options. The second is for what the planner can
// choose: it takes all that, or only what the user had chosen.
Status options_adopt(Options *options, const RunRecord *record, const Progress *progress,
                     Error *error);
void options_adopt_plan(Options *options, const Options *saved, bool all);

// Refuses changes after which the saved state or the place in the data would mean something else.
// `name` is where `saved` came from.
Status options_refuse_changes(const Options *options, const Options *saved, const char *name,
                              Error *error);

// Notes each other change that alters the training, and returns how many there are.
int32_t options_state_changes(const Options *options, const Options *saved,
                              const Progress *progress);

// Mixes into `hash` all the options that decide the trained weights beyond rounding.
uint64_t options_hash_training(const Options *options, uint64_t hash);
