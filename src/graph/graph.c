// Answers questions about a finished graph.
#include "graph/graph.h"

#include "base/hash.h"

#include <xxhash.h>

void graph_free(Graph *graph) {
    pool_free(&graph->pool);
    *graph = (Graph){0};
}

int64_t graph_parameter_count(const Graph *graph, bool trainable_only) {
    int64_t count = 0;
    for (int32_t i = 0; i < graph->parameter_groups.count; i++) {
        const ParameterGroup *parameter_group = &graph->parameter_groups.items[i];
        if (!trainable_only || !parameter_group->frozen)
            count += parameter_group->elements;
    }
    return count;
}

int32_t graph_block_count(const Graph *graph) {
    int32_t count = 0;
    for (int32_t i = 0; i < graph->modules.count; i++)
        count += graph->modules.items[i].kind == MODULE_BLOCK;
    return count;
}

int32_t graph_block_of_matrices(const Graph *graph, int32_t parameter_group) {
    const ParameterGroup *group = &graph->parameter_groups.items[parameter_group];
    int32_t module = group->columns > 0 ? group->module : NONE;
    while (module != NONE && graph->modules.items[module].kind != MODULE_BLOCK)
        module = graph->modules.items[module].parent;
    return module;
}

const Op *graph_first_op(const Graph *graph, OpKind kind) {
    for (int32_t i = 0; i < graph->ops.count; i++)
        if (graph->ops.items[i].kind == kind)
            return &graph->ops.items[i];
    return NULL;
}

int32_t graph_find(const Graph *graph, TensorRole role, const char *name) {
    for (int32_t i = 0; i < graph->tensors.count; i++) {
        const Tensor *tensor = &graph->tensors.items[i];
        if (tensor->role == role && strcmp(tensor->name, name) == 0)
            return i;
    }
    return NONE;
}

double graph_op_flops(const Op *op, int64_t length) {
    const OpDescription *description = op_describe(op->kind);
    if (!description->flops)
        return 0;
    int32_t matmuls = op->outputs[0] != NONE || op->kind == OP_HEAD_VALUES_BACKWARD;
    for (int32_t slot = 0; op_is_chunked_head(op->kind) && slot < OP_MAX_OUTPUTS; slot++) {
        OperandSize size = description->outputs[slot].size;
        matmuls += op->outputs[slot] != NONE && (size == DIM_WIDTH || size == DIM_TABLE);
    }
    return description->flops(&op->attributes, length) * matmuls;
}

// Each of these counts only in an op that sets it, so that adding one changes no stored hash.
static uint64_t hash_rare_attributes(const OpAttributes *a, uint64_t hash) {
    const Rope *rope = &a->rope;
    const double values[] = {
        a->adds_one,        a->cap,          rope->kind,         rope->unrotated,
        rope->still_pairs,  rope->amplitude, rope->query_growth, rope->interleaved,
        op_is_quantized(a), a->experts,      a->choices,         a->copies,
        a->value_size,      a->renormalises};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++)
        if (values[i] != 0)
            hash = XXH3_64bits_withSeed(&values[i], sizeof *values, hash + i);
    if (a->chosen_count > 0)
        hash = XXH3_64bits_withSeed(a->chosen_ids, (size_t)a->chosen_count * sizeof(int32_t), hash);
    size_t divisors = rope->divisors ? 2 * (size_t)op_rope_pairs(a) : 0;
    return divisors ? XXH3_64bits_withSeed(rope->divisors, divisors * sizeof(float), hash) : hash;
}

// Attributes are listed, because a struct's padding would make its bytes differ. The padding token
// is left out: it changes only a gradient, and a run may have taken it from a tokenizer. The inputs
// imply `separate_qkv` and `scores`, only devices set `first_token` and `expert`, and only the
// planner `total_width` and `sequences`.
static uint64_t hash_op(const Op *op, uint64_t hash) {
    const OpAttributes *a = &op->attributes;
    _Static_assert(sizeof *a == 224, "list the new attribute in hash_rare_attributes");
    // Stored hashes have 0 for a gate of SiLU.
    unsigned activation = op->kind == OP_GLU ? ACTIVATION_SILU - a->activation : a->activation;
    // clang-format off
    double values[] = {
        op->kind, (double)a->width, (double)a->out_width, (double)a->vocabulary,
        (double)a->positions, a->inputs_first,
        a->fp32, a->norm, a->epsilon, activation, a->heads, a->kv_heads, a->head_size, a->window,
        a->rope.theta, a->rope.factor, a->rope.low, a->rope.high,
        a->rope.original_length, a->scale, (double)a->column, a->dropout, a->dropout_site};
    // clang-format on
    size_t inputs = OP_MAX_INPUTS;
    while (inputs > 5 && op->inputs[inputs - 1] == NONE) // stored hashes cover five slots
        inputs--;
    hash = XXH3_64bits_withSeed(op->inputs, inputs * sizeof *op->inputs, hash);
    return XXH3_64bits_withSeed(values, sizeof values, hash_rare_attributes(a, hash));
}

uint64_t graph_hash(const Graph *graph) {
    uint64_t hash = 0;
    for (int32_t i = 0; i < graph->ops.count; i++) {
        OpKind kind = graph->ops.items[i].kind;
        if (kind != OP_HEAD_LOGITS && kind != OP_HEAD_VALUES)
            hash = hash_op(&graph->ops.items[i], hash);
    }
    for (int32_t i = 0; i < graph->parameters.count; i++)
        hash = hash_text(graph->parameters.items[i].name, hash);
    return hash;
}
