// What the files behind run.h offer each other. All are collective, and give all ranks one status.
#pragma once

#include "train/run.h"

// run_resume.c, in the order of set-up. The first does nothing without --resume, and the next four
// need run_is_resumed.
Status resume_find(Run *run, Error *error);
Status resume_check_model(Run *run, Error *error);
Status resume_plan(Run *run, Error *error);
Status resume_check_training(Run *run, Error *error);
Status resume_load(Run *run, Error *error);

// For any training run; not collective. `history` is room for the path that `start` refers to.
Status resume_describe_start(const Run *run, RunStart *start, char history[PATH_MAX], Error *error);

// run.c. Either folder may be NULL, as in Export.
Status run_write_model(Run *run, const char *folder, const char *adapter_folder, Error *error);

// run_frozen.c. Sets the trainer's originals, once its weights are loaded.
Status frozen_keep_originals(Run *run, Error *error);

// run_save.c
CheckpointRequest save_request(const Run *run, const char *folder); // but `run`; not collective
Status save_check_room(const Run *run, const RunStart *start, Error *error);
bool save_is_due_by_clock(const Run *run); // this rank's opinion; not collective
Status save_after_step(Run *run, const StepMetrics *metrics, bool due_by_clock, Error *error);
Status save_before_export(Run *run, Error *error);
Status save_after_export(Run *run, Error *error);
