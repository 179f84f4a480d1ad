// Runs a pass, and holds the tools that the planner's passes share.
#include "plan/passes.h"

#include "base/pulse.h"

#include <fnmatch.h>
#include <stdlib.h>

int64_t unsplit_offset(const Plan *plan, Space space, int64_t least, int64_t bytes) {
    int64_t lent = space == SPACE_DEVICE ? plan_lent_bytes(plan) : 0;
    return least < lent && least + bytes > lent ? lent : least;
}

Operand add_buffer(Plan *plan, Buffer buffer) {
    if (buffer.persistent) {
        int64_t *end = &plan->persistent_bytes[buffer.space];
        buffer.offset = unsplit_offset(plan, buffer.space, *end, buffer.bytes);
        *end = buffer.offset + round_up(buffer.bytes, BUFFER_ALIGNMENT);
        plan->space_bytes[buffer.space] = *end;
    }
    if (!ARRAY_PUSH(&plan->pool, &plan->buffers, buffer))
        return (Operand){0};
    return (Operand){.buffer = plan->buffers.count - 1, .bytes = buffer.bytes};
}

Operand operand_part(Operand whole, Range elements, int64_t element_size) {
    whole.offset += elements.begin * element_size;
    whole.bytes = range_size(elements) * element_size;
    return whole;
}

Operand operand_own_shard(const Plan *plan, Operand whole) {
    whole.bytes /= plan->shards;
    whole.in_own_shard = plan->shards > 1;
    return whole;
}

bool operand_is_offloaded(const Plan *plan, Operand operand) {
    return operand.bytes && plan->buffers.items[operand.buffer].space == SPACE_OFFLOAD;
}

Operand state_shard(const Plan *plan, const Unit *unit, StateKind kind) {
    return unit->whole[kind] ? operand_own_shard(plan, unit->homes[kind]) : unit->homes[kind];
}

Instruction new_instruction(Opcode opcode, int32_t unit) {
    Instruction instruction = {
        .opcode = opcode, .waits = {NONE, NONE, NONE}, .op = NONE, .unit = unit, .round = NONE};
    if (opcode == DO_LOAD || opcode == DO_STORE)
        instruction.stream = STREAM_COPY;
    if (opcode == DO_GATHER || opcode == DO_REDUCE || opcode == DO_REDUCE_REPLICAS ||
        opcode == DO_JOIN_SUMS || opcode == DO_TO_OWNERS || opcode == DO_FROM_OWNERS)
        instruction.stream = STREAM_COMMUNICATE;
    return instruction;
}

Instruction new_move(Opcode opcode, int32_t unit, Operand from, Operand to) {
    Instruction move = new_instruction(opcode, unit);
    move.reads[0] = from;
    move.writes[0] = to;
    return move;
}

Instruction new_join(Operand sum, RankGroup rank_group) {
    Instruction join = new_instruction(DO_JOIN_SUMS, NONE);
    join.writes[0] = sum;
    join.rank_group = rank_group;
    return join;
}

void insert_later(Pass *pass, int32_t position, int32_t priority, Instruction instruction) {
    ARRAY_PUSH(&pass->pool, &pass->insertions, (Insertion){position, priority, instruction});
}

void insert_gather(Pass *pass, int32_t position, int32_t priority, int32_t unit, Operand shard,
                   Operand whole) {
    if (operand_is_offloaded(pass->plan, shard)) {
        Operand loaded = operand_own_shard(pass->plan, whole);
        insert_later(pass, position, priority, new_move(DO_LOAD, unit, shard, loaded));
        shard = loaded;
    }
    if (pass->plan->shards > 1)
        insert_later(pass, position, priority, new_move(DO_GATHER, unit, shard, whole));
}

typedef const Insertion *InsertionPointer;

static int compare_insertions(const void *left, const void *right) {
    const Insertion *a = *(const InsertionPointer *)left;
    const Insertion *b = *(const InsertionPointer *)right;
    if (a->position != b->position)
        return a->position < b->position ? -1 : 1;
    if (a->priority != b->priority)
        return a->priority < b->priority ? -1 : 1;
    return a < b ? -1 : a > b;
}

static Status insert_all(Pass *pass, Error *error) {
    Program *program = pass->program;
    int32_t count = pass->insertions.count;
    InsertionPointer *sorted = POOL_NEW(&pass->pool, InsertionPointer, count);
    if (pass->pool.failed || pass->plan->pool.failed ||
        !ARRAY_RESERVE(&pass->plan->pool, program, count))
        return FAIL_NO_MEMORY(error);
    for (int32_t i = 0; i < count; i++)
        sorted[i] = &pass->insertions.items[i];
    qsort(sorted, (size_t)count, sizeof(InsertionPointer), compare_insertions);

    // The merge starts from the back, so that nothing moves twice.
    int32_t unmoved = program->count;
    program->count += count;
    for (int32_t i = count - 1; i >= 0; i--) {
        int32_t position = sorted[i]->position;
        memmove(&program->items[position + i + 1], &program->items[position],
                (size_t)(unmoved - position) * sizeof(Instruction));
        program->items[position + i] = sorted[i]->instruction;
        unmoved = position;
    }
    return STATUS_OK;
}

Status run_pass(PassFunction *function, Plan *plan, ProgramKind kind, Error *error) {
    Pass pass = {.plan = plan, .kind = kind, .program = &plan->programs[kind]};
    Status status = function(&pass, error);
    if (status == STATUS_OK)
        status = insert_all(&pass, error);
    pool_free(&pass.pool);
    pulse_beat();
    return status;
}

Lifetime *find_lifetimes(const Plan *plan, const Program *program, Pool *pool) {
    Lifetime *lifetimes = POOL_NEW(pool, Lifetime, plan->buffers.count);
    if (!lifetimes)
        return NULL;
    for (int32_t buffer = 0; buffer < plan->buffers.count; buffer++)
        lifetimes[buffer] = (Lifetime){NONE, NONE};
    for (int32_t at = 0; at < program->count; at++) {
        for (int32_t index = 0; index < OPERAND_COUNT; index++) {
            const Operand *operand = &program->items[at].operands[index];
            if (!operand->bytes)
                continue;
            Lifetime *lifetime = &lifetimes[operand->buffer];
            *lifetime = (Lifetime){lifetime->first == NONE ? at : lifetime->first, at};
        }
    }
    return lifetimes;
}

Status select_modules(const Graph *graph, const char *option, const char *glob, bool *selected,
                      Error *error) {
    const Module *modules = graph->modules.items;
    bool any = false;
    const char *example = "";
    for (int32_t i = 1; i < graph->modules.count; i++) {
        int32_t outer = modules[i].parent;
        while (outer != NONE && !selected[outer])
            outer = modules[outer].parent;
        selected[i] = outer == NONE && fnmatch(glob, modules[i].name, 0) == 0;
        any |= selected[i];
        if (!*example && modules[modules[i].parent].kind == MODULE_BLOCK)
            example = modules[i].name;
    }
    if (any)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s: '%s' matches no module; this model's have names like '%s'", option, glob,
                example);
}

int32_t block_op_count(const Graph *graph) {
    int32_t most = 1;
    for (int32_t i = 0; i < graph->modules.count; i++) {
        const Module *module = &graph->modules.items[i];
        if (module->kind == MODULE_BLOCK && module->end_op - module->first_op > most)
            most = module->end_op - module->first_op;
    }
    return most;
}
