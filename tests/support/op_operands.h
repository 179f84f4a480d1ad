// The sizes and types of each op's operands, as the comments in graph/op.h give them.
#pragma once

#include "graph/op.h"

typedef enum {
    OPERAND_STORED,   // in the run's type
    OPERAND_FLOAT,    // fp32
    OPERAND_GRADIENT, // a weight's: fp32, and may accumulate
    OPERAND_LOSS,     // an ExactSum
    OPERAND_PRIVATE,  // fp32, laid out as the device likes
} OperandKind;

typedef struct {
    int64_t count; // 0 if the op has no such operand
    OperandKind kind;
    bool optional;
} Operand;

typedef struct {
    Operand inputs[OP_MAX_INPUTS], outputs[OP_MAX_OUTPUTS];
} Operands;

Operands operands_of(OpKind kind, const OpAttributes *attributes, int64_t tokens);

static inline DataType operand_type(Operand operand, DataType run_type) {
    return operand.kind == OPERAND_STORED ? run_type : TYPE_FP32;
}
