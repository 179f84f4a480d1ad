// The rules for options on resuming: one that is left out keeps its saved value, and one that
// changes is either refused or stated.
#pragma once

#include "base/progress.h"
#include "options/options.h"

// Makes the options of a resumed run, which borrow texts from both `given` and `saved`. Saved paths
// start from `saved_in`, a working folder or NULL. Call options_free whatever the status.
Status options_merge(Options *merged, const Options *given, const Options *saved,
                     const char *saved_in, const Progress *progress, Error *error);

// Returns a borrowing copy in which options that are left to the planner have their saved values:
// `all` of them, or only those that the user had chosen.
Options options_with_saved_plan(const Options *options, const Options *saved, bool all);

// Refuses changes after which the saved state would mean something else, or, if `has_data`, the
// saved place in the data. `name` is where `saved` came from.
Status options_refuse_changes(const Options *options, const Options *saved, bool has_data,
                              const char *name, Error *error);

// Whether --new-phase comes with other paths as --data.
bool options_take_other_data(const Options *options, const Options *saved);

// Whether merged options have changes of --set after the saved ones.
bool options_change_config(const Options *options, const Options *saved);

// Whether merged options differ from the saved ones as only a new phase's may.
bool options_change_phase(const Options *options, const Options *saved);

// Notes each other change that alters the training, and returns how many there are.
int32_t options_note_changes(const Options *options, const Options *saved,
                             const Progress *progress);

// Mixes into `hash` all the options that decide the trained weights beyond rounding.
uint64_t options_hash_training(const Options *options, uint64_t hash);
