// Builds a model's forward graph. Functions return tensors. After a failure they do nothing and
// return NONE, and builder_finish reports it, so a model file needs no checks between its lines.
#pragma once

#include "graph/graph.h"

typedef struct {
    Graph *graph;
    int32_t module;
    uint32_t dropout_sites, dropout_ops;
    const struct Tuning *tuning; // for the layers in model/, which define it
    int64_t elements;            // in all parameters so far
    Status status;
    Error *error;
} Builder;

Builder builder_start(Graph *graph, Error *error);
Status builder_finish(Builder *builder); // frees the graph on failure

// Opens a child of the current module. The name is relative, and may hold dots: "transformer.h.3".
void builder_enter(Builder *builder, ModuleKind kind, const char *format, ...) PRINTF_LIKE(3);
void builder_leave(Builder *builder);

typedef struct {
    const char *name; // relative to the current module: "weight", "q_proj.weight"
    int64_t rows;     // 0 for a vector
    int64_t columns;
    Initial initial;
    int64_t stack;            // as in Parameter
    const char *const *parts; // likewise
    bool decays;              // though it is a vector
    bool is_filters;          // a convolution's, which are no matrices
    bool is_precise;          // as in Parameter
} ParameterSpec;

int32_t builder_parameter(Builder *builder, ParameterSpec parameter);

// Fuses several parameters end to end into one tensor, under a name of our own.
int32_t builder_parameter_group(Builder *builder, const char *name, const ParameterSpec *parameters,
                                int32_t count);

// Declares a tensor that the host gives to each micro-batch. The name must outlive the graph.
int32_t builder_input(Builder *builder, const char *name, TensorShape shape);

// Declares an op's output as one of the graph's, which a plan may ask for by this name. A plan
// leaves out the ops that its output does not depend on. The name must outlive the graph.
void builder_output(Builder *builder, const char *name, int32_t tensor);

// Appends an op of graph/op.h, and refuses inputs that the op table does not allow. Absent inputs
// are NONE. It sets `dropout_site`, makes the outputs that the op always has, and gives the first.
int32_t builder_op(Builder *builder, OpKind kind, OpAttributes attributes, const int32_t *inputs,
                   int32_t input_count);
int32_t builder_result(Builder *builder, int32_t slot); // any output of the latest op

#define BUILD_OP(builder, kind, attributes, ...)                                                   \
    builder_op(builder, kind, attributes, (const int32_t[]){__VA_ARGS__},                          \
               (int32_t)(sizeof((const int32_t[]){__VA_ARGS__}) / sizeof(int32_t)))

// Records the adapter whose A and B are the latest two parameters; those fields are filled in here.
void builder_adapter(Builder *builder, Adapter adapter);

// Adds to Graph.carried. The prefix is relative to the current module.
void builder_carry(Builder *builder, const char *prefix);

int64_t builder_width(const Builder *builder, int32_t tensor); // 0 for NONE
