// Writes the program that ends a step: the gradient's norm, the clipping decision, and the update
// of this rank's shard, which for Muon goes by rounds. Offloaded state passes through the device in
// slices, loaded one ahead.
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
    const Plan *plan = pass->plan;
    update->writes[UPDATE_MASTER] = stage(pass, update, STATE_MASTER, READ | WRITE);
    if (plan_uses_adamw(plan, &plan->units.items[update->unit])) {
        update->writes[UPDATE_FIRST_MOMENT] = stage(pass, update, STATE_FIRST_MOMENT, READ | WRITE);
        update->writes[UPDATE_SECOND_MOMENT] =
            stage(pass, update, STATE_SECOND_MOMENT, READ | WRITE);
    }
    if (plan_has_master(plan))
        update->writes[UPDATE_WEIGHTS] = stage(pass, update, STATE_WEIGHTS, WRITE);
}

// Appends a DO_ADD_SQUARES, a DO_MOMENTUM or a DO_UPDATE for each slice of a unit's shard. For the
// last two of a unit of Muon's, `directions` are those of its round.
static void append_slices(Pass *pass, Opcode opcode, int32_t index, int64_t size,
                          Operand directions) {
    const Plan *plan = pass->plan;
    const Unit *unit = &plan->units.items[index];
    for (int64_t begin = 0; !unit->frozen && begin < unit->shard_elements; begin += size) {
        Instruction instruction = new_instruction(opcode, index);
        instruction.slice = (Range){begin, size_min(begin + size, unit->shard_elements)};
        Operand direction =
            operand_part(directions, range_shift(instruction.slice, unit->direction_offset),
                         plan_direction_size(plan));
        instruction.reads[0] = opcode == DO_UPDATE && unit->muon
                                   ? direction
                                   : stage(pass, &instruction, STATE_GRADIENT, READ);
        if (opcode == DO_ADD_SQUARES)
            instruction.writes[0] = plan->squares;
        else
            instruction.reads[1] = plan->clipping;
        if (opcode == DO_UPDATE)
            stage_update(pass, &instruction);
        if (opcode == DO_MOMENTUM) {
            instruction.writes[MOMENTUM_DIRECTION] = direction;
            instruction.writes[MOMENTUM_FIRST_MOMENT] =
                stage(pass, &instruction, STATE_FIRST_MOMENT, READ | WRITE);
        }
        append(pass, instruction);
    }
}

static void append_update(Pass *pass, int32_t index, int64_t slice, Operand directions) {
    const Plan *plan = pass->plan;
    const Unit *unit = &plan->units.items[index];
    append_slices(pass, DO_UPDATE, index, slice, directions);
    if (!unit->frozen && unit->whole[STATE_WEIGHTS] && plan->shards > 1)
        append(pass, new_move(DO_GATHER, index, state_shard(plan, unit, STATE_WEIGHTS),
                              unit->homes[STATE_WEIGHTS]));
}

static Operand add_round_buffer(Plan *plan, int32_t round, const char *what, MemoryKind kind,
                                int64_t bytes) {
    const char *name = pool_format(&plan->pool, "round %d's %s", round, what);
    return add_buffer(plan, (Buffer){.name = name, .kind = kind, .bytes = bytes});
}

// Appends one of a round's two exchanges, and gives the new buffer that it fills.
static Operand append_exchange(Pass *pass, Opcode opcode, int32_t index, Operand from) {
    Plan *plan = pass->plan;
    const Round *round = &plan->rounds.items[index];
    bool to_owners = opcode == DO_TO_OWNERS;
    int64_t elements = to_owners ? round->matrix_elements : round->direction_elements;
    Operand to = add_round_buffer(plan, index, to_owners ? "matrices" : "results", MEMORY_OPTIMIZER,
                                  elements * plan_direction_size(plan));
    Instruction exchange = new_move(opcode, NONE, from, to);
    exchange.round = index;
    append(pass, exchange);
    return to;
}

static void append_iteration(Pass *pass, int32_t index, Operand matrices) {
    Plan *plan = pass->plan;
    const Round *round = &plan->rounds.items[index];
    int64_t bytes = 0;
    for (int32_t i = 0; i < round->matrices.count; i++) {
        const Parameter *matrix = &plan->model.parameters.items[round->matrices.items[i].parameter];
        bytes = size_max(bytes, plan->target.iteration_bytes(
                                    &plan->target, parameter_slice_rows(matrix), matrix->columns,
                                    muon_type(plan->options.precision)));
    }
    Instruction iteration = new_instruction(DO_ORTHOGONALISE, NONE);
    iteration.round = index;
    iteration.writes[0] = matrices;
    iteration.workspace = add_round_buffer(plan, index, "workspace", MEMORY_WORKSPACE, bytes);
    append(pass, iteration);
}

static void append_round(Pass *pass, int32_t index, int64_t slice) {
    Plan *plan = pass->plan;
    const Unit *units = plan->units.items;
    Operand data =
        add_round_buffer(plan, index, "directions", MEMORY_OPTIMIZER,
                         plan->rounds.items[index].direction_elements * plan_direction_size(plan));
    for (int32_t i = 0; i < plan->units.count; i++) {
        if (units[i].muon && units[i].round == index)
            append_slices(pass, DO_MOMENTUM, i, slice, data);
    }
    if (plan->shards > 1)
        data = append_exchange(pass, DO_TO_OWNERS, index, data);
    append_iteration(pass, index, data);
    if (plan->shards > 1)
        data = append_exchange(pass, DO_FROM_OWNERS, index, data);
    for (int32_t i = 0; i < plan->units.count; i++) {
        if (units[i].muon && units[i].round == index)
            append_update(pass, i, slice, data);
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
        append_slices(pass, DO_ADD_SQUARES, i, slice, (Operand){0});
    if (plan->shards > 1)
        append(pass, new_join(plan->squares, GROUP_SHARD));

    Instruction decide = new_instruction(DO_DECIDE_CLIPPING, NONE);
    decide.reads[0] = plan->squares;
    decide.reads[1] = plan->loss;
    decide.writes[0] = plan->clipping;
    append(pass, decide);

    for (int32_t i = 0; i < plan->units.count; i++) {
        if (!plan->units.items[i].muon)
            append_update(pass, i, slice, (Operand){0});
    }
    for (int32_t round = 0; round < plan->rounds.count; round++)
        append_round(pass, round, slice);
    return POOL_STATUS(&plan->pool, error);
}
