// Checks that an instruction is well formed.
#include "plan/explain.h"
#include "plan/verify/walk.h"

static bool indices_are_valid(const Walk *walk, const Instruction *instruction) {
    const Plan *plan = walk->plan;
    for (int32_t index = 0; index < OPERAND_COUNT; index++) {
        Operand operand = instruction->operands[index];
        if (operand.buffer < 0 || operand.buffer >= plan->buffers.count)
            return false;
    }
    bool in_graph = instruction->op >= 0 && instruction->op < walk_graph(walk)->ops.count;
    return instruction->opcode < OPCODE_COUNT && instruction->rank_group <= GROUP_WORLD &&
           (instruction->opcode == DO_OP ? in_graph : instruction->writes[0].bytes > 0) &&
           instruction->unit >= NONE && instruction->unit < plan->units.count;
}

// All ranks run one list, so collectives on one stream have one order. Waits that point only
// backwards have no cycle.
static Status check_order(const Walk *walk, const Instruction *instruction) {
    static const Stream streams[OPCODE_COUNT] = {
        [DO_GATHER] = STREAM_COMMUNICATE,
        [DO_REDUCE] = STREAM_COMMUNICATE,
        [DO_REDUCE_REPLICAS] = STREAM_COMMUNICATE,
        [DO_JOIN_SUMS] = STREAM_COMMUNICATE,
        [DO_TO_OWNERS] = STREAM_COMMUNICATE,
        [DO_FROM_OWNERS] = STREAM_COMMUNICATE,
        [DO_LOAD] = STREAM_COPY,
        [DO_STORE] = STREAM_COPY,
    };
    Stream own = streams[instruction->opcode];
    if (instruction->stream != own)
        return walk_refuse(walk, "is not on the %s stream", stream_name(own));
    if (own == STREAM_COMMUNICATE && walk->plan->options.ranks == 1)
        return walk_refuse(walk, "communicates, though there is one rank");
    for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
        int32_t awaited = instruction->waits[stream];
        if (awaited < NONE || awaited >= walk->at)
            return walk_refuse(walk, "waits for instruction %d, which does not come before it",
                               awaited);
    }
    return STATUS_OK;
}

static Status check_bounds(const Walk *walk, const Instruction *instruction, int32_t index) {
    Operand operand = instruction->operands[index];
    Place place = walk_locate(walk, operand);
    const char *name = walk->plan->buffers.items[operand.buffer].name;
    bool offloaded = (instruction->opcode == DO_LOAD && index == 0) ||
                     (instruction->opcode == DO_STORE && index == FIRST_WRITE);
    if (place.space != (offloaded ? SPACE_OFFLOAD : SPACE_DEVICE))
        return walk_refuse(walk, "cannot reach %s where it lies", name);
    if (operand.bytes < 0 || place.bytes.begin < 0 ||
        place.bytes.end > walk->plan->space_bytes[place.space])
        return walk_refuse(walk, "reaches outside the arena for %s", name);
    if (walk_is_split(walk, place))
        return walk_refuse(walk, "has %s across the end of the lender's arena", name);
    if (place.bytes.begin % BUFFER_ALIGNMENT)
        return walk_refuse(walk, "has %s at an unaligned address", name);
    return STATUS_OK;
}

// Says whether operand `write` may lie on the earlier operand `other` as it does.
static bool may_overlap(const Walk *walk, const Instruction *instruction, int32_t other,
                        int32_t write) {
    Range first = walk_locate(walk, instruction->operands[other]).bytes;
    Range second = walk_locate(walk, instruction->operands[write]).bytes;
    bool is_own_shard = first.begin == second.begin + walk->shard * range_size(first);
    if (instruction->opcode == DO_GATHER)
        return other == 0 && write == FIRST_WRITE && is_own_shard;
    if (instruction->opcode == DO_REDUCE)
        return other == FIRST_WRITE && write == FIRST_WRITE + 1 && is_own_shard &&
               !instruction->accumulate[0];
    if (instruction->opcode != DO_OP)
        return false;
    InPlace rule = op_describe(walk_graph(walk)->ops.items[instruction->op].kind)->in_place;
    return rule.allowed && other == rule.input && write == FIRST_WRITE + rule.output &&
           first.begin == second.begin && first.end == second.end;
}

static Status check_apart(const Walk *walk, Operand written, Operand other) {
    Place first = walk_locate(walk, written);
    Place second = walk_locate(walk, other);
    if (first.space != second.space || range_size(range_intersect(first.bytes, second.bytes)) == 0)
        return STATUS_OK;
    const Buffer *buffers = walk->plan->buffers.items;
    return walk_refuse(walk, "writes %s over %s, which it also uses", buffers[written.buffer].name,
                       buffers[other.buffer].name);
}

Status check_form(const Walk *walk, const Instruction *instruction) {
    if (!indices_are_valid(walk, instruction))
        return FAIL(walk->error, STATUS_FAILED,
                    "the verifier refuses the plan: instruction %d of the %s names something that "
                    "does not exist",
                    walk->at, program_name(walk->program));
    TRY(check_order(walk, instruction));
    for (int32_t index = 0; index < OPERAND_COUNT; index++) {
        Operand operand = instruction->operands[index];
        if (!operand.bytes)
            continue;
        TRY(check_bounds(walk, instruction, index));
        if (index < FIRST_WRITE)
            continue;
        for (int32_t other = 0; other < index; other++) {
            if (instruction->operands[other].bytes && !may_overlap(walk, instruction, other, index))
                TRY(check_apart(walk, operand, instruction->operands[other]));
        }
        TRY(check_apart(walk, operand, walk->plan->batch));
        TRY(check_apart(walk, operand, walk->plan->settings));
    }
    return STATUS_OK;
}
