// Feeds an engine from a data set: a step, or a whole evaluation. The functions are collective.
#pragma once

#include "data/loader.h"
#include "engine/engine.h"
#include "engine/feeding/datasets.h"

#include <stdatomic.h>

// Each rank gets its own signals, so one that is told to stop decides for all.
typedef struct {
    const atomic_bool *wanted; // by this rank; may be NULL
    bool agreed;
} Stop;

// The loaders' micro-batches fit the engine's plan.
Status feed_create_loader(const Engine *engine, const Mixture *data, Loader **loader, Error *error);

// Each source has a loader for its first rows in their order, or NULL if --eval-rows leaves it
// none.
typedef struct {
    int32_t count;
    Loader *loaders[MAX_SOURCES];
} EvalLoaders;

// Call feed_free_eval_loaders whatever the status, as may be done with a zeroed one.
Status feed_create_eval_loaders(const Engine *engine, const Mixture *data, EvalLoaders *loaders,
                                Error *error);
void feed_free_eval_loaders(EvalLoaders *loaders); // not collective

// Takes the step that begins at `place`, and moves that on if it succeeds. `data` says what it
// held.
Status feed_step(Engine *engine, Loader *loader, DataPlace *place, double learning_rate,
                 StepData *data, StepOutcome *outcome, Error *error);

// Computes the margins that the step at `place` wants, with the weights as they are. It adds their
// number to `done`, and moves `place` on.
Status feed_margins(Engine *engine, Loader *loader, DataPlace *place, int64_t *done, Error *error);

// Evaluates all the loaders' rows, and gives each source's loss too unless `losses` is NULL. It
// ends early, with no result, if it sets stop->agreed.
Status feed_evaluation(Engine *engine, const EvalLoaders *loaders, Stop *stop,
                       Evaluation *evaluation, double *losses, Error *error);
