// DPO's references: the starting model's margins for the pairs that the run will train on or
// evaluate. They are computed before the first step and saved in checkpoints, so no second model is
// held. The functions are collective, and do nothing for another objective.
#pragma once

#include "job/job.h"

// Gives each source its margins, with those that the checkpoint has. It comes before the loaders.
Status references_open(Job *job, Error *error);

// Computes those that a run lacks although it has taken steps, as it has been given more steps or
// other data. The starting model is loaded for that, and then the checkpoint again.
Status references_extend(Job *job, Error *error);

// Computes those that are still wanted before the first step. That may take hours, so it saves by
// the clock, and if it is stopped.
Status references_complete(Job *job, Error *error);
