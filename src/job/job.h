// The train command's work: an engine with data, a schedule and a folder. The functions that can
// fail are collective, and all ranks get the same status unless the engine is stranded.
//
// After job_plan, job_start, job_begin and job_catch_up, call job_step until job_is_over and then
// job_finish, or until job_should_pause and then job_pause. Call job_rescue after a failure.
#pragma once

#include "base/size.h"
#include "base/task.h"
#include "checkpoint/state_copy.h"
#include "engine/feeding/feed.h"
#include "job/run_folder.h"
#include "job/run_lock.h"
#include "job/schedule.h"
#include "report/plots.h"

// What a resumed run continues.
typedef struct {
    char folder[PATH_MAX]; // the checkpoint or the finished model; empty for a fresh run
    bool finished;         // it has ended as the command asks, so that there is nothing to do
    uint64_t outcome;      // from save_outcome, if it has ended and may go on from its checkpoint
    SavedRun saved;        // its checkpoint is open until the job begins
    Options options;       // the command's, over the saved ones
    bool begins_phase;

    // For --keep-best.
    SavedRun best;        // if that is an earlier step; open until the job has caught up
    bool brings_best;     // it is not in --out yet
    bool compares_afresh; // the saved losses cannot be compared with those to come
} Origin;

typedef enum { SAVING_NOTHING, SAVING_SHARD, SAVING_SURPLUS } SavingStage;

// The latest save.
typedef struct {
    StateCopy copy; // open if the plan has one
    SavingStage stage;
    Task task; // until it ends, it has the members below, and the job's `earlier`
    Save *save;
    char folder[PATH_MAX];

    // These are as they were at its step.
    Author author;
    int64_t updates, best_step;
    bool healthy, awaits_verdict;
} Saving;

typedef struct {
    const Options *options; // the command's, or on resuming the origin's
    const World *world;
    const Progress *progress;

    Engine engine;
    Datasets datasets;
    Loader *loader;
    EvalLoaders eval_loaders;
    References references; // of DPO, in the engine's pool
    DataPlace place;
    int64_t tokens; // the targets of the run's steps so far
    Phase phase;
    int64_t epoch_start; // a step after which an epoch of this phase began, or would have
    Schedule schedule;
    Stop stop; // the caller may point it at a flag, and set that on any rank

    Origin origin;
    Saving saving;
    int64_t saved_step;     // of this run's newest whole checkpoint, or NONE
    int64_t healthy_step;   // of the newest that is known not to have diverged, or NONE
    int64_t saved_updates;  // that the newest holds, or that the run began with
    double saved_at;        // in clock_seconds; or when the run began
    int64_t peak_memory;    // the largest rank's, at the latest step
    StepMetrics unrecorded; // a line that could not be written, or zeros

    // What the metrics say of each source.
    SourceUse source_uses[MAX_SOURCES];
    NamedLoss initial_eval_losses[MAX_SOURCES], eval_losses[MAX_SOURCES];

    EvalHistory evaluations;
    double eval_accuracy;       // of the latest
    double evaluation_seconds;  // that the latest took
    double save_seconds;        // for which the latest held training up
    bool owes_evaluation;       // the latest step's was cut short, or has not begun
    bool line_lacks_evaluation; // that of the step that was resumed, in the metrics

    RunFolder folder;
    RunStart start;

    // Only rank 0 uses the rest.
    RunLock lock;
    EarlierRun earlier;
    File metrics;
    Plots plots;
} Job;

// The cheap part of set-up: it locks --out, checks any checkpoint to resume from, and plans. The
// job borrows the arguments, and must not move. Call job_close whatever the status.
Status job_plan(Job *job, const Options *options, const World *world, const Progress *progress,
                Error *error);

// Opens the data, loads the weights, and makes the last checks.
Status job_start(Job *job, Error *error);

// Computes DPO's references, evaluates the starting weights, and takes --out over. Until then an
// earlier run there is untouched, so a job that is stopped leaves nothing in the way of the same
// command.
Status job_begin(Job *job, Error *error);

void job_close(Job *job);

Options job_chosen_options(const Job *job); // with the engine's and the schedule's choices

// Makes the evaluation that a resumed run still owes, if any, and keeps its best weights in --out.
Status job_catch_up(Job *job, StepMetrics *metrics, Error *error);

// One step, its line of metrics, and any evaluation and checkpoint that are due after it.
Status job_step(Job *job, StepMetrics *metrics, Error *error);

Status job_pause(Job *job, Error *error);  // saves, whatever --save-every is
Status job_finish(Job *job, Error *error); // saves, and exports

// Saves what a failure would lose, if it can, and then adds to the failure's message.
void job_rescue(Job *job, Error *error);

static inline bool job_is_resumed(const Job *job) {
    return job->origin.folder[0] != '\0';
}

static inline bool job_evaluates(const Job *job) {
    return job->datasets.eval_data.count > 0;
}

// The accuracy of next tokens says little beside their loss.
static inline bool job_has_accuracy(const Job *job) {
    return job->options->objective != OBJECTIVE_NEXT_TOKEN;
}

static inline bool job_is_out_of_patience(const Job *job) {
    return job->options->patience > 0 && job->evaluations.misses >= job->options->patience;
}

// The step whose weights are exported.
static inline int64_t job_result_step(const Job *job) {
    int64_t best = job->options->keep_best ? job->evaluations.best_step : 0;
    return best > 0 ? best : job->engine.counters.steps;
}

static inline bool job_is_over(const Job *job) {
    const Counters *counters = &job->engine.counters;
    return (counters->steps >= job->schedule.steps || job_is_out_of_patience(job)) &&
           !job->owes_evaluation;
}

static inline bool job_should_pause(const Job *job) {
    int64_t last = job->options->stop_after;
    return job->stop.agreed || (last != AUTO && job->engine.counters.steps >= last);
}

// `asked` is the option that `every` came from.
static inline bool job_step_is_due(const Job *job, int64_t asked, int64_t every) {
    int64_t from = asked == EVERY_EPOCH ? job->epoch_start : 0;
    return every > 0 && (job->engine.counters.steps - from) % every == 0;
}

static inline bool job_evaluation_is_due(const Job *job) {
    int64_t step = job->engine.counters.steps;
    int64_t every = job->schedule.eval_every;
    return job_evaluates(job) && step > 0 &&
           (step == job->schedule.steps || job_step_is_due(job, job->options->eval_every, every));
}

// Counts the steps still to come that are the last or, if `every` is positive, a multiple of it.
static inline int64_t job_count_due(const Job *job, int64_t every) {
    every = every > 0 ? every : job->schedule.steps;
    return divide_up(job->schedule.steps, every) - job->engine.counters.steps / every;
}

// The model's folder, or under --merge off the adapter's.
static inline const char *job_result(const Job *job) {
    return job->options->merge ? job->folder.model : job->folder.adapter;
}
