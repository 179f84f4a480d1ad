// A model as ops on named tensors. Tensors are written once, and ops are listed in running order.
#pragma once

#include "base/pool.h"
#include "graph/op.h"

enum { NONE = -1 }; // in place of an index

typedef enum {
    TENSOR_ACTIVATION, // or the gradient of one
    TENSOR_PARAMETER,
    TENSOR_PARAMETER_GRADIENT, // the one kind with several writers, whose results add up
    TENSOR_LOSS,
    TENSOR_LOGITS, // one row, whatever the pass's size
} TensorRole;

typedef struct {
    const char *name;
    TensorRole role;
    TensorShape shape;       // of an activation, for each token
    int32_t parameter_group; // or NONE
} Tensor;

typedef struct {
    enum { INITIAL_CONSTANT, INITIAL_NORMAL, INITIAL_UNIFORM } kind;
    float value; // the constant, the standard deviation, or the bound on either side of 0
} Initial;

// One tensor of a model's files.
typedef struct {
    const char *name; // as transformers saves it
    int64_t rows;     // 0 for a vector
    int64_t columns;
    Initial initial;
    int32_t parameter_group;
    int64_t offset;  // of its first element within the parameter
    bool in_adapter; // so a model's files do not have it
} Parameter;

// LoRA's branch beside a linear layer, which adds alpha / rank · B·A·dropout(x) to its output.
typedef struct {
    int32_t base, a, b; // weights: the layer's own, [rank, in] and [out, rank]
    bool inputs_first;  // the layer's own is [in, out]
    double alpha, dropout;
} Adapter;

// What an op reads: one weight, or several end to end (q, k and v).
typedef struct {
    const char *name;
    int32_t tensor;
    int32_t module;
    int64_t elements;
    bool decays; // matrices do; biases and norms do not
    bool frozen;
} ParameterGroup;

typedef enum {
    MODULE_PLAIN,
    MODULE_BLOCK, // one of the repeated layers
    MODULE_TABLE, // a token embedding or a head
} ModuleKind;

// Module 0 is the root, named "". A module comes after its parent.
typedef struct {
    const char *name; // "transformer.h.3"
    ModuleKind kind;
    int32_t parent;
    int32_t first_op, end_op; // its forward ops, those of its children included
} Module;

typedef struct {
    OpKind kind;
    OpAttributes attributes;
    int32_t module;
    int32_t origin;                  // the forward op that it is, or that it differentiates
    int32_t inputs[OP_MAX_INPUTS];   // tensors, or NONE
    int32_t outputs[OP_MAX_OUTPUTS]; // likewise
} Op;

typedef struct {
    Pool pool;
    ARRAY(Tensor) tensors;
    ARRAY(Op) ops; // the forward ops, then any backward ops
    ARRAY(Module) modules;
    ARRAY(ParameterGroup) parameter_groups;
    ARRAY(Parameter) parameters;
    ARRAY(Adapter) adapters;
    int32_t forward_count;
} Graph;

void graph_free(Graph *graph);

int64_t graph_parameter_count(const Graph *graph, bool trainable_only);
int32_t graph_block_count(const Graph *graph);

// Equal for graphs that compute the same function of the same weights, on any machine.
uint64_t graph_hash(const Graph *graph);

// A token's FLOPs in one op, for rows of `length`.
double graph_op_flops(const Op *op, int64_t length);

static inline int64_t parameter_elements(const Parameter *parameter) {
    return (parameter->rows ? parameter->rows : 1) * parameter->columns;
}

static inline bool parameter_is_frozen(const Graph *graph, int32_t parameter) {
    return graph->parameter_groups.items[graph->parameters.items[parameter].parameter_group].frozen;
}

static inline int64_t adapter_rank(const Graph *graph, const Adapter *adapter) {
    return graph->parameters.items[adapter->a].rows;
}
