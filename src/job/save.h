// When a job saves a checkpoint after a step. All ranks get the same status.
#pragma once

#include "job/job.h"

bool save_is_due_by_clock(const Job *job); // this rank's opinion

Status save_after_step(Job *job, const StepMetrics *metrics, bool due_by_clock, Error *error);

// The failure that ends a diverged run. It names the newest healthy checkpoint.
Status save_fail_diverged(Job *job, Error *error);
