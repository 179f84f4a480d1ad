// The page behind `plan --html` and a run's report.html.
#pragma once

#include "options/options.h"
#include "plan/plan.h"
#include "report/curves.h"

#define REPORT_NAME "report.html"

// `curves` is NULL for a plan alone. No input is replaced, nor any file but an earlier page, unless
// `plan` was given --overwrite.
Status report_page_write(const char *path, const Options *options, const Plan *plan,
                         const Curves *curves, Error *error);
