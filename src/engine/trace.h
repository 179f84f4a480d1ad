// One Chrome trace of every instruction on every rank: a process for each rank, and a thread for
// each stream. Rank 0 writes it as the run goes, so its length costs no memory.
#pragma once

#include "base/error.h"

#include <stdio.h>

typedef struct Engine Engine;
typedef struct Runtime Runtime;

// Records nothing when zeroed.
typedef struct {
    const char *path; // NULL unless it is open
    FILE *file;       // on rank 0
    double origin;    // when the ranks opened it together, on this rank's clock
} Trace;

// Refuses to replace a file that is not a trace.
Status trace_check(const char *path, Error *error);

// Opening and appending are collective, give all ranks the same status, and do nothing without
// --trace.
Status trace_open(Engine *engine, Error *error);
Status trace_append(Engine *engine, Error *error); // the spans of the latest step or evaluation
Status trace_append_from(Engine *engine, const Runtime *runtime, Error *error); // a generator's

void trace_close(Trace *trace);
