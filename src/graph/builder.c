// Appends modules, parameters and ops to a graph, and keeps their sizes within bounds.
#include "graph/builder.h"

#include "base/size.h"
#include "graph/step.h"

#include <stdarg.h>
#include <stdio.h>

// These are far above any real model, and low enough that the planner's sizes fit in 64 bits.
static const int64_t MAX_ELEMENTS = (int64_t)1 << 46;
static const int64_t MAX_WIDTH = (int64_t)1 << 24;

static bool has_failed(Builder *builder) {
    if (builder->status == STATUS_OK)
        builder->status = POOL_STATUS(&builder->graph->pool, builder->error);
    return builder->status != STATUS_OK;
}

static bool has_size(Builder *builder, const char *name, int64_t elements) {
    if (!has_failed(builder) && elements < 1)
        builder->status = FAIL(builder->error, STATUS_FAILED, "%s has no size", name);
    return !has_failed(builder);
}

static const char *full_name(Builder *builder, const char *name) {
    const char *module = builder->graph->modules.items[builder->module].name;
    return pool_format(&builder->graph->pool, "%s%s%s", module, *module ? "." : "", name);
}

static int32_t add_tensor(Builder *builder, Tensor tensor) {
    Graph *graph = builder->graph;
    return ARRAY_PUSH(&graph->pool, &graph->tensors, tensor) ? graph->tensors.count - 1 : NONE;
}

Builder builder_start(Graph *graph, Error *error) {
    *graph = (Graph){0};
    ARRAY_PUSH(&graph->pool, &graph->modules, (Module){.name = "", .parent = NONE});
    return (Builder){.graph = graph, .error = error};
}

Status builder_finish(Builder *builder) {
    Graph *graph = builder->graph;
    // The batch comes last, because the other tensors' numbers are part of graph_hash.
    TensorShape slot = {sizeof(Slot) / sizeof(int32_t), ELEMENT_INT32, true};
    graph->batch = builder_input(builder, "batch", slot);
    if (has_failed(builder)) {
        graph_free(graph);
        return builder->status;
    }
    graph->forward_count = graph->ops.count;
    graph->modules.items[0].end_op = graph->ops.count;
    return STATUS_OK;
}

void builder_enter(Builder *builder, ModuleKind kind, const char *format, ...) {
    if (has_failed(builder))
        return;
    char name[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    Graph *graph = builder->graph;
    Module module = {full_name(builder, name), kind, builder->module, graph->ops.count, 0};
    if (ARRAY_PUSH(&graph->pool, &graph->modules, module))
        builder->module = graph->modules.count - 1;
}

void builder_leave(Builder *builder) {
    if (has_failed(builder))
        return;
    Module *module = &builder->graph->modules.items[builder->module];
    module->end_op = builder->graph->ops.count;
    builder->module = module->parent;
}

int32_t builder_parameter(Builder *builder, ParameterSpec parameter) {
    return builder_parameter_group(builder, parameter.name, &parameter, 1);
}

int32_t builder_parameter_group(Builder *builder, const char *name, const ParameterSpec *parameters,
                                int32_t count) {
    if (has_failed(builder))
        return NONE;
    Graph *graph = builder->graph;
    int32_t index = graph->parameter_groups.count;
    ParameterGroup parameter_group = {.name = full_name(builder, name), .module = builder->module};
    for (const ParameterSpec *spec = parameters; spec < parameters + count; spec++) {
        Parameter parameter = {.name = full_name(builder, spec->name),
                               .rows = spec->rows,
                               .columns = spec->columns,
                               .stack = spec->stack,
                               .parts = spec->parts,
                               .initial = spec->initial,
                               .parameter_group = index,
                               .offset = parameter_group.elements,
                               .is_precise = spec->is_precise};
        if (!has_size(builder, parameter.name, parameter.rows < 0 ? 0 : parameter.columns))
            return NONE;
        if (size_max(parameter.rows, parameter.columns) > MAX_WIDTH ||
            parameter_elements(&parameter) > MAX_ELEMENTS - builder->elements) {
            builder->status =
                FAIL(builder->error, STATUS_BAD_INPUT,
                     "%s is too large: a model may have 2^24 rows or columns in a weight, and 2^46 "
                     "parameters in all",
                     parameter.name);
            return NONE;
        }
        builder->elements += parameter_elements(&parameter);
        parameter_group.elements += parameter_elements(&parameter);
        parameter_group.columns = parameter.rows > 0 && !spec->is_filters ? parameter.columns : 0;
        parameter_group.decays = parameter.rows > 0 || spec->decays;
        ARRAY_PUSH(&graph->pool, &graph->parameters, parameter);
    }
    TensorShape shape = {parameter_group.elements, ELEMENT_RUN, false};
    parameter_group.tensor =
        add_tensor(builder, (Tensor){parameter_group.name, TENSOR_PARAMETER, shape, index});
    ARRAY_PUSH(&graph->pool, &graph->parameter_groups, parameter_group);
    return has_failed(builder) ? NONE : parameter_group.tensor;
}

int32_t builder_input(Builder *builder, const char *name, TensorShape shape) {
    if (!has_size(builder, name, shape.elements))
        return NONE;
    return add_tensor(builder, (Tensor){name, TENSOR_INPUT, shape, NONE});
}

void builder_output(Builder *builder, const char *name, int32_t tensor) {
    if (has_failed(builder))
        return;
    Tensor *output = tensor == NONE ? NULL : &builder->graph->tensors.items[tensor];
    if (output && output->role == TENSOR_ACTIVATION &&
        graph_find(builder->graph, TENSOR_OUTPUT, name) == NONE)
        *output = (Tensor){name, TENSOR_OUTPUT, output->shape, NONE};
    else
        builder->status = FAIL(builder->error, STATUS_FAILED,
                               "the output `%s` must be an op's, and be declared once", name);
}

static int32_t add_output(Builder *builder, const OperandRule *rule,
                          const OpAttributes *attributes) {
    TensorRole role = operand_is_state(rule->form) ? TENSOR_STATE
                      : rule->is_report            ? TENSOR_OUTPUT
                                                   : TENSOR_ACTIVATION;
    return add_tensor(builder, (Tensor){full_name(builder, rule->name), role,
                                        operand_shape(rule, attributes), NONE});
}

int32_t builder_op(Builder *builder, OpKind kind, OpAttributes attributes, const int32_t *inputs,
                   int32_t input_count) {
    if (has_failed(builder))
        return NONE;
    Graph *graph = builder->graph;
    const OpDescription *description = op_describe(kind);
    if (kind == OP_NORM || kind == OP_RESIDUAL || kind == OP_ATTENTION)
        attributes.dropout_site = builder->dropout_sites++;
    if (kind == OP_DROPOUT)
        attributes.dropout_site = LAST_DROPOUT_SITE - builder->dropout_ops++ % LAST_DROPOUT_SITE;
    Op op = {kind, attributes, builder->module, graph->ops.count, {0}, {0}};
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++)
        op.inputs[slot] = slot < input_count ? inputs[slot] : NONE;
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
        const OperandRule *rule = &description->outputs[slot];
        op.outputs[slot] = NONE;
        if (operand_is_required(rule, &attributes))
            op.outputs[slot] = add_output(builder, rule, &attributes);
        else if (operand_is_state(rule->form)) // generation finds it after the first output
            add_tensor(builder, (Tensor){full_name(builder, rule->name), .parameter_group = NONE});
    }
    ARRAY_PUSH(&graph->pool, &graph->ops, op);
    if (!has_failed(builder))
        builder->status = graph_check_op(graph, &op, builder->error);
    if (!has_failed(builder) && input_count > OP_MAX_INPUTS) {
        error_write(builder->error, "its input %d is one too many", OP_MAX_INPUTS + 1);
        builder->status = graph_blame_op(graph, &op, builder->error);
    }
    return builder_result(builder, 0);
}

int32_t builder_result(Builder *builder, int32_t slot) {
    const Graph *graph = builder->graph;
    return has_failed(builder) ? NONE : graph->ops.items[graph->ops.count - 1].outputs[slot];
}

void builder_adapter(Builder *builder, Adapter adapter) {
    if (has_failed(builder))
        return;
    Graph *graph = builder->graph;
    adapter.a = graph->parameters.count - 2;
    adapter.b = graph->parameters.count - 1;
    graph->parameters.items[adapter.a].in_adapter = graph->parameters.items[adapter.b].in_adapter =
        true;
    ARRAY_PUSH(&graph->pool, &graph->adapters, adapter);
}

void builder_carry(Builder *builder, const char *prefix) {
    if (!has_failed(builder))
        ARRAY_PUSH(&builder->graph->pool, &builder->graph->carried, full_name(builder, prefix));
}

int64_t builder_width(const Builder *builder, int32_t tensor) {
    return tensor == NONE ? 0 : builder->graph->tensors.items[tensor].shape.elements;
}
