// The rules for Muon's rounds. Which pieces a rank sends and receives differs from rank to rank, so
// the table of owners is checked for all ranks at once, and an instruction then counts as touching
// every byte that it touches on any rank.
#include "graph/muon.h"
#include "plan/verify/walk.h"

static Status refuse_table(const Walk *walk, const char *name, const char *problem) {
    return FAIL(walk->error, STATUS_FAILED, "the verifier refuses the plan: %s %s", name, problem);
}

static Status check_units(const Walk *walk) {
    const Plan *plan = walk->plan;
    for (int32_t i = 0; i < plan->model.parameter_groups.count; i++) {
        const Unit *unit = &plan->units.items[plan->places[i].unit];
        bool is_muons = plan->options.optimizer == OPTIMIZER_MUON && !unit->frozen &&
                        graph_block_of_matrices(&plan->model, i) != NONE;
        if (unit->muon != is_muons)
            return refuse_table(walk, plan->model.parameter_groups.items[i].name,
                                "is given to the wrong optimizer");
    }
    return STATUS_OK;
}

// An owner's matrices lie in the order of the list. Without sharding they stay where they are.
static Status check_owners(Walk *walk, int32_t index, int32_t *listings, int64_t *ends) {
    const Plan *plan = walk->plan;
    const Round *round = &plan->rounds.items[index];
    memset(ends, 0, (size_t)plan->shards * sizeof *ends);
    for (int32_t i = 0; i < round->matrices.count; i++) {
        const OwnedMatrix *matrix = &round->matrices.items[i];
        if (matrix->parameter < 0 || matrix->parameter >= plan->model.parameters.count)
            return refuse_table(walk, "a round", "names a parameter that does not exist");
        const Parameter *parameter = &plan->model.parameters.items[matrix->parameter];
        const Unit *unit = plan_unit_of(plan, parameter);
        if (!unit->muon || unit->round != index)
            return refuse_table(walk, parameter->name, "is in a round that its unit is not in");
        if (matrix->owner < 0 || matrix->owner >= plan->shards)
            return refuse_table(walk, parameter->name, "has an owner outside the shard group");
        int64_t in_place = unit->direction_offset + plan_parameter_range(plan, parameter).begin;
        int64_t end = matrix->offset + parameter_elements(parameter);
        if (plan->shards == 1
                ? matrix->offset != in_place
                : matrix->offset < ends[matrix->owner] || end > round->matrix_elements)
            return refuse_table(walk, parameter->name, "has no place of its own on its owner");
        ends[matrix->owner] = end;
        listings[matrix->parameter]++;
    }
    return STATUS_OK;
}

Status check_round_tables(Walk *walk) {
    const Plan *plan = walk->plan;
    int32_t *listings = POOL_NEW(&walk->pool, int32_t, plan->model.parameters.count);
    int64_t *ends = POOL_NEW(&walk->pool, int64_t, plan->shards);
    TRY(POOL_STATUS(&walk->pool, walk->error));
    TRY(check_units(walk));
    for (int32_t i = 0; i < plan->rounds.count; i++)
        TRY(check_owners(walk, i, listings, ends));
    for (int32_t i = 0; i < plan->model.parameters.count; i++) {
        const Parameter *parameter = &plan->model.parameters.items[i];
        if (plan_unit_of(plan, parameter)->muon && listings[i] != 1)
            return refuse_table(walk, parameter->name, "is not orthogonalised exactly once");
    }
    return STATUS_OK;
}

Value walk_direction(const Walk *walk, int32_t unit, bool orthogonal) {
    return (Value){
        .kind = VALUE_DIRECTION, .id = unit, .version = walk->step, .joined = orthogonal};
}

// Reads or writes this rank's shard of each of the round's units.
static Status visit_directions(Walk *walk, Access *access, int32_t round, Operand operand,
                               bool orthogonal) {
    const Plan *plan = walk->plan;
    int64_t size = plan_direction_size(plan);
    Place all = walk_locate(walk, operand);
    for (int32_t i = 0; i < plan->units.count; i++) {
        const Unit *unit = &plan->units.items[i];
        if (!unit->muon || unit->round != round)
            continue;
        int64_t begin = unit->direction_offset * size, bytes = unit->shard_elements * size;
        if (begin < 0 || begin + bytes > operand.bytes)
            return walk_refuse(walk, "has no room for the direction of %s", unit->name);
        Place place = {all.space, range_shift((Range){begin, begin + bytes}, all.bytes.begin)};
        TRY(access(walk, place,
                   value_at(walk_direction(walk, i, orthogonal), place, walk->shard * bytes)));
    }
    return STATUS_OK;
}

// Reads or writes the matrices that a rank owns.
static Status visit_matrices(Walk *walk, Access *access, int32_t round, Operand operand,
                             bool orthogonal) {
    const Plan *plan = walk->plan;
    if (plan->shards == 1)
        return visit_directions(walk, access, round, operand, orthogonal);
    Place place;
    TRY(locate_sized(walk, operand,
                     plan->rounds.items[round].matrix_elements * plan_direction_size(plan),
                     "the round's matrices", &place));
    Value value = {
        .kind = VALUE_MATRICES, .id = round, .version = walk->step, .joined = orthogonal};
    return access(walk, place, value_at(value, place, 0));
}

static Status check_orthogonalise(Walk *walk, const Instruction *instruction) {
    const Plan *plan = walk->plan;
    const Round *round = &plan->rounds.items[instruction->round];
    for (int32_t i = 0; i < round->matrices.count; i++) {
        const Parameter *matrix = &plan->model.parameters.items[round->matrices.items[i].parameter];
        if (instruction->workspace.bytes <
            plan->target.iteration_bytes(&plan->target, parameter_slice_rows(matrix),
                                         matrix->columns, muon_type(plan->options.precision)))
            return walk_refuse(walk, "has too small a workspace for %s", matrix->name);
    }
    TRY(read_settings(walk));
    TRY(visit_matrices(walk, walk_read, instruction->round, instruction->writes[0], false));
    return visit_matrices(walk, walk_write, instruction->round, instruction->writes[0], true);
}

Status check_round(Walk *walk, const Instruction *instruction) {
    int32_t round = instruction->round;
    if (round < 0 || round >= walk->plan->rounds.count)
        return walk_refuse(walk, "names no round");
    if (instruction->opcode == DO_ORTHOGONALISE)
        return check_orthogonalise(walk, instruction);
    if (walk->plan->shards == 1)
        return walk_refuse(walk, "moves matrices, though nothing is sharded");
    if (instruction->opcode == DO_TO_OWNERS) {
        TRY(visit_directions(walk, walk_read, round, instruction->reads[0], false));
        return visit_matrices(walk, walk_write, round, instruction->writes[0], false);
    }
    TRY(visit_matrices(walk, walk_read, round, instruction->reads[0], true));
    return visit_directions(walk, walk_write, round, instruction->writes[0], true);
}
