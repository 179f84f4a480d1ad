// Evaluates the model that a quantised run has exported, which has the original weights in place
// of those that it was trained beside.
#pragma once

#include "job/job.h"

// DPO's references are those of the quantised model, so its loss would mistake the change of
// weights for learning.
static inline bool job_evaluates_merged(const Job *job) {
    return job->options->quantize != QUANTIZE_NONE && job->options->merge && job_evaluates(job) &&
           job->options->objective != OBJECTIVE_DPO;
}

// Collective, after job_finish. It takes the training engine's memory, so the job can then only be
// closed. The loss goes into the last line of the metrics, and is NaN if the job is stopped first.
Status job_evaluate_merged(Job *job, double *loss, Error *error);
