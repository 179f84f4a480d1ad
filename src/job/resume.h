// Finds the checkpoint that a job resumes from, and holds the command against the run that saved
// it. The functions that can fail are collective unless they say otherwise.
#pragma once

#include "job/job.h"

// Opens the checkpoint that --resume and --out would find, for what must be known before the ranks
// start. For a lone process. Call saved_run_close whatever the status.
Status resume_peek(const Options *options, SavedRun *saved, Error *error);

// Sets the job's origin and options, if --resume finds a run.
Status resume_find(Job *job, Error *error);

// These are for any job, resumed or not, and are not collective.
StandIn resume_stand_in(const Job *job, const Options *given);
Status resume_describe_start(const Job *job, RunStart *start, Error *error);

// These need job_is_resumed, and are in the order of set-up.
void resume_describe_data(Job *job); // not collective
Status resume_plan(Job *job, const Options *given, Error *error);
Status resume_check_training(Job *job, Error *error);

// Settles whether the model and the adapter in --out stay, once it is known whether the job is
// over. Not collective.
void resume_describe_exports(const Job *job, RunStart *start);
