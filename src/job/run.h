// A command's work from start to end: inputs, a plan, a trainer, a schedule and the run's folder.
// Every function is collective, and all ranks get the same status unless `stranded` is set.
//
//     train: run_plan, run_prepare, run_catch_up, run_step until run_is_over and then run_export,
//            or until run_should_pause and then run_pause; run_rescue after any failure
//     eval:  run_plan, run_prepare, run_evaluate
//     plan:  run_plan, run_measure_data
//     generate: run_plan, run_prepare, and then generation.h
//     the library: run_plan, run_prepare, and then the trainer itself and run_library.h
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/run_record.h"
#include "data/loader.h"
#include "engine/inputs.h"
#include "engine/planning.h"
#include "job/run_folder.h"
#include "job/run_lock.h"
#include "job/schedule.h"
#include "report/metrics.h"
#include "report/plots.h"
#include "report/trace.h"

#include <stdatomic.h>

// A rank's share of the frozen weights, as floats.
typedef struct {
    Pool pool;
    File file;
    int64_t *places; // by weight: where its element 0 would be
} FrozenCopy;

// What a resumed run continues.
typedef struct {
    char folder[PATH_MAX]; // the checkpoint or the finished model; empty for a fresh run
    bool finished;         // it ended without a checkpoint, so that there is nothing to load or do
    Checkpoint checkpoint; // open until it is loaded
    RunRecord record;
    bool names_model; // --model was given again
} Origin;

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

    // Once these are made, nothing more is read from the model's files.
    Snapshot description; // on rank 0
    FrozenCopy frozen;
    StartingPoint start;

    Origin origin;
    int64_t saved_step;     // of this run's newest checkpoint, or NONE
    int64_t healthy_step;   // of the newest that is known not to have diverged, or NONE
    int64_t saved_updates;  // that the newest holds, or that the run began with
    double saved_at;        // in clock_seconds; or when the run began
    bool owes_evaluation;   // the latest step's was cut short, or has not begun
    StepMetrics unrecorded; // a line that could not be written, or zeros

    // As in Stamp. The library's caller decides the data and the learning rate, so there it follows
    // the steps.
    uint64_t id;
    Stamps stamps; // that it has had before; in the options' pool

    const atomic_bool *stop_wanted; // the caller may point this at a flag, and set that on any rank
    bool interrupted;               // the ranks have agreed that it is set

    RunFolder folder;
    RunLock lock; // these four on rank 0
    EarlierRun earlier;
    File metrics;
    Plots plots;
    Trace trace;
    bool broken;   // a program failed, so the state cannot be saved
    bool stranded; // this rank failed while the others may be waiting for it: end the whole job
} Run;

// The cheap part of set-up: it locks --out, checks any checkpoint to resume from, and reads the
// model's config, and the examples if they decide --seq-len. The run must not move afterwards.
// Call run_close whatever the status.
Status run_plan(Run *run, Options *options, const World *world, const Progress *progress,
                Error *error);

json_t *run_plan_to_json(const Run *run); // NULL when memory runs out; not collective

// Gives --ranks, --device and --timeout their saved values, as they are needed before run_plan. For
// a lone process. Anything that is wrong is left for run_plan to report.
void run_adopt_launch(Options *options, bool has_launcher);

// Opens the data, if there is any, and works out --steps from it.
Status run_measure_data(Run *run, Error *error);

// The rest of set-up, that included. An earlier run in --out is untouched unless this succeeds.
Status run_prepare(Run *run, Error *error);

typedef struct {
    double loss;
    int64_t tokens;
} Evaluation;

// Needs `eval_loader`. It ends early, with no result, if it sets `interrupted`.
Status run_evaluate(Run *run, Evaluation *evaluation, Error *error);
Status run_predict(Run *run, const Batch *batch, float *logits, Error *error); // for generate

static inline bool run_is_over(const Run *run) {
    return run->trainer.state.steps >= run->schedule.steps && !run->owes_evaluation;
}

static inline bool run_is_resumed(const Run *run) {
    return run->origin.folder[0] != '\0';
}

// The model's folder, or under --merge off the adapter's.
static inline const char *run_result(const Run *run) {
    return run->options->merge ? run->folder.model : run->folder.adapter;
}

static inline bool run_should_pause(const Run *run) {
    int64_t last = run->options->stop_after;
    return run->interrupted || (last != AUTO && run->trainer.state.steps >= last);
}

// One step, its line of metrics, and any evaluation and checkpoint that are due after it.
Status run_step(Run *run, StepMetrics *metrics, Error *error);

// Makes the evaluation that a resumed run still owes, if any.
Status run_catch_up(Run *run, StepMetrics *metrics, Error *error);

// Saves what a failure would lose, if it can, and then adds to the failure's message.
void run_rescue(Run *run, Error *error);

Status run_pause(Run *run, Error *error);  // saves, whatever --save-every is
Status run_export(Run *run, Error *error); // after the last checkpoint
void run_close(Run *run);
