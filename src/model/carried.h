// The tensors of a model's files that training does not read, such as a vision tower's. They are
// one file of the model's description, so checkpoints have them, and exports get them unchanged.
#pragma once

#include "format/safetensors.h"
#include "graph/graph.h"

#define CARRIED_FILE "carried.safetensors"

bool carried_includes(const Graph *graph, const char *tensor);

// Writes CARRIED_FILE into the folder `to`, if the model or checkpoint in `from` has such tensors.
Status carried_write(const Graph *graph, const char *from, const char *to, Error *error);
