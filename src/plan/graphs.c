// Derives each program's graph from the model's: the ops that one output depends on, with
// additions folded into matmuls, a backward pass for training, no dropout for evaluation, and a
// KV cache for generation.
#include "plan/passes.h"

// Where a linear op's output is only added to another tensor, as an adapter's is, the matmul adds
// it. The addition is left without an output.
static void fold_additions(const Graph *model, Op *ops, int32_t *readers) {
    for (const Op *op = ops; op < ops + model->ops.count; op++) {
        for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
            if (op->inputs[slot] != NONE)
                readers[op->inputs[slot]]++;
        }
    }
    for (int32_t i = 0; i + 1 < model->ops.count; i++) {
        Op *linear = &ops[i], *add = &ops[i + 1];
        int32_t product = linear->outputs[0];
        if (linear->kind != OP_LINEAR || linear->inputs[2] != NONE || add->kind != OP_ADD ||
            add->inputs[0] == NONE || add->inputs[1] != product || readers[product] > 1 ||
            model->tensors.items[product].role == TENSOR_OUTPUT)
            continue;
        linear->attributes.total_width = add->attributes.width;
        linear->attributes.column = add->attributes.column;
        linear->attributes.scale = add->attributes.scale;
        linear->inputs[3] = add->inputs[0];
        linear->outputs[0] = add->outputs[0];
        add->outputs[0] = NONE;
    }
}

static void mark_reports(const Graph *model, bool *tensors) {
    for (const Op *op = model->ops.items; op < model->ops.items + model->ops.count; op++) {
        for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
            if (op_describe(op->kind)->outputs[slot].is_report)
                tensors[op->outputs[slot]] = true;
        }
    }
}

// Marks the ops that the marked tensors depend on, and their inputs.
static void find_needed(const Op *all, int32_t count, bool *tensors, bool *ops) {
    for (int32_t index = count - 1; index >= 0; index--) {
        const Op *op = &all[index];
        for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++)
            ops[index] |= op->outputs[slot] != NONE && tensors[op->outputs[slot]];
        for (int32_t slot = 0; ops[index] && slot < OP_MAX_INPUTS; slot++) {
            if (op->inputs[slot] != NONE)
                tensors[op->inputs[slot]] = true;
        }
    }
}

// Gives the part of the model that computes one output, and for training the reports. It borrows
// the names and the parameters.
static Status select_output(Plan *plan, const char *name, bool training, Graph **part,
                            Error *error) {
    const Graph *model = &plan->model;
    int32_t output = graph_find(model, TENSOR_OUTPUT, name);
    if (output == NONE)
        return FAIL(error, STATUS_FAILED, "the model has no output named `%s`", name);
    Pool *pool = &plan->pool;
    Graph *graph = *part = POOL_NEW(pool, Graph, 1);
    Tensor *tensors = POOL_NEW(pool, Tensor, model->tensors.capacity);
    Op *ops = POOL_NEW(pool, Op, model->ops.capacity);
    Module *modules = POOL_NEW(pool, Module, model->modules.capacity);
    bool *needed_tensors = POOL_NEW(pool, bool, model->tensors.count);
    bool *needed_ops = POOL_NEW(pool, bool, model->ops.count);
    int32_t *kept_before = POOL_NEW(pool, int32_t, model->ops.count + 1); // by the model's op
    int32_t *readers = POOL_NEW(pool, int32_t, model->tensors.count);
    TRY(POOL_STATUS(pool, error));

    needed_tensors[output] = true;
    if (training)
        mark_reports(model, needed_tensors);
    for (int32_t i = 0; i < model->tensors.count; i++) {
        tensors[i] = model->tensors.items[i];
        if (tensors[i].role == TENSOR_OUTPUT && !needed_tensors[i])
            tensors[i].role = TENSOR_ACTIVATION;
    }
    memcpy(ops, model->ops.items, (size_t)model->ops.count * sizeof *ops);
    fold_additions(model, ops, readers);
    find_needed(ops, model->ops.count, needed_tensors, needed_ops);
    int32_t count = 0;
    for (int32_t i = 0; i < model->ops.count; i++) {
        ops[count] = ops[i];
        ops[count].origin = count;
        kept_before[i + 1] = count += needed_ops[i];
    }
    for (int32_t i = 0; i < model->modules.count; i++) {
        modules[i] = model->modules.items[i];
        modules[i].first_op = kept_before[modules[i].first_op];
        modules[i].end_op = kept_before[modules[i].end_op];
    }
    *graph = *model;
    graph->pool = (Pool){0};
    graph->tensors.items = tensors;
    graph->modules.items = modules;
    graph->ops.items = ops;
    graph->ops.count = graph->forward_count = count;
    return STATUS_OK;
}

// State is the tensor after an op's first output: attention's log_sums, or one that the builder has
// set aside. So the tensors keep their numbers.
static Status add_cache(Plan *plan, Graph *graph, Error *error) {
    for (Op *op = graph->ops.items; op < graph->ops.items + graph->ops.count; op++) {
        op->attributes.sequences = plan->options.sequences;
        if (op->kind == OP_ATTENTION) {
            op->kind = OP_CACHED_ATTENTION;
            op->attributes.positions = plan->options.positions;
        }
        if (operand_is_state(op_describe(op->kind)->outputs[1].form)) {
            op->outputs[1] = op->outputs[0] + 1;
            Tensor *cache = &graph->tensors.items[op->outputs[1]];
            cache->name =
                pool_format(&plan->pool, "%s.cache", graph->modules.items[op->module].name);
            cache->role = TENSOR_STATE;
            TRY(POOL_STATUS(&plan->pool, error));
        }
        for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
            if (op->outputs[slot] != NONE)
                graph->tensors.items[op->outputs[slot]].shape =
                    operand_shape(&op_describe(op->kind)->outputs[slot], &op->attributes);
        }
        TRY(graph_check_op(graph, op, error));
    }
    return STATUS_OK;
}

static Status derive_forward_graph(Plan *plan, ProgramKind kind, Error *error) {
    Graph *graph = NULL;
    TRY(select_output(plan, kind == PROGRAM_EVALUATE ? OUTPUT_LOSS : plan->options.prediction,
                      false, &graph, error));
    for (int32_t i = 0; kind != PROGRAM_REHEARSE && i < graph->ops.count; i++)
        graph->ops.items[i].attributes.dropout = 0;
    plan->programs[kind].graph = graph;
    return plan->options.sequences ? add_cache(plan, graph, error) : STATUS_OK;
}

// A program that stays empty borrows the graph of one that does not.
Status derive_graphs(Plan *plan, Error *error) {
    const char *prediction = plan->options.prediction;
    plan->prediction = prediction ? graph_find(&plan->model, TENSOR_OUTPUT, prediction) : NONE;
    for (ProgramKind kind = PROGRAM_EVALUATE; kind < PROGRAM_KIND_COUNT; kind++)
        if (plan_has_forward_program(plan, kind))
            TRY(derive_forward_graph(plan, kind, error));
    const Graph *other = plan->programs[prediction ? PROGRAM_PREDICT : PROGRAM_EVALUATE].graph;
    if (plan->options.training) {
        Graph *training = NULL;
        TRY(select_output(plan, OUTPUT_LOSS, true, &training, error));
        TRY(add_backward_pass(&plan->pool, training, error));
        other = training;
    }
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++)
        if (!plan->programs[kind].graph)
            plan->programs[kind].graph = other;
    return STATUS_OK;
}
