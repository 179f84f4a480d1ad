// Appends to a graph the backward ops that the op table's gradient rules call for.
#include "plan/passes.h"

typedef struct {
    Pool *pool;
    Graph *graph;
    bool *wanted;       // by forward tensor: it depends on a trainable parameter
    int32_t *gradients; // by forward tensor: the sum of its gradient's terms so far, or NONE
} Derivation;

static bool is_wanted(const Derivation *derivation, int32_t tensor) {
    return tensor != NONE && derivation->wanted[tensor];
}

static void find_wanted(Derivation *derivation) {
    const Graph *graph = derivation->graph;
    for (int32_t i = 0; i < graph->parameter_groups.count; i++)
        derivation->wanted[graph->parameter_groups.items[i].tensor] =
            !graph->parameter_groups.items[i].frozen;
    for (const Op *op = graph->ops.items; op < graph->ops.items + graph->forward_count; op++) {
        bool wanted = false;
        for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++)
            wanted |= is_wanted(derivation, op->inputs[slot]);
        for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
            int32_t output = op->outputs[slot];
            if (output != NONE && graph->tensors.items[output].shape.type != ELEMENT_INT32)
                derivation->wanted[output] = wanted;
        }
    }
}

// Gives a tensor for one more term of `of`'s gradient.
static int32_t new_term(Derivation *derivation, int32_t of) {
    Graph *graph = derivation->graph;
    Tensor term = graph->tensors.items[of];
    if (term.role == TENSOR_PARAMETER) {
        if (derivation->gradients[of] != NONE)
            return derivation->gradients[of];
        term.shape.type = ELEMENT_FP32;
    }
    term.role = term.role == TENSOR_PARAMETER ? TENSOR_PARAMETER_GRADIENT : TENSOR_ACTIVATION;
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
    if (term == NONE || !is_wanted(derivation, of))
        return;
    Graph *graph = derivation->graph;
    Tensor tensor = graph->tensors.items[of];
    if (tensor.role == TENSOR_ACTIVATION && derivation->gradients[of] != NONE) {
        Op add = new_backward_op(forward, OP_ADD);
        add.attributes = (OpAttributes){.width = tensor.shape.elements,
                                        .out_width = tensor.shape.elements,
                                        .fp32 = tensor.shape.type == ELEMENT_FP32,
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
    bool any = false;
    for (int32_t slot = 0; slot < rule->output_count; slot++)
        any |= is_wanted(derivation, forward->inputs[rule->outputs[slot]]);
    if (!any)
        return;
    const OpDescription *description = op_describe(rule->kind);
    Op op = new_backward_op(forward, rule->kind);
    // An output that the kernels always write gets a tensor even if nothing will read it.
    for (int32_t slot = 0; slot < rule->output_count; slot++) {
        int32_t of = forward->inputs[rule->outputs[slot]];
        if (is_wanted(derivation, of) ||
            operand_is_required(&description->outputs[slot], &op.attributes))
            op.outputs[slot] = new_term(derivation, of);
    }
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
        if (description->inputs[slot].presence != PRESENT_WITH_FIRST_OUTPUT ||
            op.outputs[0] != NONE)
            op.inputs[slot] = find_source(derivation, forward, rule->inputs[slot]);
    }
    int32_t first = forward->inputs[rule->outputs[0]];
    if (description->addend.exists) { // it adds its term to the sum so far, which saves an op
        op.inputs[description->addend.input] = derivation->gradients[first];
        derivation->gradients[first] = NONE;
    }
    ARRAY_PUSH(derivation->pool, &derivation->graph->ops, op);
    for (int32_t slot = 0; slot < rule->output_count; slot++)
        add_term(derivation, forward, forward->inputs[rule->outputs[slot]], op.outputs[slot]);
}

// The op that makes the loss gains its inputs' gradients as further outputs.
static void add_gradient_outputs(Derivation *derivation, const Op *forward) {
    for (int32_t slot = 0; slot + 1 < OP_MAX_OUTPUTS; slot++) {
        if (!is_wanted(derivation, forward->inputs[slot]))
            continue;
        int32_t term = new_term(derivation, forward->inputs[slot]);
        derivation->graph->ops.items[forward->origin].outputs[slot + 1] = term;
        add_term(derivation, forward, forward->inputs[slot], term);
    }
}

// Refuses a gradient that the op's rules would drop.
static Status check_differentiable(const Derivation *derivation, const Op *op, Error *error) {
    const OpDescription *description = op_describe(op->kind);
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
        if (op->outputs[slot] == NONE || derivation->gradients[op->outputs[slot]] == NONE ||
            (description->backward[0].output_count &&
             description->outputs[slot].form != OPERAND_SAVED))
            continue;
        error_write(error, "the loss depends on its output `%s`, which has no gradient rule",
                    description->outputs[slot].name);
        return graph_blame_op(derivation->graph, op, error);
    }
    return STATUS_OK;
}

static Status differentiate_op(Derivation *derivation, int32_t index, Error *error) {
    const Op forward = derivation->graph->ops.items[index]; // a copy, as the array grows
    const OpDescription *description = op_describe(forward.kind);
    if (!is_wanted(derivation, forward.outputs[0]))
        return STATUS_OK;
    TRY(check_differentiable(derivation, &forward, error));
    if (description->makes_gradients)
        add_gradient_outputs(derivation, &forward);
    for (int32_t i = 0; i < OP_MAX_BACKWARD; i++)
        apply_rule(derivation, &forward, &description->backward[i]);
    if (description->addend.exists)
        add_term(derivation, &forward, forward.inputs[description->addend.input],
                 derivation->gradients[forward.outputs[0]]);
    return POOL_STATUS(derivation->pool, error);
}

Status add_backward_pass(Pool *pool, Graph *graph, Error *error) {
    if (graph_parameter_count(graph, true) == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "every parameter is frozen: there is nothing to train");
    Derivation derivation = {pool, graph, POOL_NEW(pool, bool, graph->tensors.count),
                             POOL_NEW(pool, int32_t, graph->tensors.count)};
    TRY(POOL_STATUS(pool, error));
    for (int32_t i = 0; i < graph->tensors.count; i++)
        derivation.gradients[i] = NONE;
    find_wanted(&derivation);
    for (int32_t index = graph->forward_count - 1; index >= 0; index--)
        TRY(differentiate_op(&derivation, index, error));
    for (int32_t index = 0; index < graph->ops.count; index++)
        TRY(graph_check_op(graph, &graph->ops.items[index], error));
    for (int32_t i = 0; i < graph->parameter_groups.count; i++) {
        const ParameterGroup *parameter_group = &graph->parameter_groups.items[i];
        if (!parameter_group->frozen && derivation.gradients[parameter_group->tensor] == NONE)
            return FAIL(error, STATUS_FAILED, "the model's loss does not depend on %s",
                        parameter_group->name);
    }
    return STATUS_OK;
}
