// Derives a plan's two graphs from a model's: one with the backward pass that the op table's
// gradient rules call for, and one without dropout for evaluation.
#include "plan/passes.h"

typedef struct {
    Pool *pool;
    Graph *graph;
    bool *wanted;       // by forward tensor: it depends on a trainable parameter
    int32_t *gradients; // by forward tensor: the sum of its gradient's terms so far, or NONE
} Derivation;

// Shares the model's names, modules, parameters and weights.
static Graph copy_graph(Pool *pool, const Graph *model) {
    Graph copy = *model;
    copy.pool = (Pool){0};
    copy.tensors.items = POOL_NEW(pool, Tensor, model->tensors.capacity);
    copy.ops.items = POOL_NEW(pool, Op, model->ops.capacity);
    if (!copy.tensors.items || !copy.ops.items)
        return (Graph){0};
    memcpy(copy.tensors.items, model->tensors.items, (size_t)model->tensors.count * sizeof(Tensor));
    memcpy(copy.ops.items, model->ops.items, (size_t)model->ops.count * sizeof(Op));
    return copy;
}

static void find_wanted(Derivation *derivation) {
    const Graph *graph = derivation->graph;
    for (int32_t i = 0; i < graph->parameter_groups.count; i++)
        derivation->wanted[graph->parameter_groups.items[i].tensor] =
            !graph->parameter_groups.items[i].frozen;
    for (const Op *op = graph->ops.items; op < graph->ops.items + graph->forward_count; op++) {
        bool wanted = false;
        for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++)
            wanted |= op->inputs[slot] != NONE && derivation->wanted[op->inputs[slot]];
        for (int32_t slot = 0; slot < op_describe(op->kind)->output_count; slot++)
            derivation->wanted[op->outputs[slot]] = wanted;
    }
}

// A tensor for one more term of `of`'s gradient, or NONE if nothing needs that gradient.
static int32_t new_term(Derivation *derivation, int32_t of) {
    if (of == NONE || !derivation->wanted[of])
        return NONE;
    Graph *graph = derivation->graph;
    Tensor term = graph->tensors.items[of];
    if (term.role == TENSOR_PARAMETER) {
        if (derivation->gradients[of] != NONE)
            return derivation->gradients[of];
        term.role = TENSOR_PARAMETER_GRADIENT;
    }
    term.name = pool_format(derivation->pool, "d(%s)", term.name);
    return ARRAY_PUSH(derivation->pool, &graph->tensors, term) ? graph->tensors.count - 1 : NONE;
}

static Op new_backward_op(const Op *forward, OpKind kind) {
    Op op = *forward;
    op.kind = kind;
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++)
        op.inputs[slot] = NONE;
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++)
        op.outputs[slot] = NONE;
    return op;
}

// Kernels add up a parameter's terms themselves. An activation's need an op.
static void add_term(Derivation *derivation, const Op *forward, int32_t of, int32_t term) {
    if (term == NONE)
        return;
    Graph *graph = derivation->graph;
    Tensor tensor = graph->tensors.items[of];
    if (tensor.role == TENSOR_ACTIVATION && derivation->gradients[of] != NONE) {
        Op add = new_backward_op(forward, OP_ADD);
        add.attributes = (OpAttributes){.width = tensor.shape.width,
                                        .out_width = tensor.shape.width,
                                        .fp32 = tensor.shape.fp32,
                                        .scale = 1};
        add.inputs[0] = derivation->gradients[of];
        add.inputs[1] = term;
        term = add.outputs[0] = new_term(derivation, of);
        ARRAY_PUSH(derivation->pool, &graph->ops, add);
    }
    derivation->gradients[of] = term;
}

static int32_t find_source(const Derivation *derivation, const Op *forward, OperandSource source) {
    switch (source.place) {
    case FROM_INPUT:
        return forward->inputs[source.slot];
    case FROM_OUTPUT:
        return forward->outputs[source.slot];
    case FROM_OUTPUT_GRADIENT:
        return derivation->gradients[forward->outputs[source.slot]];
    default:
        return NONE;
    }
}

static void apply_rule(Derivation *derivation, const Op *forward, const BackwardRule *rule) {
    Op op = new_backward_op(forward, rule->kind);
    bool any = false;
    for (int32_t slot = 0; slot < rule->output_count; slot++) {
        op.outputs[slot] = new_term(derivation, forward->inputs[rule->outputs[slot]]);
        any |= op.outputs[slot] != NONE;
    }
    if (!any)
        return;
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
        if (!rule->inputs[slot].for_first_output || op.outputs[0] != NONE)
            op.inputs[slot] = find_source(derivation, forward, rule->inputs[slot]);
    }
    ARRAY_PUSH(derivation->pool, &derivation->graph->ops, op);
    for (int32_t slot = 0; slot < rule->output_count; slot++)
        add_term(derivation, forward, forward->inputs[rule->outputs[slot]], op.outputs[slot]);
}

static Status differentiate_op(Derivation *derivation, int32_t index, Error *error) {
    Graph *graph = derivation->graph;
    const Op forward = graph->ops.items[index]; // a copy, as the array grows
    const OpDescription *description = op_describe(forward.kind);
    if (!derivation->wanted[forward.outputs[0]])
        return STATUS_OK;
    if (description->ends_graph) {
        for (int32_t slot = 0; slot + 1 < OP_MAX_OUTPUTS; slot++) {
            int32_t term = new_term(derivation, forward.inputs[slot]);
            graph->ops.items[index].outputs[slot + 1] = term;
            add_term(derivation, &forward, forward.inputs[slot], term);
        }
        return POOL_STATUS(derivation->pool, error);
    }
    int32_t incoming = derivation->gradients[forward.outputs[0]];
    if (incoming == NONE)
        return FAIL(error, STATUS_FAILED, "the model's loss does not depend on %s",
                    graph->tensors.items[forward.outputs[0]].name);
    for (int32_t i = 0; i < OP_MAX_BACKWARD; i++)
        apply_rule(derivation, &forward, &description->backward[i]);
    if (description->passes_gradient && forward.inputs[0] != NONE &&
        derivation->wanted[forward.inputs[0]])
        add_term(derivation, &forward, forward.inputs[0], incoming);
    return POOL_STATUS(derivation->pool, error);
}

static void end_in_logits(Graph *graph) {
    Op *head = &graph->ops.items[graph->forward_count - 1];
    head->kind = OP_HEAD_LOGITS;
    graph->tensors.items[head->outputs[0]] =
        (Tensor){"logits", TENSOR_LOGITS, {head->attributes.vocabulary, true}, NONE};
}

Status add_backward_pass(Plan *plan, const Graph *model, Error *error) {
    plan->evaluation = copy_graph(&plan->pool, model);
    for (int32_t i = 0; i < plan->evaluation.ops.count; i++)
        plan->evaluation.ops.items[i].attributes.dropout = 0;
    if (plan->options.predicts && plan->evaluation.ops.count > 0)
        end_in_logits(&plan->evaluation);
    if (!plan->options.training)
        return STATUS_OK;
    if (graph_parameter_count(model, true) == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "every parameter is frozen: there is nothing to train");

    plan->training = copy_graph(&plan->pool, model);
    Derivation derivation = {&plan->pool, &plan->training,
                             POOL_NEW(&plan->pool, bool, model->tensors.count),
                             POOL_NEW(&plan->pool, int32_t, model->tensors.count)};
    TRY(POOL_STATUS(&plan->pool, error));
    for (int32_t i = 0; i < model->tensors.count; i++)
        derivation.gradients[i] = NONE;
    find_wanted(&derivation);
    for (int32_t index = model->forward_count - 1; index >= 0; index--)
        TRY(differentiate_op(&derivation, index, error));
    return STATUS_OK;
}
