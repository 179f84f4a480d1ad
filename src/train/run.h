// A command's work from start to end: inputs, a plan, a trainer, a schedule and the run's folder.
// Every function is collective, and all ranks get the same status unless `stranded` is set.
//
//     train: run_plan, run_prepare, run_step until run_is_over, run_export
//     eval:  run_plan, run_prepare, run_evaluate
//     plan:  run_plan, run_measure_data
#pragma once

#include "data/loader.h"
#include "train/inputs.h"
#include "train/metrics.h"
#include "train/planning.h"
#include "train/run_folder.h"
#include "train/schedule.h"
#include "train/trace.h"

typedef struct {
    Options *options; // these three are borrowed; the options gain the values chosen
    const World *world;
    const Progress *progress;

    Hardware hardware;
    Inputs inputs;
    Planning planning;
    Trainer trainer;
    Schedule schedule;
    Loader *loader, *eval_loader; // NULL without their data
    DataPosition position;

    RunFolder folder;
    File metrics; // on rank 0
    Trace trace;
    bool stranded; // this rank failed while the others may be waiting for it: end the whole job
} Run;

// The cheap part of set-up: it reads the model's config alone, and writes nothing in --out. The run
// must not move afterwards. Call run_close whatever the status.
Status run_plan(Run *run, Options *options, const World *world, const Progress *progress,
                Error *error);

// Opens the data, if there is any, and works out --steps from it.
Status run_measure_data(Run *run, Error *error);

// The rest of set-up, that included. An earlier run in --out is untouched unless this succeeds.
Status run_prepare(Run *run, Error *error);

typedef struct {
    double loss;
    int64_t tokens;
} Evaluation;

Status run_evaluate(Run *run, Evaluation *evaluation, Error *error); // needs `eval_loader`

static inline bool run_is_over(const Run *run) {
    return run->trainer.state.steps >= run->schedule.steps;
}

// One step, any evaluation that is due after it, and its line of metrics.
Status run_step(Run *run, StepMetrics *metrics, Error *error);

Status run_export(Run *run, Error *error);
void run_close(Run *run);
