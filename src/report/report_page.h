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

// Reads the options that a run's report records, which a run has before its first checkpoint. Give
// zeroed options, and call options_free whatever the status.
Status report_page_read_options(const char *path, Options *options, Error *error);

// Fails if the path is that of a run's own report, which only --overwrite may replace.
Status report_page_refuse_runs_report(const char *path, Error *error);
