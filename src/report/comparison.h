// The page of `shardline report`, which sets several runs side by side.
#pragma once

#include "options/options.h"
#include "report/curves.h"

enum { COMPARISON_MAX_RUNS = CURVE_MAX_LINES };

typedef struct {
    const char *path; // of its folder, as typed
    Curves curves;
    const Options *options; // NULL if they are not known
} ComparedRun;

// Takes one run or more. It replaces an earlier comparison, and another file only if `overwrite`.
Status comparison_write(const char *path, bool overwrite, const ComparedRun *runs, int32_t count,
                        Error *error);
