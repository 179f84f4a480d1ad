// How a model's tensors lay in its files, where transformers would save them otherwise. The model's
// description keeps this, so that an export has them as they came.
#pragma once

#include "format/json.h"
#include "graph/graph.h"

#define LAYOUT_FILE "tensor_layout.json"

// Writes any LAYOUT_FILE for the model or checkpoint in `from` into the folder `to`.
Status layout_write(const Graph *graph, const char *from, const char *to, Error *error);

// These take the file's object, or NULL if there is none.
bool layout_has_stacks(const json_t *layout); // of experts, in place of their parts
bool layout_has_in_fp32(const json_t *layout, const Parameter *parameter); // among narrower ones
