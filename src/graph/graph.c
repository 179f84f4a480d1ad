// Questions about a graph.
#include "graph/graph.h"

void graph_free(Graph *graph) {
    pool_free(&graph->pool);
    *graph = (Graph){0};
}

int64_t graph_parameter_count(const Graph *graph, bool trainable_only) {
    int64_t count = 0;
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        if (!trainable_only || !parameter->frozen)
            count += parameter->elements;
    }
    return count;
}

int32_t graph_block_count(const Graph *graph) {
    int32_t count = 0;
    for (int32_t i = 0; i < graph->modules.count; i++)
        count += graph->modules.items[i].kind == MODULE_BLOCK;
    return count;
}

double graph_op_flops(const Op *op, int64_t length) {
    const OpDescription *description = op_describe(op->kind);
    if (!description->flops || op->outputs[0] == NONE)
        return 0;
    int32_t outputs = 0;
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++)
        outputs += op->outputs[slot] != NONE;
    return description->flops(&op->attributes, length, outputs);
}
