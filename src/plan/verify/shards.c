// An operand in a rank's own shard lies elsewhere on each rank, so another buffer could lie on one
// rank's bytes alone. Hence such an operand claims every rank's bytes for its own buffer.
#include "plan/verify/walk.h"

static Status locate_all_shards(const Walk *walk, Operand operand, Place *span) {
    const Plan *plan = walk->plan;
    const Buffer *buffer = &plan->buffers.items[operand.buffer];
    int64_t begin = plan_operand_offset(plan, operand, 0);
    int64_t end = plan_operand_offset(plan, operand, plan->shards - 1) + operand.bytes;
    *span = (Place){buffer->space, {begin, end}};
    if (begin < 0 || end > plan->space_bytes[buffer->space])
        return walk_refuse(walk, "reaches outside the arena for %s on some rank", buffer->name);
    return STATUS_OK;
}

static Status set_owner(Walk *walk, Place place, int32_t buffer) {
    for (int64_t address = place.bytes.begin; address < place.bytes.end;) {
        Cell *cell = memory_cut(&walk->memory, place, address);
        if (!cell)
            return FAIL_NO_MEMORY(walk->error);
        cell->owner = buffer + 1;
        address = cell->bytes.end;
    }
    return STATUS_OK;
}

// A claim counts as a read of every rank's bytes, so that later writers must wait for it.
static Status claim_all_shards(Walk *walk, Operand operand) {
    if (!operand.bytes || !operand.in_own_shard)
        return STATUS_OK;
    const Buffer *buffers = walk->plan->buffers.items;
    Place span;
    TRY(locate_all_shards(walk, operand, &span));
    for (int64_t address = span.bytes.begin; address < span.bytes.end;) {
        Cell *cell = memory_cut(&walk->memory, span, address);
        if (!cell)
            return FAIL_NO_MEMORY(walk->error);
        if (cell->owner && cell->owner != operand.buffer + 1)
            return walk_refuse(walk, "finds %s over another rank's shard of %s",
                               buffers[cell->owner - 1].name, buffers[operand.buffer].name);
        cell->reads.latest[walk->stream] = walk->known.latest[walk->stream];
        address = cell->bytes.end;
    }
    return STATUS_OK;
}

Status walk_instruction_on_all_shards(Walk *walk, const Instruction *instruction) {
    const Operand *operands = instruction->operands;
    // A load begins its buffer's life, and ends that of whatever lay there on any rank.
    if (instruction->opcode == DO_LOAD && instruction->writes[0].in_own_shard) {
        Place span;
        TRY(locate_all_shards(walk, instruction->writes[0], &span));
        TRY(walk_write(walk, span, (Value){0}));
    }
    TRY(walk_instruction(walk, instruction));
    for (int32_t index = FIRST_WRITE; index < OPERAND_COUNT; index++) {
        if (operands[index].bytes)
            TRY(set_owner(walk, walk_locate(walk, operands[index]), operands[index].buffer));
    }
    for (int32_t index = 0; index < OPERAND_COUNT; index++)
        TRY(claim_all_shards(walk, operands[index]));
    return STATUS_OK;
}
