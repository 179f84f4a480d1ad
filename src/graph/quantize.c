// Turns a finished graph's frozen matrices into NF4.
#include "graph/graph.h"

// Lists the outputs of each of a group's parameters, which lie in the order of their numbers.
static Status list_parts(const Graph *graph, int32_t group, OpAttributes *attributes,
                         Error *error) {
    int32_t count = 0;
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        if (parameter->parameter_group != group)
            continue;
        if (count == (attributes->inputs_first ? 1 : NF4_MOST_PARTS))
            return FAIL(error, STATUS_FAILED, "%s is fused with too many others to be quantised",
                        parameter->name);
        attributes->nf4_rows[count++] = (int32_t)(parameter_elements(parameter) /
                                                  parameter_slices(parameter) / attributes->width);
    }
    return STATUS_OK;
}

static bool is_in_adapter(const Graph *graph, int32_t group) {
    const Parameter *parameter = graph->parameters.items;
    while (parameter->parameter_group != group)
        parameter++;
    return parameter->in_adapter;
}

Status graph_quantize(Graph *graph, Error *error) {
    for (Op *op = graph->ops.items; op < graph->ops.items + graph->ops.count; op++) {
        if (op->kind != OP_LINEAR || op->attributes.fp32)
            continue;
        int32_t index = graph_parameter_group_of(graph, op->inputs[1]);
        ParameterGroup *group = &graph->parameter_groups.items[index];
        if (!group->frozen || graph_block_of_matrices(graph, index) == NONE ||
            is_in_adapter(graph, index))
            continue;
        TRY(list_parts(graph, index, &op->attributes, error));
        group->quantized = true;
        if (op->attributes.inputs_first && !op->attributes.experts) {
            group->transposed = true;
            group->columns = op->attributes.width;
            op->attributes.inputs_first = false;
        }
        graph->tensors.items[group->tensor].shape =
            operand_shape(&op_describe(OP_LINEAR)->inputs[1], &op->attributes);
    }
    for (int32_t i = 0; i < graph->ops.count; i++) // another op may read such a matrix too
        TRY(graph_check_op(graph, &graph->ops.items[i], error));
    return STATUS_OK;
}

int64_t graph_quantized_count(const Graph *graph) {
    int64_t count = 0;
    for (int32_t i = 0; i < graph->parameter_groups.count; i++)
        if (graph->parameter_groups.items[i].quantized)
            count += graph->parameter_groups.items[i].elements;
    return count;
}
