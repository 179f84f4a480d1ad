// Saving, resuming and export for a prepared run whose caller has the loop and names the folders.
// All are collective, and all ranks get the same status.
#pragma once

#include "job/run.h"

// Makes the inputs' paths absolute, as the caller may change its working folder.
Status run_anchor_paths(Run *run, Error *error);

void run_note_step(Run *run, double learning_rate, double loss); // not collective

// Diverged weights are not exported, and replace no checkpoint. After these fail, see `broken`.
Status run_save_as(Run *run, const char *folder, Error *error);
Status run_export_as(Run *run, const char *folder, Error *error);

// STATUS_BAD_INPUT has changed nothing. After another failure the state may be half loaded.
Status run_resume_from(Run *run, const char *folder, Error *error);
