// What each opcode must find, and what it leaves. Every expectation comes from the graph and the
// units' layout, never from what the planner says that a buffer holds.
#include "base/exact_sum.h"
#include "graph/step.h"
#include "plan/verify/walk.h"

#include <inttypes.h>

Status locate_sized(const Walk *walk, Operand operand, int64_t bytes, const char *what,
                    Place *place) {
    *place = (Place){0};
    if (operand.bytes != bytes)
        return walk_refuse(walk, "has %" PRId64 " bytes for %s, not %" PRId64, operand.bytes, what,
                           bytes);
    if (bytes)
        *place = walk_locate(walk, operand);
    return STATUS_OK;
}

// Reads one of the step's small buffers.
static Status read_fixture(Walk *walk, Operand operand, size_t size, Value expected) {
    Place place;
    TRY(locate_sized(walk, operand, (int64_t)size, "a sum or setting", &place));
    return walk_read(walk, place, value_at(expected, place, 0));
}

static Status read_sum(Walk *walk, Operand operand, Value expected) {
    size_t count = expected.kind == VALUE_LOSS ? LOSS_SUM_COUNT : 1;
    return read_fixture(walk, operand, count * sizeof(ExactSum), expected);
}

static Status advance_sum(Walk *walk, Operand operand, Value before, Value after) {
    TRY(read_sum(walk, operand, before));
    Place place = walk_locate(walk, operand);
    return walk_write(walk, place, value_at(after, place, 0));
}

static Value step_value(const Walk *walk, ValueKind kind, int64_t terms, bool joined) {
    return (Value){.kind = kind, .version = walk->step, .terms = {0, terms}, .joined = joined};
}

Status read_settings(Walk *walk) {
    return read_fixture(walk, walk->plan->settings, sizeof(StepSettings),
                        step_value(walk, VALUE_SETTINGS, 0, false));
}

static Status locate_tensor(const Walk *walk, Operand operand, int32_t index, Place *place) {
    if (index == NONE)
        return locate_sized(walk, operand, 0, "an absent operand", place);
    const Tensor *tensor = &walk_graph(walk)->tensors.items[index];
    return locate_sized(walk, operand, plan_tensor_bytes(walk->plan, tensor), tensor->name, place);
}

static Status read_input(Walk *walk, Operand operand, int32_t index) {
    Place place;
    TRY(locate_tensor(walk, operand, index, &place));
    if (index == NONE)
        return STATUS_OK;
    int32_t parameter_group = graph_parameter_group_of(walk_graph(walk), index);
    if (parameter_group == NONE)
        return walk_read(walk, place, value_at(walk_tensor(walk, index), place, 0));
    ParameterGroupPlace where = walk->plan->places[parameter_group];
    return walk_read(walk, place,
                     value_at(walk_state(walk, where.unit, STATE_WEIGHTS), place,
                              where.offset * plan_state_size(walk->plan, STATE_WEIGHTS)));
}

static Status write_output(Walk *walk, const Instruction *instruction, int32_t slot) {
    const Graph *graph = walk_graph(walk);
    int32_t index = graph->ops.items[instruction->op].outputs[slot];
    Place place;
    TRY(locate_tensor(walk, instruction->writes[slot], index, &place));
    if (index == NONE)
        return STATUS_OK;
    const Tensor *tensor = &graph->tensors.items[index];
    if (tensor->role == TENSOR_PARAMETER_GRADIENT)
        return add_term(walk, tensor->parameter_group,
                        walk->term_numbers[instruction->op * OP_MAX_OUTPUTS + slot], place,
                        instruction->accumulate[slot]);
    if (instruction->accumulate[slot])
        return walk_refuse(walk, "would add to %s, which is written once", tensor->name);
    if (tensor->role == TENSOR_STATE) {
        Value before = value_at(walk_tensor(walk, index), place, 0);
        before.version--;
        TRY(walk_read(walk, place, before));
    }
    if (tensor->shape.type == ELEMENT_SUM)
        return advance_sum(walk, instruction->writes[slot],
                           step_value(walk, VALUE_LOSS, walk->micro_batch, false),
                           step_value(walk, VALUE_LOSS, walk->micro_batch + 1, false));
    return walk_write(walk, place, value_at(walk_tensor(walk, index), place, 0));
}

static Status check_op(Walk *walk, const Instruction *instruction) {
    const Plan *plan = walk->plan;
    const PlanOptions *options = &plan->options;
    const Graph *graph = walk_graph(walk);
    const Op *op = &graph->ops.items[instruction->op];
    if (instruction->dropout_site != op->attributes.dropout_site)
        return walk_refuse(walk, "uses dropout key %u, but %s is defined with key %u",
                           instruction->dropout_site,
                           graph->tensors.items[graph->ops.items[op->origin].outputs[0]].name,
                           op->attributes.dropout_site);
    if (instruction->workspace.bytes <
        plan->target.workspace_bytes(&plan->target, op->kind, &op->attributes, options->precision,
                                     options->micro_batch, options->length))
        return walk_refuse(walk, "has too small a workspace");
    TRY(read_settings(walk));
    TRY(read_input(walk, plan->batch, graph->batch));
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++)
        TRY(read_input(walk, instruction->reads[slot], op->inputs[slot]));
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++)
        TRY(write_output(walk, instruction, slot));
    return STATUS_OK;
}

// All ranks run this instruction, so the others' shards are as old as ours.
static Status check_gather(Walk *walk, const Instruction *instruction, const Unit *unit) {
    int64_t size = plan_state_size(walk->plan, STATE_WEIGHTS);
    Place shard;
    Place whole;
    TRY(locate_sized(walk, instruction->reads[0], unit->shard_elements * size, unit->name, &shard));
    TRY(locate_sized(walk, instruction->writes[0], unit->elements * size, unit->name, &whole));
    Value weights = walk_state(walk, instruction->unit, STATE_WEIGHTS);
    weights.version += walk->program == PROGRAM_UPDATE && !unit->frozen;
    TRY(walk_read(walk, shard, value_at(weights, shard, walk->shard * range_size(shard.bytes))));
    return walk_write(walk, whole, value_at(weights, whole, 0));
}

static Status begin_slice(Walk *walk, const Instruction *instruction, const Unit *unit) {
    Range slice = instruction->slice;
    if (unit->frozen || slice.begin < 0 || slice.begin % UNIT_ALIGNMENT ||
        slice.end <= slice.begin || slice.end > unit->shard_elements)
        return walk_refuse(walk, "works on no proper slice of %s", unit->name);
    return read_settings(walk);
}

static Status read_final_gradient(Walk *walk, const Instruction *instruction, const Unit *unit) {
    TRY(begin_slice(walk, instruction, unit));
    return read_step_gradient(walk, instruction);
}

static Status check_add_squares(Walk *walk, const Instruction *instruction, const Unit *unit) {
    TRY(read_final_gradient(walk, instruction, unit));
    Range counted = range_shift(instruction->slice, walk->squares_before[instruction->unit]);
    return advance_sum(walk, instruction->writes[0],
                       step_value(walk, VALUE_SQUARES, counted.begin, false),
                       step_value(walk, VALUE_SQUARES, counted.end, false));
}

// Replicas hold the same gradient, so squares are joined within a shard group only.
static Status check_join(Walk *walk, const Instruction *instruction) {
    if (instruction->rank_group == GROUP_REPLICAS)
        return walk_refuse(walk, "joins a sum over the replicas");
    bool is_loss = instruction->rank_group == GROUP_WORLD;
    ValueKind kind = is_loss ? VALUE_LOSS : VALUE_SQUARES;
    int64_t terms = is_loss ? walk->micro_batches : walk->squares_before[walk->plan->units.count];
    return advance_sum(walk, instruction->writes[0], step_value(walk, kind, terms, false),
                       step_value(walk, kind, terms, true));
}

static Status check_decide(Walk *walk, const Instruction *instruction) {
    const Plan *plan = walk->plan;
    TRY(read_settings(walk));
    TRY(read_sum(walk, instruction->reads[0],
                 step_value(walk, VALUE_SQUARES, walk->squares_before[plan->units.count],
                            plan->shards > 1)));
    TRY(read_sum(walk, instruction->reads[1],
                 step_value(walk, VALUE_LOSS, walk->micro_batches, plan->options.ranks > 1)));
    Place place;
    TRY(locate_sized(walk, instruction->writes[0], sizeof(Clipping), "the clipping", &place));
    return walk_write(walk, place, value_at(step_value(walk, VALUE_CLIPPING, 0, false), place, 0));
}

static Status read_clipping(Walk *walk, Operand operand) {
    return read_fixture(walk, operand, sizeof(Clipping),
                        step_value(walk, VALUE_CLIPPING, 0, false));
}

// Reads or writes the instruction's slice of a value of this rank's shard.
static Status visit_slice(Walk *walk, Access *access, const Instruction *instruction,
                          Operand operand, int64_t element_size, Value value) {
    const Unit *unit = &walk->plan->units.items[instruction->unit];
    Range elements = range_shift(instruction->slice, walk->shard * unit->shard_elements);
    Place place;
    TRY(locate_sized(walk, operand, range_size(elements) * element_size, unit->name, &place));
    return access(walk, place, value_at(value, place, elements.begin * element_size));
}

// A copy of the master weights is written without being read.
static Status advance_state(Walk *walk, const Instruction *instruction, int32_t slot,
                            StateKind kind) {
    int64_t size = plan_state_size(walk->plan, kind);
    Value value = walk_state(walk, instruction->unit, kind);
    if (kind != STATE_WEIGHTS)
        TRY(visit_slice(walk, walk_read, instruction, instruction->writes[slot], size, value));
    value.version++;
    return visit_slice(walk, walk_write, instruction, instruction->writes[slot], size, value);
}

static Status check_momentum(Walk *walk, const Instruction *instruction, const Unit *unit) {
    if (!unit->muon)
        return walk_refuse(walk, "works on %s, which Muon does not train", unit->name);
    TRY(read_final_gradient(walk, instruction, unit));
    TRY(read_clipping(walk, instruction->reads[1]));
    TRY(advance_state(walk, instruction, MOMENTUM_FIRST_MOMENT, STATE_FIRST_MOMENT));
    return visit_slice(walk, walk_write, instruction, instruction->writes[MOMENTUM_DIRECTION],
                       plan_direction_size(walk->plan),
                       walk_direction(walk, instruction->unit, false));
}

static Status check_update(Walk *walk, const Instruction *instruction, const Unit *unit) {
    const PlanOptions *options = &walk->plan->options;
    bool adam = options->optimizer != OPTIMIZER_SGD && !unit->muon;
    const struct {
        StateKind kind;
        bool present;
    } states[OP_MAX_OUTPUTS] = {
        [UPDATE_MASTER] = {STATE_MASTER, true},
        [UPDATE_FIRST_MOMENT] = {STATE_FIRST_MOMENT, adam},
        [UPDATE_SECOND_MOMENT] = {STATE_SECOND_MOMENT, adam},
        [UPDATE_WEIGHTS] = {STATE_WEIGHTS,
                            plan_state_type(walk->plan, STATE_MASTER) != options->precision},
    };
    if (unit->muon) {
        TRY(begin_slice(walk, instruction, unit));
        TRY(visit_slice(walk, walk_read, instruction, instruction->reads[0],
                        plan_direction_size(walk->plan),
                        walk_direction(walk, instruction->unit, true)));
    } else {
        TRY(read_final_gradient(walk, instruction, unit));
    }
    TRY(read_clipping(walk, instruction->reads[1]));
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
        Place absent;
        TRY(states[slot].present
                ? advance_state(walk, instruction, slot, states[slot].kind)
                : locate_sized(walk, instruction->writes[slot], 0, unit->name, &absent));
    }
    return STATUS_OK;
}

static Status check_copy(Walk *walk, const Instruction *instruction) {
    Place to;
    TRY(locate_sized(walk, instruction->writes[0], instruction->reads[0].bytes, "its copy", &to));
    return walk_copy(walk, walk_locate(walk, instruction->reads[0]), to);
}

Status walk_instruction(Walk *walk, const Instruction *instruction) {
    if (instruction->workspace.bytes)
        TRY(walk_write(walk, walk_locate(walk, instruction->workspace), (Value){0}));
    switch (instruction->opcode) {
    case DO_OP:
        return check_op(walk, instruction);
    case DO_RELEASE:
        return walk_write(walk, walk_locate(walk, instruction->writes[0]),
                          (Value){.kind = VALUE_RELEASED, .id = walk->at});
    case DO_LOAD:
    case DO_STORE:
        return check_copy(walk, instruction);
    case DO_JOIN_SUMS:
        return check_join(walk, instruction);
    case DO_DECIDE_CLIPPING:
        return check_decide(walk, instruction);
    case DO_TO_OWNERS:
    case DO_ORTHOGONALISE:
    case DO_FROM_OWNERS:
        return check_round(walk, instruction);
    default:
        break;
    }
    if (instruction->unit == NONE)
        return walk_refuse(walk, "names no unit");
    const Unit *unit = &walk->plan->units.items[instruction->unit];
    switch (instruction->opcode) {
    case DO_GATHER:
        return check_gather(walk, instruction, unit);
    case DO_REDUCE:
        return check_reduce(walk, instruction, unit);
    case DO_REDUCE_REPLICAS:
        return check_reduce_replicas(walk, instruction, unit);
    case DO_ROUND:
    case DO_WIDEN:
        return check_conversion(walk, instruction, unit);
    case DO_ADD_SQUARES:
        return check_add_squares(walk, instruction, unit);
    case DO_MOMENTUM:
        return check_momentum(walk, instruction, unit);
    default:
        return check_update(walk, instruction, unit);
    }
}
