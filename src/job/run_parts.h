// What the files behind run.h offer each other. All are collective, and give all ranks one status.
#pragma once

#include "job/run.h"

// run_resume.c, in the order of set-up. The first does nothing without --resume, and the others
// need run_is_resumed.
Status resume_find(Run *run, Error *error);
Status resume_plan(Run *run, Error *error);
Status resume_check_training(Run *run, Error *error);
Status resume_load(Run *run, Error *error);
Status resume_find_owed_evaluation(Run *run, Error *error);

// For any training run; not collective. `history` is room for the path that `start` refers to.
Status resume_describe_start(const Run *run, RunStart *start, char history[PATH_MAX], Error *error);

// run_model_match.c. The second is for the library, and is not collective.
Status resume_check_model(Run *run, Error *error);
Status resume_check_config(const Run *run, const char *checkpoint, Error *error);

// run_setup.c. For files without a name; not collective.
Status run_scratch_folder(const Run *run, char folder[PATH_MAX], Error *error);

// run.c; none is collective. The first is for work between which ranks do not compare statuses.
Status run_alone(Run *run, Status status, Error *error);
bool run_evaluation_is_due(const Run *run);
void run_open_plots(Run *run); // on rank 0, from the metrics as they are

// run_export.c. Either folder may be NULL, as in Export.
Status run_identify(Run *run, Error *error); // before any checkpoint is closed; not collective
Author run_author(const Run *run);           // not collective
Status run_judge(Run *run, Error *error);    // sets the trainer's `diverged`
Status run_fail_diverged(Run *run, Error *error);
Status run_write_model(Run *run, const char *folder, const char *adapter_folder, Error *error);

// run_frozen.c. Sets the trainer's originals, once its weights are loaded.
Status frozen_keep_originals(Run *run, Error *error);

// run_save.c
CheckpointRequest save_request(const Run *run, const char *folder); // but `run`; not collective
Status save_check_room(const Run *run, const RunStart *start, Error *error);
bool run_is_healthy(const Run *run);       // as last judged; not collective
bool save_is_due_by_clock(const Run *run); // this rank's opinion; not collective
Status save_after_step(Run *run, const StepMetrics *metrics, bool due_by_clock, Error *error);
Status save_before_export(Run *run, Error *error);
Status save_after_export(Run *run, Error *error);
