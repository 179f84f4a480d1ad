// A run's phases: stretches with data, a row length and a batch size of their own.
#pragma once

#include "job/job.h"

// Sets a resumed job's place in its open data, and where its phase began. Refuses other data
// without --new-phase. Not collective, but every rank has the same status.
Status phase_continue(Job *job, Error *error);

void phase_record(const Job *job, RunRecord *record);

// Adds to a step's metrics how far the data has been read. They borrow from the job.
void phase_measure(Job *job, StepMetrics *metrics);
