// Two sections of a page: a step's memory by kind, and its streams' timeline.
#pragma once

#include "plan/plan.h"

#include <stdio.h>

Status plan_plots_draw(FILE *out, const Plan *plan, Error *error);
