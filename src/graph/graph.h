// A model as ops on named tensors. Tensors are written once, and ops are listed in running order.
#pragma once

#include "base/pool.h"
#include "graph/op.h"

enum { NONE = -1 }; // in place of an index

typedef enum {
    TENSOR_ACTIVATION, // or the gradient of one
    TENSOR_PARAMETER,
    TENSOR_PARAMETER_GRADIENT, // the one kind with several writers, whose results add up
    TENSOR_INPUT,              // the host writes it before a program
    TENSOR_OUTPUT,             // the host reads it after a program
    TENSOR_STATE,              // one op changes it in place, and it outlasts the program
} TensorRole;

// The names of the outputs that a language model declares. Training minimises the loss.
#define OUTPUT_LOSS "loss"
#define OUTPUT_VALUES "values"
#define OUTPUT_LOGITS "logits"

typedef struct {
    const char *name;
    TensorRole role;
    TensorShape shape;
    int32_t parameter_group; // or NONE
} Tensor;

typedef struct {
    enum { INITIAL_CONSTANT, INITIAL_NORMAL, INITIAL_UNIFORM, INITIAL_LOGARITHM } kind;
    // The constant, the standard deviation, or the bound on either side of 0. A logarithm is that
    // of a uniform number from 0.01 to this.
    float value;
} Initial;

// One tensor of a model's files: what PyTorch calls a parameter.
typedef struct {
    const char *name; // as transformers' modules give it; see also Renaming
    int64_t rows;     // 0 for a vector
    int64_t columns;
    int64_t stack; // unless 0, the rows or the vector are so many equal slices, along a first axis
    // Files may have each expert's matrix as one tensor for each of these names, which divide its
    // rows. The list is static, with NULL last; or it is NULL.
    const char *const *parts;
    Initial initial;
    int32_t parameter_group;
    int64_t offset;  // of its first element within its parameter group
    bool in_adapter; // it is LoRA's, so the base model's files do not have it
    bool is_buffer;  // the files have it, but it is never trained
    bool is_precise; // files may have it in fp32 among 16-bit ones, and it then stays so
} Parameter;

// How some parameters' names begin, and how they begin in the files that transformers saves. One
// that begins with a dot is within the names.
typedef struct {
    const char *name, *stored;
} Renaming;

// LoRA's branch beside a linear layer, which adds alpha / rank · B·A·dropout(x) to its output.
// Beside a stack, A and B are stacks too.
typedef struct {
    int32_t base, a, b; // parameters: the layer's weight, [rank, in] and [out, rank]
    bool inputs_first;  // the layer's weight is [in, out]
    double alpha, dropout;
} Adapter;

typedef enum { TABLE_EMBEDDING, TABLE_HEAD, TABLE_COUNT } TableKind;

// A matrix with a row for each token. A tied head's is the embedding's.
typedef struct {
    int32_t parameter;
    int32_t chosen; // the parameter whose rows stand in for some of these, or NONE
    Ids ids;        // of those rows, ascending
} TokenTable;

// What an op reads as one operand: one parameter, or several fused end to end (q, k and v).
typedef struct {
    const char *name;
    int32_t tensor;
    int32_t module;
    int64_t elements;
    int64_t columns; // of its matrices; 0 for vectors and filters
    bool decays;     // as in transformers' Trainer, all do but biases and norms
    bool frozen;
    bool quantized;  // its tensor has each parameter's blocks of NF4 in turn
    bool transposed; // those are blocks of the parameter's transpose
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
    int32_t first_op, end_op; // its forward ops, including its children's
} Module;

typedef struct {
    OpKind kind;
    OpAttributes attributes;
    int32_t module;
    int32_t origin;                  // the forward op that it is, or that it differentiates
    int32_t inputs[OP_MAX_INPUTS];   // tensors, or NONE
    int32_t outputs[OP_MAX_OUTPUTS]; // tensors, or NONE
} Op;

typedef struct {
    Pool pool;
    ARRAY(Tensor) tensors;
    ARRAY(Op) ops; // the forward ops, then any backward ops
    ARRAY(Module) modules;
    ARRAY(ParameterGroup) parameter_groups;
    ARRAY(Parameter) parameters;
    ARRAY(Adapter) adapters;
    TokenTable tables[TABLE_COUNT]; // of a language model
    bool adapter_has_tables;        // they are frozen, but they are not the base model's
    const Renaming *renamings;      // static, with a zeroed one last; or NULL
    Names carried; // how the names of those tensors in the model's files begin that it never reads
    int32_t forward_count;
    int32_t batch; // the input of Slots, which every op may read without listing it
} Graph;

void graph_free(Graph *graph);

int64_t graph_parameter_count(const Graph *graph, bool trainable_only);
int32_t graph_block_count(const Graph *graph);

// Puts the frozen weights of the blocks' linear layers into NF4, but for adapters and routers. A
// lone matrix that is [in, out] is transposed first, as transformers does for bitsandbytes.
Status graph_quantize(Graph *graph, Error *error);
int64_t graph_quantized_count(const Graph *graph); // of the parameters in NF4

// Gives the block that holds a parameter group of matrices. It is NONE for vectors and outside
// blocks.
int32_t graph_block_of_matrices(const Graph *graph, int32_t parameter_group);

const Op *graph_first_op(const Graph *graph, OpKind kind); // or NULL

// The declared input or output of this name, or NONE.
int32_t graph_find(const Graph *graph, TensorRole role, const char *name);

// Refuses an op whose operands or attributes are not those that the op table calls for.
Status graph_check_op(const Graph *graph, const Op *op, Error *error);

// Puts the names of the op and its module before the message, and returns STATUS_FAILED.
Status graph_blame_op(const Graph *graph, const Op *op, Error *error);

// The hash is equal for graphs that compute the same loss from the same parameters, on any machine.
// A run's id is made from it and stored in checkpoints, so a model's hash must never change.
uint64_t graph_hash(const Graph *graph);

// Gives a token's FLOPs in one op, for rows of `length`.
double graph_op_flops(const Op *op, int64_t length);

// Gives the parameter group that a tensor is, or is the gradient of. Both may be NONE.
static inline int32_t graph_parameter_group_of(const Graph *graph, int32_t tensor) {
    return tensor == NONE ? NONE : graph->tensors.items[tensor].parameter_group;
}

static inline int64_t parameter_elements(const Parameter *parameter) {
    return (parameter->rows ? parameter->rows : 1) * parameter->columns;
}

static inline int64_t parameter_slices(const Parameter *parameter) {
    return parameter->stack ? parameter->stack : 1;
}

// Gives the rows of a matrix, or of each in a stack.
static inline int64_t parameter_slice_rows(const Parameter *parameter) {
    return parameter->rows / parameter_slices(parameter);
}

static inline bool parameter_is_frozen(const Graph *graph, int32_t parameter) {
    return graph->parameter_groups.items[graph->parameters.items[parameter].parameter_group].frozen;
}

static inline bool graph_ties_head(const Graph *graph) {
    return graph->tables[TABLE_HEAD].parameter == graph->tables[TABLE_EMBEDDING].parameter;
}

// The first so many tables are distinct.
static inline int32_t graph_table_count(const Graph *graph) {
    return graph_ties_head(graph) ? 1 : TABLE_COUNT;
}

static inline int64_t adapter_rank(const Graph *graph, const Adapter *adapter) {
    return parameter_slice_rows(&graph->parameters.items[adapter->a]);
}
