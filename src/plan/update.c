// Writes the program that ends a step: the gradient's norm, the clipping decision, and the update
// of this rank's shard. Offloaded state passes through the device in slices, loaded one ahead.
#include "plan/passes.h"

typedef enum { READ = 1, WRITE = 2 } Access;

// Puts a slice of one kind of state on the device, for the instruction that is appended next.
static Operand stage(Pass *pass, const Instruction *user, StateKind kind, int access) {
    Plan *plan = pass->plan;
    const Unit *unit = &plan->units.items[user->unit];
    Operand home =
        operand_part(state_shard(plan, unit, kind), user->slice, plan_state_size(plan, kind));
    if (!operand_is_offloaded(plan, home))
        return home;
    Operand staged = add_buffer(plan, (Buffer){.name = unit->name,
                                               .kind = plan->buffers.items[home.buffer].kind,
                                               .bytes = home.bytes});
    int32_t at = pass->program->count;
    if (access & READ)
        insert_later(pass, at > 0 ? at - 1 : 0, 1, new_move(DO_LOAD, user->unit, home, staged));
    if (access & WRITE) {
        Instruction store = new_move(DO_STORE, user->unit, staged, home);
        store.linger = 1;
        insert_later(pass, at + 1, 0, store);
    }
    return staged;
}

static void append(Pass *pass, Instruction instruction) {
    ARRAY_PUSH(&pass->plan->pool, pass->program, instruction);
}

static void stage_update(Pass *pass, Instruction *update) {
    const PlanOptions *options = &pass->plan->options;
    update->reads[1] = pass->plan->clipping;
    update->writes[UPDATE_MASTER] = stage(pass, update, STATE_MASTER, READ | WRITE);
    if (options->optimizer == OPTIMIZER_ADAMW) {
        update->writes[UPDATE_FIRST_MOMENT] = stage(pass, update, STATE_FIRST_MOMENT, READ | WRITE);
        update->writes[UPDATE_SECOND_MOMENT] =
            stage(pass, update, STATE_SECOND_MOMENT, READ | WRITE);
    }
    if (options->precision != TYPE_FP32)
        update->writes[UPDATE_WEIGHTS] = stage(pass, update, STATE_WEIGHTS, WRITE);
}

// Appends a DO_ADD_SQUARES or a DO_UPDATE for each slice of a unit's shard.
static void append_slices(Pass *pass, Opcode opcode, int32_t index, int64_t size) {
    const Unit *unit = &pass->plan->units.items[index];
    for (int64_t begin = 0; !unit->frozen && begin < unit->shard_elements; begin += size) {
        Instruction instruction = new_instruction(opcode, index);
        instruction.slice = (Range){begin, size_min(begin + size, unit->shard_elements)};
        instruction.reads[0] = stage(pass, &instruction, STATE_GRADIENT, READ);
        if (opcode == DO_UPDATE)
            stage_update(pass, &instruction);
        else
            instruction.writes[0] = pass->plan->squares;
        append(pass, instruction);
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

Status schedule_update(Pass *pass, Error *error) {
    const Plan *plan = pass->plan;
    int64_t slice = choose_slice(plan);
    if (plan->options.ranks > 1)
        append(pass, new_join(plan->loss, GROUP_WORLD));
    for (int32_t i = 0; i < plan->units.count; i++)
        append_slices(pass, DO_ADD_SQUARES, i, slice);
    if (plan->shards > 1)
        append(pass, new_join(plan->squares, GROUP_SHARD));

    Instruction decide = new_instruction(DO_DECIDE_CLIPPING, NONE);
    decide.reads[0] = plan->squares;
    decide.reads[1] = plan->loss;
    decide.writes[0] = plan->clipping;
    append(pass, decide);

    for (int32_t i = 0; i < plan->units.count; i++) {
        append_slices(pass, DO_UPDATE, i, slice);
        const Unit *unit = &plan->units.items[i];
        if (!unit->frozen && unit->whole[STATE_WEIGHTS] && plan->shards > 1)
            append(pass, new_move(DO_GATHER, i, state_shard(plan, unit, STATE_WEIGHTS),
                                  unit->homes[STATE_WEIGHTS]));
    }
    return POOL_STATUS(&plan->pool, error);
}
