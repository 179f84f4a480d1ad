// Holds an op's operands to the op table. Kernels take their sizes from the op's attributes, and
// the planner from its tensors, so an op on which the two disagree would reach out of bounds.
#include "graph/graph.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct {
    char text[96];
} ShapeText;

static ShapeText shape_text(TensorShape shape) {
    static const char *const types[] = {"the run's precision", "fp32", "int32", "exact sums",
                                        "blocks of NF4"};
    ShapeText words;
    snprintf(words.text, sizeof words.text, "%" PRId64 " elements %s in %s", shape.elements,
             shape.per_token ? "a token" : "in all", types[shape.type]);
    return words;
}

// A matrix that is declared the wrong way round has the right size, and scrambled values.
static bool is_transposed(const Graph *graph, const Op *op, OperandSize size, int32_t group) {
    int64_t columns = graph->parameter_groups.items[group].columns;
    bool inputs_first = size == DIM_MATRIX && op->attributes.inputs_first;
    return columns > 0 && (size == DIM_MATRIX || size == DIM_TABLE || size == DIM_POSITION_TABLE) &&
           columns != (inputs_first ? op->attributes.out_width : op->attributes.width);
}

// `rules` and `tensors` are those of one side of the op, "input" or "output".
static Status check_operand(const Graph *graph, const Op *op, const char *side,
                            const OperandRule *rules, const int32_t *tensors, int32_t slot,
                            Error *error) {
    const OperandRule *rule = &rules[slot];
    TensorShape wanted = operand_shape(rule, &op->attributes);
    if (!rule->name ||
        (wanted.elements == 0 && (rule->presence == PRESENT_IF_SIZED || rule->size == DIM_CHOSEN)))
        return tensors[slot] == NONE
                   ? STATUS_OK
                   : FAIL(error, STATUS_FAILED, "its %s %d is one too many", side, slot + 1);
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
    if (operand_is_state(rule->form) != (tensor->role == TENSOR_STATE))
        return FAIL(error, STATUS_FAILED, "its %s `%s` and %s must both be state, or neither", side,
                    rule->name, tensor->name);
    if (tensor->parameter_group == NONE)
        return STATUS_OK;
    if (is_transposed(graph, op, rule->size, tensor->parameter_group))
        return FAIL(error, STATUS_FAILED, "its %s `%s` has rows of the wrong length in %s", side,
                    rule->name, tensor->name);
    // A kernel cannot add two terms to one gradient at once.
    for (int32_t other = 0; other < slot; other++) {
        if (tensors[other] == tensors[slot])
            return FAIL(error, STATUS_FAILED, "its %s `%s` repeats the parameter %s", side,
                        rule->name, tensor->name);
    }
    return STATUS_OK;
}

Status graph_blame_op(const Graph *graph, const Op *op, Error *error) {
    const char *module = graph->modules.items[op->module].name;
    error_prefix(error, "the %s op in %s", op_describe(op->kind)->name,
                 *module ? module : "the root module");
    return STATUS_FAILED;
}

static Status check_chosen(const Op *op, Error *error) {
    const OpAttributes *attributes = &op->attributes;
    const int32_t *ids = attributes->chosen_ids;
    for (int32_t i = 0; i < attributes->chosen_count; i++)
        if (ids[i] <= (i > 0 ? ids[i - 1] : -1) || ids[i] >= attributes->vocabulary)
            return FAIL(error, STATUS_FAILED, "`chosen_ids` must ascend within the vocabulary");
    if (op->kind == OP_EMBED_BACKWARD && attributes->chosen_count > 0 && op->outputs[0] != NONE)
        return FAIL(error, STATUS_FAILED, "a table with chosen rows must be frozen");
    return STATUS_OK;
}

static Status check_op(const Graph *graph, const Op *op, Error *error) {
    const OpDescription *description = op_describe(op->kind);
    if (op->attributes.heads < 0 || op->attributes.kv_heads < 0 || op->attributes.window < 0)
        return FAIL(error, STATUS_FAILED, "`heads`, `kv_heads` and `window` may not be negative");
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++)
        TRY(check_operand(graph, op, "input", description->inputs, op->inputs, slot, error));
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++)
        TRY(check_operand(graph, op, "output", description->outputs, op->outputs, slot, error));
    TRY(check_chosen(op, error));
    const char *fault = description->find_fault ? description->find_fault(&op->attributes) : NULL;
    return fault ? FAIL(error, STATUS_FAILED, "%s", fault) : STATUS_OK;
}

Status graph_check_op(const Graph *graph, const Op *op, Error *error) {
    return check_op(graph, op, error) == STATUS_OK ? STATUS_OK : graph_blame_op(graph, op, error);
}
