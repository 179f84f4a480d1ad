// DPO's references: the starting model's margins for the pairs that the run will train on or
// evaluate. They are computed before the first step and saved in checkpoints, so no second model is
// held. The functions are collective, and do nothing for another objective.
#pragma once

#include "job/job.h"

// Gives each source its margins, with those that the checkpoint has. It comes before the loaders.
Status references_open(Job *job, Error *error);

// Computes those that the run lacks. If it has trained already, the starting model is loaded for
// that, and then the checkpoint again. This may take hours, so they are kept in --out as they come,
// for the same command to go on from.
Status references_complete(Job *job, Error *error);

void references_drop_scores(const Job *job); // removes that file; not collective
