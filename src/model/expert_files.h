// A stack of experts' matrices is one parameter, but files need not have it as one tensor. They may
// have each expert's parts apart, or MXFP4's blocks and scales.
#pragma once

#include "model/weights.h"

typedef struct {
    StoredTensor whole;         // what one tensor would be; it has no bytes
    const StoredTensor **parts; // in the parameter's order, all of one size; or NULL
    const StoredTensor *blocks, *scales;
} SplitStack;

int32_t expert_part_count(const Parameter *stack); // over all experts; 0 if it has no parts
StoredName expert_part_name(const Graph *graph, const Parameter *stack, int32_t part);
Shape expert_part_shape(const Parameter *stack);

bool is_mxfp4_name(const char *tensor);

// Gives NULL if the files have no such form of the parameter. Otherwise it checks that the form is
// complete, and marks its tensors as used.
Status split_stack_find(TensorFiles *files, const Graph *graph, const Parameter *stack, bool *used,
                        const SplitStack **found, Error *error);

Status split_stack_read(const TensorFiles *files, const SplitStack *stack, Range elements,
                        float *out, Error *error);
