// Writes the program that ends a step: the gradient's norm, the clipping decision, and the update
// of this rank's shard. Offloaded state passes through the device in slices, loaded one ahead.
#include "plan/passes.h"

typedef struct {
    Plan *plan;
    Program *program;
    int64_t slice_elements;
    Insertions copies;
} Updater;

typedef enum { READ = 1, WRITE = 2 } Access;

// Puts a slice of one kind of state on the device, for the instruction that is appended next.
static Operand stage(Updater *updater, const Instruction *user, StateKind kind, int access) {
    Plan *plan = updater->plan;
    const Unit *unit = &plan->units.items[user->unit];
    Operand home =
        operand_part(state_shard(plan, unit, kind), user->slice, plan_state_size(plan, kind));
    if (!operand_is_offloaded(plan, home))
        return home;
    Operand staged = add_buffer(plan, (Buffer){.name = unit->name,
                                               .kind = plan->buffers.items[home.buffer].kind,
                                               .bytes = home.bytes});
    int32_t at = updater->program->count;
    if (access & READ)
        insert_later(plan, &updater->copies, at > 0 ? at - 1 : 0, 1,
                     new_move(DO_LOAD, user->unit, home, staged));
    if (access & WRITE) {
        Instruction store = new_move(DO_STORE, user->unit, staged, home);
        store.linger = 1;
        insert_later(plan, &updater->copies, at + 1, 0, store);
    }
    return staged;
}

static void append(Updater *updater, Instruction instruction) {
    ARRAY_PUSH(&updater->plan->pool, updater->program, instruction);
}

static void add_squares(Updater *updater, Instruction *squares) {
    squares->reads[0] = stage(updater, squares, STATE_GRADIENT, READ);
    squares->writes[0] = updater->plan->squares;
}

static void update(Updater *updater, Instruction *step) {
    const PlanOptions *options = &updater->plan->options;
    step->reads[0] = stage(updater, step, STATE_GRADIENT, READ);
    step->reads[1] = updater->plan->clipping;
    step->writes[UPDATE_MASTER] = stage(updater, step, STATE_MASTER, READ | WRITE);
    if (options->optimizer == OPTIMIZER_ADAMW) {
        step->writes[UPDATE_FIRST_MOMENT] = stage(updater, step, STATE_FIRST_MOMENT, READ | WRITE);
        step->writes[UPDATE_SECOND_MOMENT] =
            stage(updater, step, STATE_SECOND_MOMENT, READ | WRITE);
    }
    if (options->precision != TYPE_FP32)
        step->writes[UPDATE_WEIGHTS] = stage(updater, step, STATE_WEIGHTS, WRITE);
}

static void for_each_slice(Updater *updater, int32_t index, Opcode opcode,
                           void (*fill)(Updater *, Instruction *)) {
    const Unit *unit = &updater->plan->units.items[index];
    int64_t size = updater->slice_elements;
    for (int64_t begin = 0; !unit->frozen && begin < unit->shard_elements; begin += size) {
        Instruction instruction = new_instruction(opcode, index);
        instruction.slice = (Range){begin, size_min(begin + size, unit->shard_elements)};
        fill(updater, &instruction);
        append(updater, instruction);
    }
}

// Slices grow with the largest shard, which bounds the program's length. All the slices in flight
// still take less memory than that unit's weights and gradient do in a micro-batch.
static int64_t choose_slice(const Plan *plan) {
    int64_t largest = 0;
    for (int32_t i = 0; i < plan->units.count; i++)
        largest = size_max(largest, plan->units.items[i].shard_elements);
    if (!(plan->options.offload & (OFFLOAD_OPTIMIZER | OFFLOAD_PARAMETERS)))
        return largest;
    return size_max(plan->target.slice_elements, round_up(largest / 16, UNIT_ALIGNMENT));
}

Status schedule_update(Plan *plan, ProgramKind kind, Error *error) {
    Updater updater = {plan, &plan->programs[kind], choose_slice(plan), {0}};
    if (plan->options.ranks > 1)
        append(&updater, new_join(plan->loss, GROUP_WORLD));
    for (int32_t i = 0; i < plan->units.count; i++)
        for_each_slice(&updater, i, DO_ADD_SQUARES, add_squares);
    if (plan->shards > 1)
        append(&updater, new_join(plan->squares, GROUP_SHARD));

    Instruction decide = new_instruction(DO_DECIDE_CLIPPING, NONE);
    decide.reads[0] = plan->squares;
    decide.reads[1] = plan->loss;
    decide.writes[0] = plan->clipping;
    append(&updater, decide);

    for (int32_t i = 0; i < plan->units.count; i++) {
        for_each_slice(&updater, i, DO_UPDATE, update);
        const Unit *unit = &plan->units.items[i];
        if (!unit->frozen && unit->whole[STATE_WEIGHTS] && plan->shards > 1)
            append(&updater, new_move(DO_GATHER, i, state_shard(plan, unit, STATE_WEIGHTS),
                                      unit->homes[STATE_WEIGHTS]));
    }
    insert_all(plan, updater.program, &updater.copies);
    return POOL_STATUS(&plan->pool, error);
}
