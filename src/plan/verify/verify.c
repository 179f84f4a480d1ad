// Walks a plan's programs in the orders that a run can take them.
//
// After every step and evaluation it finds all state at home and up to date, and nothing else is
// carried from one to the next. So what holds for these few steps holds for any number.
#include "plan/verify/verify.h"

#include "plan/verify/form.h"
#include "plan/verify/shards.h"

static Status locate_lasting(const Walk *walk, Operand operand, Place *place) {
    *place = walk_locate(walk, operand);
    if (place->bytes.begin < 0 || place->bytes.end > walk->plan->persistent_bytes[place->space])
        return walk_refuse(walk, "finds %s outside the memory that lasts",
                           walk->plan->buffers.items[operand.buffer].name);
    return STATUS_OK;
}

// The host writes and reads between programs.
static Status host_write(Walk *walk, Operand operand, Value value) {
    Place place;
    TRY(locate_lasting(walk, operand, &place));
    return walk_write(walk, place, value_at(value, place, 0));
}

static Status host_read(Walk *walk, Operand operand, Value value) {
    Place place;
    TRY(locate_lasting(walk, operand, &place));
    return walk_read(walk, place, value_at(value, place, 0));
}

static Status visit_homes(Walk *walk, Status (*visit)(Walk *, Place, Value)) {
    const Plan *plan = walk->plan;
    for (int32_t index = 0; index < plan->units.count; index++) {
        const Unit *unit = &plan->units.items[index];
        for (StateKind kind = 0; kind < STATE_KIND_COUNT; kind++) {
            if (kind == STATE_GRADIENT || !unit->homes[kind].bytes)
                continue;
            Place place;
            TRY(locate_lasting(walk, unit->homes[kind], &place));
            int64_t skipped = unit->whole[kind] ? 0 : walk->shard * range_size(place.bytes);
            TRY(visit(walk, place, value_at(walk_state(walk, index, kind), place, skipped)));
        }
    }
    return STATUS_OK;
}

static Status walk_instructions(Walk *walk, Clock *clocks) {
    const Program *program = &walk->plan->programs[walk->program];
    Clock streams[STREAM_COUNT] = {walk->known, walk->known, walk->known};
    for (walk->at = 0; walk->at < program->count; walk->at++) {
        const Instruction *instruction = &program->items[walk->at];
        TRY(check_form(walk, instruction));
        Clock *clock = &streams[instruction->stream];
        for (int32_t i = 0; i < STREAM_COUNT; i++) {
            for (int32_t stream = 0; instruction->waits[i] != NONE && stream < STREAM_COUNT;
                 stream++)
                clock->latest[stream] =
                    size_max(clock->latest[stream], clocks[instruction->waits[i]].latest[stream]);
        }
        clock->latest[instruction->stream] = walk->base + walk->at + 1;
        walk->known = clocks[walk->at] = *clock;
        walk->stream = instruction->stream;
        TRY(walk->claims_shards ? walk_instruction_on_all_shards(walk, instruction)
                                : walk_instruction(walk, instruction));
    }
    return STATUS_OK;
}

// The host writes a graph's inputs before each micro-batch, and reads its outputs after it. A sum
// is read only at the end of the step.
static Status visit_ports(Walk *walk, TensorRole role, Status (*visit)(Walk *, Operand, Value)) {
    const Plan *plan = walk->plan;
    for (int32_t i = 0; walk->program != PROGRAM_UPDATE && i < plan->model.tensors.count; i++) {
        const Tensor *tensor = &walk_graph(walk)->tensors.items[i];
        if (tensor->role != role || tensor->shape.type == ELEMENT_SUM)
            continue;
        if (plan->ports[i].bytes != plan_tensor_bytes(plan, tensor))
            return walk_refuse(walk, "has the wrong size for %s", tensor->name);
        TRY(visit(walk, plan->ports[i], walk_tensor(walk, i)));
    }
    return STATUS_OK;
}

static Status walk_program(Walk *walk, ProgramKind kind, Clock *clocks) {
    const Plan *plan = walk->plan;
    walk->program = kind;
    walk->micro_batch_number += kind != PROGRAM_UPDATE;
    TRY(visit_ports(walk, TENSOR_INPUT, host_write));
    TRY(walk_instructions(walk, clocks));

    // The streams join, and only persistent memory is kept.
    walk->at = NONE;
    walk->base += plan->programs[kind].count;
    walk->known = (Clock){{walk->base, walk->base, walk->base}};
    for (Space space = 0; space < SPACE_COUNT; space++)
        TRY(walk_write(walk, (Place){space, {plan->persistent_bytes[space], INT64_MAX}},
                       (Value){0}));
    return visit_ports(walk, TENSOR_OUTPUT, host_read);
}

static Status read_loss(Walk *walk) {
    return host_read(walk, walk->plan->loss,
                     (Value){.kind = VALUE_LOSS,
                             .version = walk->step,
                             .terms = {0, walk->micro_batches},
                             .joined = walk->plan->options.ranks > 1});
}

// Walks a step of so many micro-batches, or with 0 an evaluation.
static Status walk_step(Walk *walk, int32_t micro_batches, Clock *clocks) {
    const Plan *plan = walk->plan;
    int32_t step = ++walk->step;
    TRY(host_write(walk, plan->settings, (Value){.kind = VALUE_SETTINGS, .version = step}));
    TRY(host_write(walk, plan->loss, (Value){.kind = VALUE_LOSS, .version = step}));
    TRY(host_write(walk, plan->squares, (Value){.kind = VALUE_SQUARES, .version = step}));
    walk->micro_batches = micro_batches ? micro_batches : 1;
    for (walk->micro_batch = 0; walk->micro_batch < walk->micro_batches; walk->micro_batch++)
        TRY(walk_program(walk,
                         micro_batches ? plan_micro_batch_program(walk->micro_batch, micro_batches)
                                       : PROGRAM_EVALUATE,
                         clocks));
    if (micro_batches) {
        TRY(visit_homes(walk, walk_read));
        TRY(walk_program(walk, PROGRAM_UPDATE, clocks));
        walk->updates++;
        TRY(host_read(walk, plan->clipping, (Value){.kind = VALUE_CLIPPING, .version = step}));
    }
    if (micro_batches || plan->model.tensors.items[plan->output].shape.type == ELEMENT_SUM)
        TRY(read_loss(walk));
    return visit_homes(walk, walk_read);
}

static Status walk_run(Walk *walk, Clock *clocks) {
    const Plan *plan = walk->plan;
    if (!memory_start(&walk->memory))
        return FAIL_NO_MEMORY(walk->error);
    TRY(visit_homes(walk, walk_write));
    TRY(walk_step(walk, 0, clocks));
    if (!plan->options.training)
        return STATUS_OK;
    // The middle program runs twice, to follow itself. The last step starts on an old gradient.
    TRY(walk_step(walk, plan->micro_batches > 1 ? 4 : 1, clocks));
    if (plan->micro_batches > 1)
        TRY(walk_step(walk, 2, clocks));
    return walk_step(walk, 1, clocks);
}

static Status read_graph(Walk *walk, Pool *pool) {
    const Plan *plan = walk->plan;
    const Graph *graph = plan->programs[PROGRAM_UPDATE].graph;
    walk->term_counts = POOL_NEW(pool, int32_t, graph->parameter_groups.count);
    walk->term_numbers = POOL_NEW(pool, int32_t, (int64_t)graph->ops.count * OP_MAX_OUTPUTS);
    walk->squares_before = POOL_NEW(pool, int64_t, plan->units.count + 1);
    TRY(POOL_STATUS(pool, walk->error));
    for (int32_t op = 0; op < graph->ops.count; op++) {
        for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
            int32_t output = graph->ops.items[op].outputs[slot];
            if (output != NONE && graph->tensors.items[output].role == TENSOR_PARAMETER_GRADIENT)
                walk->term_numbers[op * OP_MAX_OUTPUTS + slot] =
                    walk->term_counts[graph->tensors.items[output].parameter_group]++;
        }
    }
    for (int32_t i = 0; i < plan->units.count; i++) {
        const Unit *unit = &plan->units.items[i];
        walk->squares_before[i + 1] =
            walk->squares_before[i] + (unit->frozen ? 0 : unit->shard_elements);
    }
    return STATUS_OK;
}

static Status verify_shard(const Plan *plan, int32_t shard, bool claims_shards, Error *error) {
    Pool pool = {0};
    Walk walk = {.plan = plan,
                 .shard = shard,
                 .claims_shards = claims_shards,
                 .error = error,
                 .at = NONE,
                 .program = PROGRAM_EVALUATE};
    int64_t longest = 0;
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++)
        longest = size_max(longest, plan->programs[kind].count);
    Clock *clocks = POOL_NEW(&pool, Clock, longest);
    Status status = read_graph(&walk, &pool);
    if (status == STATUS_OK)
        status = walk_run(&walk, clocks);
    memory_free(&walk.memory);
    pool_free(&pool);
    return status;
}

static bool addresses_differ_by_rank(const Plan *plan) {
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        for (int32_t at = 0; at < plan->programs[kind].count; at++) {
            for (int32_t index = 0; index < OPERAND_COUNT; index++) {
                if (plan->programs[kind].items[at].operands[index].shard_stride)
                    return true;
            }
        }
    }
    return false;
}

// Addresses are linear in the rank, so one that is right for the first and the last is for all.
// One walk also keeps other buffers off the shards between.
Status plan_verify(const Plan *plan, Error *error) {
    TRY(verify_shard(plan, plan->shards - 1, false, error));
    return addresses_differ_by_rank(plan) ? verify_shard(plan, 0, true, error) : STATUS_OK;
}
