// Brings weights out of the ranks' shards, a bounded chunk at a time, so that no rank holds the
// whole model. Frozen ones come as they were before any rounding, and if there was some, from
// frozen_store's file. Both functions are collective, and all ranks get the same status.
#pragma once

#include "engine/engine.h"

// Rank 0 calls `use`, with a source that reads the weights of all ranks.
typedef Status UseWeights(void *context, WeightSource source, Error *error);
Status transfer_lend(Engine *engine, UseWeights *use, void *context, Error *error);

// Gives every rank all of the state of the parameter at `index`.
Status transfer_to_all(Engine *engine, StateKind kind, int32_t index, float *values, Error *error);
