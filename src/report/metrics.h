// metrics.jsonl: one JSON object for each step.
#pragma once

#include "base/file.h"
#include "engine/engine.h"

typedef struct {
    int64_t step; // from 1
    StepOutcome outcome;
    double learning_rate;
    int64_t tokens; // targets, over all ranks
    double seconds;
    int64_t peak_memory; // the largest rank's
    bool scaled, evaluated;
    double eval_loss; // after the update
} StepMetrics;

// Replaces an earlier file. The new one has its name at once, and grows a line at a time.
// It opens with the whole lines up to `last_step` of `history`, which may be the earlier file, one
// that does not exist, or NULL. Close the file after a failure too.
Status metrics_create(File *file, const char *path, const char *history, int64_t last_step,
                      Error *error);
Status metrics_append(File *file, const StepMetrics *metrics, Error *error);

// Visits a file's steps in rising order, and skips damaged lines. A null is read as NaN.
typedef Status (*MetricsVisitor)(void *context, const StepMetrics *metrics, Error *error);
Status metrics_read(const char *path, MetricsVisitor visit, void *context, Error *error);

// Adds eval_loss to the file's last line, which must not have one yet.
Status metrics_add_evaluation(File *file, double eval_loss, Error *error);

// Whether a file is empty, or begins as metrics do.
Status metrics_recognise(const char *path, bool *recognised, Error *error);
