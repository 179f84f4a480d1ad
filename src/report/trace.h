// One Chrome trace of every instruction on every rank: a process for each rank, and a thread for
// each stream. Rank 0 writes it as the run goes, so its length costs no memory.
#pragma once

#include "engine/trainer.h"

#include <stdio.h>

// Records nothing when zeroed.
typedef struct {
    const char *path;
    FILE *file;    // on rank 0
    double origin; // when the ranks opened it together, on this rank's clock
} Trace;

// Refuses to replace a file that is not a trace.
Status trace_check(const char *path, Error *error);

// These two are collective, and all ranks get the same status. `path` is borrowed.
Status trace_open(Trace *trace, const char *path, const World *world, Error *error);
Status trace_append(Trace *trace, const Trainer *trainer, Error *error); // its latest spans

void trace_close(Trace *trace);
