// Checks one op on any device against its reference.
#pragma once

#include "support/rig.h"

typedef enum {
    LAYOUT_WHOLE,  // each row is one example, and each slot has a target
    LAYOUT_PACKED, // examples of random lengths, some slots without targets, then padding
    LAYOUT_SHORT,  // likewise, but no example has more than 12 slots
    LAYOUT_EMPTY,  // padding only
    // One row that goes on with each of the `sequences`, by a slot or by many. Their last slots
    // have targets.
    LAYOUT_CONTINUED,
} Layout;

typedef struct {
    OpKind kind;
    OpAttributes attributes;
    int32_t rows, length;
    Layout layout;
    float spread;  // inputs lie within ± this; 0 for 1
    bool poisoned; // the first input's first element is NaN, and must reach what depends on it
    bool sinks;    // attention has them
    int32_t busy_experts; // tokens go to the last so many alone; 0 for all
    // Seeds the inputs and the choice of absent operands, of gradients that accumulate, and of
    // running in place. 0 has every operand, apart from the others and overwritten.
    uint32_t variant;
} OpCase;

// Runs the case twice on each rig, in each type, and expects the same bits from both runs.
void check_op(Rig *rigs, int32_t rig_count, OpCase op_case);
void check_op_in(Rig *rigs, int32_t rig_count, OpCase op_case, DataType type); // in one type
