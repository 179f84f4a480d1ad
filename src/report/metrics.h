// metrics.jsonl: one JSON object for each step.
#pragma once

#include "base/file.h"
#include "data/mixture.h"
#include "engine/engine.h"
#include "format/json.h"

// Within an array of either, the names differ. Each is a path as it was typed, of any bytes.
typedef struct {
    const char *name;
    int64_t tokens; // so far in the run, as are the epochs
    double epochs;
} SourceUse;

typedef struct {
    const char *name;
    double loss;
} NamedLoss;

typedef struct {
    int64_t step; // from 1
    StepOutcome outcome;
    double learning_rate;
    double epoch;         // those done with this step; 0 if the data has no end
    int64_t tokens;       // targets, over all ranks
    int64_t input_tokens; // all that were computed, without padding
    double seconds;
    int64_t peak_memory; // the largest rank's
    bool scaled, evaluated, has_initial_eval_loss, has_accuracy;
    double eval_loss, eval_accuracy; // after the update
    double initial_eval_loss;        // before it, at step 1
    bool begins_phase;

    // These are borrowed. If eval_loss_count is not 0, `evaluated` needs the losses, and
    // `has_initial_eval_loss` the initial ones.
    const SourceUse *sources;
    const NamedLoss *eval_losses, *initial_eval_losses;
    int32_t source_count, eval_loss_count;
} StepMetrics;

// Replaces an earlier file. The new one has its name at once, and grows a line at a time.
// It opens with the whole lines up to `last_step` of `history`, which may be the earlier file, and
// need not exist. Close the file after a failure too.
Status metrics_create(File *file, const char *path, const char *history, int64_t last_step,
                      Error *error);
Status metrics_append(File *file, const StepMetrics *metrics, Error *error);

// Goes through a file's steps in rising order, and skips damaged lines. Only metrics_next closes
// the file, so leave its loop by setting `status`, never by a jump.
typedef struct {
    const char *path; // set this and `error`, and zero the rest
    Error *error;
    StepMetrics metrics; // of the current step, as are its arrays; a null is read as NaN
    Status status;
    FILE *file;
    int64_t step;  // of the latest whole line
    int64_t lines; // so far, the damaged ones included and blank ones not
    Pool pool;
    Bytes line;
    json_t *object; // that line's, which owns the names
    SourceUse sources[MAX_SOURCES];
    NamedLoss eval_losses[MAX_SOURCES], initial_eval_losses[MAX_SOURCES];
} MetricsWalk;

bool metrics_next(MetricsWalk *walk);

// Adds the evaluation's members to the file's last line, which must have none of them.
Status metrics_add_evaluation(File *file, const StepMetrics *metrics, Error *error);

// Ends the file's last line, if it has one, with the eval loss of the merged model.
Status metrics_add_merged_loss(File *file, double loss, Error *error);

// Whether a file is empty, or begins as metrics do.
Status metrics_recognise(const char *path, bool *recognised, Error *error);
