// When a job saves a checkpoint, and how it has ended. All ranks get the same status.
#pragma once

#include "job/job.h"

typedef struct {
    bool due_by_clock;
    bool busy; // with a save in the background
} SaveViews;

SaveViews save_views(const Job *job); // this rank's

// Each of the `views` is true if it is on any rank.
Status save_after_step(Job *job, const StepMetrics *metrics, SaveViews views, Error *error);

bool save_best_is_unsaved(const Job *job); // --keep-best wants the weights as they are

// Copies the best step's checkpoint into --out, for a run that resumes from elsewhere.
Status save_bring_best(Job *job, Error *error);

// A hash of all that decides where a run ends and what it exports, given its newest checkpoint.
uint64_t save_outcome(const Job *job, int64_t saved_step);

// Exports any good best step of a diverged run, and fails. It names the newest healthy checkpoint.
Status save_end_diverged(Job *job, Error *error);
