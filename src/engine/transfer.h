// Moves weights between a model's files and the ranks' shards, a bounded chunk at a time, so that
// no rank holds the whole model. All are collective, and all ranks get the same status.
#pragma once

#include "engine/engine.h"

// The reader's graph must have the engine's parameters.
Status transfer_in(Engine *engine, const WeightReader *weights, Error *error);

// Rank 0 writes the folder. The request's `read` and `context` are filled in here.
Status transfer_out(Engine *engine, Export request, Error *error);

// Gives every rank all of the state of the parameter at `index`.
Status transfer_to_all(Engine *engine, StateKind kind, int32_t index, float *values, Error *error);
