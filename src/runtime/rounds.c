// Carries out the instructions of Muon's rounds, in which each rank has matrices of its own.
#include "runtime/internal.h"

// One rank's shard of the matrices that one rank owns.
typedef struct {
    int32_t holder, owner;
    int32_t next; // among the round's matrices
} Pair;

typedef struct {
    int64_t in_directions, in_matrices; // where it begins on the holder and on the owner
    int64_t bytes;                      // 0 once the pair has no more
} Piece;

static Piece next_piece(const Plan *plan, const Round *round, Pair *pair) {
    int64_t size = plan_direction_size(plan);
    while (pair->next < round->matrices.count) {
        const OwnedMatrix *matrix = &round->matrices.items[pair->next++];
        if (matrix->owner != pair->owner)
            continue;
        const Parameter *parameter = &plan->model.parameters.items[matrix->parameter];
        const Unit *unit = plan_unit_of(plan, parameter);
        Range whole = plan_parameter_range(plan, parameter);
        Range shard =
            range_shift((Range){0, unit->shard_elements}, pair->holder * unit->shard_elements);
        Range part = range_intersect(whole, shard);
        if (range_size(part) > 0)
            return (Piece){(unit->direction_offset + part.begin - shard.begin) * size,
                           (matrix->offset + part.begin - whole.begin) * size,
                           range_size(part) * size};
    }
    return (Piece){0};
}

// At each distance every rank sends up the ring and receives from below, so no rank is swamped. A
// pair's nth piece is in the nth call of that distance at both ends, so none waits for ever.
void rounds_exchange(Runtime *runtime, const Instruction *instruction) {
    const Plan *plan = runtime->setup.plan;
    Communicator *communicator = runtime->setup.communicator;
    const Round *round = &plan->rounds.items[instruction->round];
    char *source = runtime_address(runtime, instruction->reads[0]);
    char *destination = runtime_address(runtime, instruction->writes[0]);
    bool to_owners = instruction->opcode == DO_TO_OWNERS;
    int32_t own = runtime->shard;
    for (int32_t distance = 0; distance < plan->shards; distance++) {
        int32_t to = (own + distance) % plan->shards;
        int32_t from = (own + plan->shards - distance) % plan->shards;
        Pair sending = to_owners ? (Pair){own, to, 0} : (Pair){to, own, 0};
        Pair receiving = to_owners ? (Pair){from, own, 0} : (Pair){own, from, 0};
        for (;;) {
            Piece out = next_piece(plan, round, &sending), in = next_piece(plan, round, &receiving);
            if (out.bytes == 0 && in.bytes == 0)
                break;
            communicator->send_receive(
                communicator,
                (Transfer){source + (to_owners ? out.in_directions : out.in_matrices), out.bytes,
                           to},
                (Transfer){destination + (to_owners ? in.in_matrices : in.in_directions), in.bytes,
                           from});
        }
    }
}

void rounds_orthogonalise(Runtime *runtime, const Instruction *instruction) {
    const Plan *plan = runtime->setup.plan;
    const Round *round = &plan->rounds.items[instruction->round];
    char *matrices = runtime_address(runtime, instruction->writes[0]);
    for (int32_t i = 0; i < round->matrices.count; i++) {
        const OwnedMatrix *matrix = &round->matrices.items[i];
        const Parameter *parameter = &plan->model.parameters.items[matrix->parameter];
        OrthogonaliseLaunch launch = {
            .rows = parameter_slice_rows(parameter),
            .columns = parameter->columns,
            .type = muon_type(plan->options.precision),
            .settings = runtime_address(runtime, plan->settings),
            .direction = matrices + matrix->offset * plan_direction_size(plan),
            .workspace = runtime_address(runtime, instruction->workspace),
        };
        for (int64_t slice = 0;
             matrix->owner == runtime->shard && slice < parameter_slices(parameter); slice++) {
            runtime->setup.device->orthogonalise(runtime->setup.device, &launch);
            launch.direction =
                (char *)launch.direction + launch.rows * launch.columns * plan_direction_size(plan);
        }
    }
}
