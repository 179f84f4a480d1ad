// Holds an op's operands to the op table. Kernels take their sizes from the op's attributes, and
// the planner from its tensors, so an op on which the two disagree would reach out of bounds.
#include "graph/graph.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct {
    char text[96];
} ShapeText;

static ShapeText shape_text(TensorShape shape) {
    static const char *const types[] = {"the run's precision", "fp32", "int32", "exact sums"};
    ShapeText words;
    snprintf(words.text, sizeof words.text, "%" PRId64 " elements %s in %s", shape.elements,
             shape.per_token ? "a token" : "in all", types[shape.type]);
    return words;
}

static Status check_operand(const Graph *graph, const Op *op, bool is_input, int32_t slot,
                            Error *error) {
    const OpDescription *description = op_describe(op->kind);
    const OperandRule *rule = is_input ? &description->inputs[slot] : &description->outputs[slot];
    const int32_t *tensors = is_input ? op->inputs : op->outputs;
    const char *side = is_input ? "input" : "output";
    TensorShape wanted = operand_shape(rule, &op->attributes);
    if (wanted.elements < 0 ||
        (wanted.elements == 0 && rule->presence == PRESENT_ALWAYS && rule->size != DIM_KV))
        return FAIL(error, STATUS_FAILED, "its attributes give its %s `%s` no size", side,
                    rule->name);
    if (tensors[slot] == NONE) {
        bool needed = operand_is_required(rule, &op->attributes) ||
                      (rule->presence == PRESENT_WITH_FIRST_OUTPUT && op->outputs[0] != NONE);
        return needed ? FAIL(error, STATUS_FAILED, "its %s `%s` is missing", side, rule->name)
                      : STATUS_OK;
    }
    if (tensors[slot] < 0 || tensors[slot] >= graph->tensors.count)
        return FAIL(error, STATUS_FAILED, "its %s `%s` is no tensor", side, rule->name);
    const Tensor *tensor = &graph->tensors.items[tensors[slot]];
    TensorShape found = tensor->shape;
    if (found.elements != wanted.elements || found.type != wanted.type ||
        found.per_token != wanted.per_token)
        return FAIL(error, STATUS_FAILED, "its %s `%s` must have %s, but %s has %s", side,
                    rule->name, shape_text(wanted).text, tensor->name, shape_text(found).text);
    // A kernel cannot add two terms to one gradient at once.
    for (int32_t other = 0; other < slot; other++) {
        if (tensors[other] == tensors[slot] && tensor->parameter_group != NONE)
            return FAIL(error, STATUS_FAILED, "its %s `%s` repeats the parameter %s", side,
                        rule->name, tensor->name);
    }
    return STATUS_OK;
}

static Status check_side(const Graph *graph, const Op *op, bool is_input, Error *error) {
    const OpDescription *description = op_describe(op->kind);
    const OperandRule *rules = is_input ? description->inputs : description->outputs;
    const int32_t *tensors = is_input ? op->inputs : op->outputs;
    for (int32_t slot = 0; slot < (is_input ? OP_MAX_INPUTS : OP_MAX_OUTPUTS); slot++) {
        if (rules[slot].name)
            TRY(check_operand(graph, op, is_input, slot, error));
        else if (tensors[slot] != NONE)
            return FAIL(error, STATUS_FAILED, "its %s %d is one too many",
                        is_input ? "input" : "output", slot + 1);
    }
    return STATUS_OK;
}

Status graph_blame_op(const Graph *graph, const Op *op, Error *error) {
    const char *module = graph->modules.items[op->module].name;
    error_prefix(error, "the %s op in %s", op_describe(op->kind)->name,
                 *module ? module : "the root module");
    return STATUS_FAILED;
}

static Status check_op(const Graph *graph, const Op *op, Error *error) {
    TRY(check_side(graph, op, true, error));
    TRY(check_side(graph, op, false, error));
    const OpDescription *description = op_describe(op->kind);
    const char *fault = description->find_fault ? description->find_fault(&op->attributes) : NULL;
    return fault ? FAIL(error, STATUS_FAILED, "%s", fault) : STATUS_OK;
}

Status graph_check_op(const Graph *graph, const Op *op, Error *error) {
    return check_op(graph, op, error) == STATUS_OK ? STATUS_OK : graph_blame_op(graph, op, error);
}
