// Feeds an engine from a data set: a step, or a whole evaluation. The functions are collective.
#pragma once

#include "data/loader.h"
#include "engine/datasets.h"
#include "engine/engine.h"

#include <stdatomic.h>

// Each rank gets its own signals, so one that is told to stop decides for all.
typedef struct {
    const atomic_bool *wanted; // by this rank; may be NULL
    bool agreed;
} Stop;

// Makes a loader whose micro-batches fit the engine's plan. For evaluation it takes the first
// --eval-rows in their order.
Status feed_create_loader(const Engine *engine, Dataset *data, bool evaluates, Loader **loader,
                          Error *error);

// Takes the step that begins at `position`. `data` says what it held, and where the next begins.
Status feed_step(Engine *engine, Loader *loader, DataPosition position, double learning_rate,
                 StepData *data, StepOutcome *outcome, Error *error);

// Evaluates all the loader's rows. It ends early, with no result, if it sets stop->agreed.
Status feed_evaluation(Engine *engine, Loader *loader, Stop *stop, Evaluation *evaluation,
                       Error *error);
