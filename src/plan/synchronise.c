// Ends each buffer's life after its last user, and makes streams wait for each other.
//
// Releases all run on the compute stream and wait for a buffer's other users. So memory is safe to
// reuse for any instruction that follows the latest compute instruction, wherever buffers are
// placed, and a prefetch starts exactly where it stands in the list.
#include "plan/passes.h"

// A workspace lives for one instruction, and only the copy stream touches offloaded memory.
static bool needs_release(const Buffer *buffer) {
    return !buffer->persistent && buffer->space == SPACE_DEVICE && buffer->kind != MEMORY_WORKSPACE;
}

Status release_buffers(Pass *pass, Error *error) {
    const Plan *plan = pass->plan;
    Program *program = pass->program;
    Lifetime *lifetimes = find_lifetimes(plan, program, &pass->pool);
    TRY(POOL_STATUS(&pass->pool, error));
    for (int32_t i = 0; i < plan->buffers.count; i++) {
        if (lifetimes[i].last == NONE || !needs_release(&plan->buffers.items[i]))
            continue;
        int32_t position = lifetimes[i].last + 1;
        for (int32_t linger = program->items[position - 1].linger;
             linger > 0 && position < program->count; position++)
            linger -= program->items[position].stream == STREAM_COMPUTE;
        Instruction release = new_instruction(DO_RELEASE, NONE);
        release.writes[0] = (Operand){.buffer = i, .bytes = plan->buffers.items[i].bytes};
        insert_later(pass, position, 0, release);
    }
    return STATUS_OK;
}

// Marks one instruction on each stream by its index plus 1, or none by 0.
typedef struct {
    int32_t counts[STREAM_COUNT];
} Marks;

typedef struct {
    bool touched;
    Marks writes, reads;
} History;

static void raise_marks(Marks *marks, const Marks *least) {
    for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
        if (marks->counts[stream] < least->counts[stream])
            marks->counts[stream] = least->counts[stream];
    }
}

// Finds what must have run before the instruction at `at`, and enters that instruction in its
// buffers' histories.
static Marks find_hazards(const Plan *plan, History *histories, const Instruction *instruction,
                          int32_t at, int32_t compute_count) {
    Marks needed = {{0}};
    for (int32_t index = 0; index < OPERAND_COUNT; index++) {
        const Operand *operand = &instruction->operands[index];
        if (!operand->bytes)
            continue;
        History *history = &histories[operand->buffer];
        bool writes = index >= FIRST_WRITE;
        raise_marks(&needed, &history->writes);
        if (writes)
            raise_marks(&needed, &history->reads);
        if (!history->touched && needs_release(&plan->buffers.items[operand->buffer]))
            needed.counts[STREAM_COMPUTE] = compute_count;
        history->touched = true;
        (writes ? &history->writes : &history->reads)->counts[instruction->stream] = at + 1;
    }
    return needed;
}

Status add_waits(Pass *pass, Error *error) {
    Program *program = pass->program;
    History *histories = POOL_NEW(&pass->pool, History, pass->plan->buffers.count);
    Marks *done = POOL_NEW(&pass->pool, Marks, program->count); // what has run by the end of each
    TRY(POOL_STATUS(&pass->pool, error));
    Marks streams[STREAM_COUNT] = {{{0}}};
    for (int32_t at = 0; at < program->count; at++) {
        Instruction *instruction = &program->items[at];
        Marks needed = find_hazards(pass->plan, histories, instruction, at,
                                    streams[STREAM_COMPUTE].counts[STREAM_COMPUTE]);
        Marks *known = &streams[instruction->stream];
        known->counts[instruction->stream] = at + 1;
        // Compute comes last, as a wait for another stream often implies the wait for it.
        for (int32_t stream = STREAM_COUNT - 1; stream >= 0; stream--) {
            if (needed.counts[stream] <= known->counts[stream])
                continue;
            instruction->waits[stream] = needed.counts[stream] - 1;
            raise_marks(known, &done[instruction->waits[stream]]);
        }
        done[at] = *known;
    }
    return STATUS_OK;
}
