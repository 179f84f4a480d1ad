// Carries out the instructions that sweep over a unit's state, a parameter group at a time. The
// padding between groups holds anything.
#include "base/hash.h"
#include "base/random.h"
#include "runtime/internal.h"

// The part of one parameter group that an instruction works on.
typedef struct {
    const Runtime *runtime;
    const Instruction *instruction;
    const ParameterGroup *group;
    int64_t count;
    int64_t in_operands, in_group; // where it begins, in elements
} Part;

static void *address_in(const Part *part, Operand operand, DataType type) {
    char *start = runtime_address(part->runtime, operand);
    return start ? start + part->in_operands * type_size(type) : NULL;
}

// It depends on the step, the name and the element, and not on the layout. Micro-batches, each of
// which rounds the gradient, count back from the last, since every layout has that one.
static Noise noise_of(const Part *part, RoundedKind kind) {
    const Runtime *runtime = part->runtime;
    uint64_t name = hash_text(part->group->name, 0);
    RandomBlock block = random_block(runtime->rounding_key, (uint32_t)name, (uint32_t)(name >> 32),
                                     (uint32_t)kind, (uint32_t)runtime->micro_batches_left);
    return (Noise){block.words[0] + (uint32_t)part->in_group, block.words[1]};
}

// For a DO_MOMENTUM or a DO_UPDATE.
static UpdateLaunch update_of(const Part *part) {
    const Plan *plan = part->runtime->setup.plan;
    const Instruction *instruction = part->instruction;
    const Operand *reads = instruction->reads, *writes = instruction->writes;
    DataType type = plan->options.precision, state_type = plan->options.state_precision;
    UpdateLaunch launch = {.count = part->count,
                           .settings = runtime_address(part->runtime, plan->settings),
                           .clipping = runtime_address(part->runtime, reads[1]),
                           .decays = part->group->decays,
                           .type = type,
                           .state_type = state_type};
    for (RoundedKind kind = 0; kind < ROUNDED_GRADIENT; kind++)
        launch.noise[kind] = noise_of(part, kind);
    if (instruction->opcode == DO_MOMENTUM) {
        launch.gradient = address_in(part, reads[0], state_type);
        launch.first_moment = address_in(part, writes[MOMENTUM_FIRST_MOMENT], state_type);
        launch.direction = address_in(part, writes[MOMENTUM_DIRECTION], muon_type(type));
        return launch;
    }
    if (plan->units.items[instruction->unit].muon)
        launch.direction = address_in(part, reads[0], muon_type(type));
    else
        launch.gradient = address_in(part, reads[0], state_type);
    launch.master = address_in(part, writes[UPDATE_MASTER], plan_state_type(plan, STATE_MASTER));
    launch.first_moment = address_in(part, writes[UPDATE_FIRST_MOMENT], state_type);
    launch.second_moment = address_in(part, writes[UPDATE_SECOND_MOMENT], state_type);
    launch.weights = address_in(part, writes[UPDATE_WEIGHTS], type);
    return launch;
}

static void launch_part(const Part *part) {
    const Runtime *runtime = part->runtime;
    const Plan *plan = runtime->setup.plan;
    Device *device = runtime->setup.device;
    Opcode opcode = part->instruction->opcode;
    Operand from = part->instruction->reads[0], to = part->instruction->writes[0];
    DataType state_type = plan->options.state_precision;
    if (opcode == DO_ADD_SQUARES) {
        device->add_squares(device, address_in(part, from, state_type), state_type, part->count,
                            runtime_address(runtime, plan->settings), runtime_address(runtime, to));
    } else if (opcode == DO_ROUND || opcode == DO_WIDEN) {
        bool rounds = opcode == DO_ROUND;
        ConvertLaunch launch = {part->count, address_in(part, to, rounds ? TYPE_BF16 : TYPE_FP32),
                                address_in(part, from, rounds ? TYPE_FP32 : TYPE_BF16), rounds,
                                noise_of(part, ROUNDED_GRADIENT)};
        device->convert(device, &launch);
    } else {
        UpdateLaunch launch = update_of(part);
        device->update(device, &launch);
    }
}

// A conversion has no slice: its operands hold the whole unit, or this rank's shard.
static Range elements_of(const Runtime *runtime, const Instruction *instruction, const Unit *unit) {
    int64_t shard_start = runtime->shard * unit->shard_elements;
    if (range_size(instruction->slice) > 0)
        return range_shift(instruction->slice, shard_start);
    int64_t count =
        size_min(instruction->reads[0].bytes, instruction->writes[0].bytes) / type_size(TYPE_BF16);
    return range_shift((Range){0, count}, count == unit->elements ? 0 : shard_start);
}

void optimizer_launch(Runtime *runtime, const Instruction *instruction) {
    const Plan *plan = runtime->setup.plan;
    const Unit *unit = &plan->units.items[instruction->unit];
    Range elements = elements_of(runtime, instruction, unit);
    for (int32_t i = 0; i < unit->parameter_groups.count; i++) {
        int32_t group = unit->parameter_groups.items[i];
        Range all = plan_parameter_group_range(plan, group), own = range_intersect(elements, all);
        if (range_size(own) > 0)
            launch_part(&(Part){runtime, instruction, &plan->model.parameter_groups.items[group],
                                range_size(own), own.begin - elements.begin,
                                own.begin - all.begin});
    }
}
