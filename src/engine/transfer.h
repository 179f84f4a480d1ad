// Moves weights between a model's files and the ranks' shares, a bounded chunk at a time, so that
// no rank holds the whole model. All are collective, and all ranks get the same status.
#pragma once

#include "engine/trainer.h"
#include "model/export.h"
#include "model/weights.h"

// Each rank reads only what it holds.
Status transfer_in(Trainer *trainer, const Graph *graph, const WeightReader *reader,
                   const Progress *progress, Error *error);

// Rank 0 writes the folder. The request's `read` and `context` are filled in here.
Status transfer_out(Trainer *trainer, Export request, Error *error);

// Gives every rank all of one weight's state, as trainer_read_state reads it.
Status transfer_to_all(const Trainer *trainer, StateKind kind, int32_t index, float *values,
                       Error *error);
