// Refuses a run whose checkpoints and model would not fit on the disk, before its first step.
#pragma once

#include "job/job.h"

Status disk_space_check(Job *job, const RunStart *start, Error *error); // for rank 0
