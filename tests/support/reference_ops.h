// The ops of graph/op.h in double precision, written to be read rather than to be fast.
#pragma once

#include "graph/op.h"
#include "graph/step.h"

// Absent inputs are NULL. Every output is present, and starts as zeros.
typedef struct {
    OpKind kind;
    OpAttributes attributes;
    int64_t tokens;
    const Slot *slots;
    StepSettings settings;
    const double *inputs[OP_MAX_INPUTS];
    double *outputs[OP_MAX_OUTPUTS];
} ReferenceOp;

// The head's loss is one double. Attention's log_sums are neither written nor read.
void reference_run(const ReferenceOp *op);
