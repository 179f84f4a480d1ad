// Writes a job's checkpoints, at once or while training goes on, and removes those that they
// replace. The functions are collective, and all ranks get the same status, unless they say
// otherwise.
#pragma once

#include "job/job.h"

RunRecord checkpoints_record(const Job *job); // of the run as it is; not collective

Status checkpoints_set_earlier_run_aside(Job *job, Error *error);

// The next three need that no earlier save is under way.

Status checkpoints_write(Job *job, Error *error);

// For when the weights as they are have been saved or exported. Only healthy ones replace anything.
Status checkpoints_remove_surplus(Job *job, Error *error);

// Copies the state, and leaves the work of those two to a thread. The job must have a copy.
Status checkpoints_start(Job *job, Error *error);

// Decides whether the weights that are being written have diverged, unless that is known. It is
// `vouched` that they have not if the step after them had a loss, and that was not bad.
Status checkpoints_judge(Job *job, bool vouched, Error *error);

// Waits for the thread, and gives it its next work, if there is any.
Status checkpoints_advance(Job *job, Error *error);

// Waits until no save is under way. None is after a failure, either.
Status checkpoints_settle(Job *job, Error *error);

void checkpoints_close(Job *job); // discards a save that is under way; not collective
