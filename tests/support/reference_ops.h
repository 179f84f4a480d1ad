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
    // [tokens, heads], or NULL. Attention writes these, and its backward op then relies on them, as
    // a fused kernel does. It gives NaN if y does not go with them.
    double *log_sums;
} ReferenceOp;

// The head's loss is one double. The operand `log_sums` is neither written nor read.
void reference_run(const ReferenceOp *op);

// reference_run hands these their ops, in both directions.
void reference_convolution(const ReferenceOp *op);
void reference_delta_rule(const ReferenceOp *op);
bool reference_experts(const ReferenceOp *op); // returns false for an op that is not its own
