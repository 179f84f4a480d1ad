// Checked reads and writes of the verifier's memory, and the words for what went wrong.
#include "plan/verify/walk.h"

#include "base/text.h"
#include "plan/explain.h"

#include <inttypes.h>
#include <stdarg.h>

typedef struct {
    char text[320];
} Words;

Status walk_refuse(const Walk *walk, const char *format, ...) {
    char problem[800];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    const char *program = program_name(walk->program);
    if (walk->at == NONE)
        return FAIL(walk->error, STATUS_FAILED,
                    "the verifier refuses the plan: what follows the %s %s", program, problem);
    char label[200];
    instruction_label(walk->plan, walk->program,
                      &walk->plan->programs[walk->program].items[walk->at], label, sizeof label);
    return FAIL(walk->error, STATUS_FAILED,
                "the verifier refuses the plan: instruction %d of the %s (%s) %s", walk->at,
                program, label, problem);
}

static Words describe(const Walk *walk, const Value *value) {
    static const char *const states[STATE_KIND_COUNT] = {"weights", "master weights", "gradient",
                                                         "first moment", "second moment"};
    const Plan *plan = walk->plan;
    const Graph *graph = walk_graph(walk);
    const char *ranks = value->joined ? "all ranks'" : "this rank's";
    const char *form = value->joined ? "orthogonalised" : "raw";
    Words words = {""};
    char *out = words.text;
    size_t room = sizeof words.text;
    switch (value->kind) {
    case VALUE_NOTHING:
        snprintf(out, room, "nothing of use");
        break;
    case VALUE_RELEASED:
        snprintf(out, room, "memory that instruction %d released", value->id);
        break;
    case VALUE_TENSOR:
        if (value->id < graph->tensors.count &&
            graph->tensors.items[value->id].role == TENSOR_STATE)
            snprintf(out, room, "%s after %d micro-batches", graph->tensors.items[value->id].name,
                     value->version);
        else
            snprintf(out, room, "%s",
                     value->version == walk->micro_batch_number
                         ? graph->tensors.items[value->id].name
                         : "an earlier micro-batch's tensor");
        break;
    case VALUE_STATE:
        snprintf(out, room, "the %s of %s after %d updates", states[value->state],
                 plan->units.items[value->id].name, value->version);
        break;
    case VALUE_TERMS:
        snprintf(out, room, "terms [%" PRId64 ", %" PRId64 ") of the gradient of %s in step %d",
                 value->terms.begin, value->terms.end,
                 graph->parameter_groups.items[value->id].name, value->version);
        break;
    case VALUE_REDUCED:
        snprintf(out, room,
                 "the gradient of %s, already reduced over %s, of micro-batches [%" PRId64
                 ", %" PRId64 ") in step %d",
                 plan->units.items[value->id].name, value->joined ? "all ranks" : "the shard group",
                 value->terms.begin, value->terms.end, value->version);
        break;
    case VALUE_SETTINGS:
        snprintf(out, room, "the step's settings");
        break;
    case VALUE_LOSS:
        snprintf(out, room, "%s loss over %" PRId64 " micro-batches", ranks, value->terms.end);
        break;
    case VALUE_SQUARES:
        snprintf(out, room, "%s sum of %" PRId64 " squares", ranks, value->terms.end);
        break;
    case VALUE_CLIPPING:
        snprintf(out, room, "the clipping of step %d", value->version);
        break;
    case VALUE_DIRECTION:
        snprintf(out, room, "the %s direction of %s in step %d", form,
                 plan->units.items[value->id].name, value->version);
        break;
    case VALUE_MATRICES:
        snprintf(out, room, "the %s matrices of round %d in step %d", form, value->id,
                 value->version);
        break;
    }
    if (value->rounded)
        text_append(out, room, ", in bf16");
    return words;
}

// Describes a value and, if it is a unit's state, names the parameter group at `address`.
static Words describe_at(const Walk *walk, const Value *value, int64_t address) {
    Words words = describe(walk, value);
    if (value->kind != VALUE_STATE)
        return words;
    const Plan *plan = walk->plan;
    const Unit *unit = &plan->units.items[value->id];
    int64_t element = (address - value->origin) / plan_state_size(plan, value->state);
    for (int32_t i = 0; i < unit->parameter_groups.count; i++) {
        Range range = plan_parameter_group_range(plan, unit->parameter_groups.items[i]);
        if (range.begin <= element && element < range.end)
            text_append(words.text, sizeof words.text, " (at %s)",
                        plan->model.parameter_groups.items[unit->parameter_groups.items[i]].name);
    }
    return words;
}

Place walk_locate(const Walk *walk, Operand operand) {
    int64_t begin = plan_operand_offset(walk->plan, operand, walk->shard);
    return (Place){walk->plan->buffers.items[operand.buffer].space, {begin, begin + operand.bytes}};
}

Value walk_peek(const Walk *walk, Place place) {
    return memory_cell_at(&walk->memory, place.space, place.bytes.begin)->value;
}

Value walk_state(const Walk *walk, int32_t unit, StateKind kind) {
    bool same =
        kind == STATE_MASTER && plan_state_type(walk->plan, kind) == walk->plan->options.precision;
    return (Value){.kind = VALUE_STATE,
                   .id = unit,
                   .state = same ? STATE_WEIGHTS : kind,
                   .version = walk->plan->units.items[unit].frozen ? 0 : walk->updates};
}

// Gives the first of `accesses` that may not have happened yet, or NONE.
static int32_t find_race(const Walk *walk, const Clock *accesses) {
    for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
        if (accesses->latest[stream] > walk->known.latest[stream])
            return (int32_t)(accesses->latest[stream] - walk->base - 1);
    }
    return NONE;
}

static Status read_cell(Walk *walk, Cell *cell) {
    int32_t writer = find_race(walk, &cell->writes);
    if (writer != NONE)
        return walk_refuse(walk, "reads %s without a wait for instruction %d, which writes it",
                           describe_at(walk, &cell->value, cell->bytes.begin).text, writer);
    cell->reads.latest[walk->stream] = walk->known.latest[walk->stream];
    return STATUS_OK;
}

Status walk_read(Walk *walk, Place place, Value expected) {
    for (int64_t address = place.bytes.begin; address < place.bytes.end;) {
        Cell *cell = memory_cut(&walk->memory, place, address);
        if (!cell)
            return FAIL_NO_MEMORY(walk->error);
        if (!values_equal(&cell->value, &expected)) {
            Value moved = cell->value;
            moved.origin = expected.origin;
            return walk_refuse(
                walk, "needs %s, but finds %s", describe_at(walk, &expected, address).text,
                values_equal(&moved, &expected) ? "another part of it"
                                                : describe_at(walk, &cell->value, address).text);
        }
        TRY(read_cell(walk, cell));
        address = cell->bytes.end;
    }
    return STATUS_OK;
}

Status walk_write(Walk *walk, Place place, Value value) {
    if (place.bytes.begin < walk->read_only[place.space])
        return walk_refuse(walk, "puts %s over the lender's state", describe(walk, &value).text);
    for (int64_t address = place.bytes.begin; address < place.bytes.end;) {
        const Cell *old = memory_cell_at(&walk->memory, place.space, address);
        int32_t user = find_race(walk, &old->reads);
        user = user == NONE ? find_race(walk, &old->writes) : user;
        if (user != NONE)
            return walk_refuse(
                walk, "puts %s over %s without a wait for instruction %d, which uses it",
                describe(walk, &value).text, describe_at(walk, &old->value, address).text, user);
        address = old->bytes.end;
    }
    Cell *cell = memory_replace(&walk->memory, place, value);
    if (!cell)
        return FAIL_NO_MEMORY(walk->error);
    cell->writes.latest[walk->stream] = walk->known.latest[walk->stream];
    return STATUS_OK;
}

// The two places lie in different spaces.
Status walk_copy(Walk *walk, Place from, Place to) {
    int64_t distance = to.bytes.begin - from.bytes.begin;
    for (int64_t address = from.bytes.begin; address < from.bytes.end;) {
        Cell *cell = memory_cut(&walk->memory, from, address);
        if (!cell)
            return FAIL_NO_MEMORY(walk->error);
        TRY(read_cell(walk, cell));
        Value value = cell->value;
        value.origin += distance;
        TRY(walk_write(walk, (Place){to.space, range_shift(cell->bytes, distance)}, value));
        address = cell->bytes.end;
    }
    return STATUS_OK;
}
