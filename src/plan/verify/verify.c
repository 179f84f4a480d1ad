// Walks a plan's programs in the orders that a run can take them.
//
// After every step and evaluation it finds all state at home and up to date, and nothing else is
// carried from one to the next. So what holds for these few steps holds for any number.
#include "plan/verify/verify.h"

#include "plan/verify/walk.h"

// The host reads and writes between programs. The operand begins `skipped` bytes into the value.
static Status host_access(Walk *walk, Access *access, Operand operand, Value value,
                          int64_t skipped) {
    Place place = walk_locate(walk, operand);
    if (place.bytes.begin < 0 || place.bytes.end > walk->plan->persistent_bytes[place.space])
        return walk_refuse(walk, "finds %s outside the memory that lasts",
                           walk->plan->buffers.items[operand.buffer].name);
    if (walk_is_split(walk, place))
        return walk_refuse(walk, "finds %s across the end of the lender's arena",
                           walk->plan->buffers.items[operand.buffer].name);
    return access(walk, place, value_at(value, place, skipped));
}

// Reads or writes one of the step's small buffers.
static Status visit_fixture(Walk *walk, Access *access, Operand operand, ValueKind kind) {
    return host_access(walk, access, operand, (Value){.kind = kind, .version = walk->step}, 0);
}

static Status visit_homes(Walk *walk, Access *access) {
    const Plan *plan = walk->plan;
    for (int32_t index = 0; index < plan->units.count; index++) {
        const Unit *unit = &plan->units.items[index];
        for (StateKind kind = 0; kind < STATE_KIND_COUNT; kind++) {
            Operand home = unit->homes[kind];
            int64_t skipped = unit->whole[kind] ? 0 : walk->shard * home.bytes;
            if (kind != STATE_GRADIENT && home.bytes)
                TRY(host_access(walk, access, home, walk_state(walk, index, kind), skipped));
        }
    }
    return STATUS_OK;
}

static Status walk_instructions(Walk *walk) {
    const Program *program = &walk->plan->programs[walk->program];
    Clock *clocks = POOL_NEW(&walk->pool, Clock, program->count);
    TRY(POOL_STATUS(&walk->pool, walk->error));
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
// is read only at the end of the step. State is visited likewise, since it must last.
static Status visit_ports(Walk *walk, TensorRole role, Access *access) {
    const Plan *plan = walk->plan;
    for (int32_t i = 0; walk->program != PROGRAM_UPDATE && i < plan->model.tensors.count; i++) {
        const Tensor *tensor = &walk_graph(walk)->tensors.items[i];
        if (tensor->role != role || tensor->shape.type == ELEMENT_SUM)
            continue;
        if (plan->ports[i].bytes != plan_tensor_bytes(plan, tensor))
            return walk_refuse(walk, "has the wrong size for %s", tensor->name);
        TRY(host_access(walk, access, plan->ports[i], walk_tensor(walk, i), 0));
    }
    return STATUS_OK;
}

static Status walk_program(Walk *walk, ProgramKind kind) {
    const Plan *plan = walk->plan;
    walk->program = kind;
    walk->micro_batch_number += kind != PROGRAM_UPDATE;
    TRY(visit_ports(walk, TENSOR_INPUT, walk_write));
    TRY(walk_instructions(walk));

    // The streams join, and only persistent memory is kept.
    walk->at = NONE;
    walk->base += plan->programs[kind].count;
    walk->known = (Clock){{walk->base, walk->base, walk->base}};
    for (Space space = 0; space < SPACE_COUNT; space++)
        TRY(walk_write(walk, (Place){space, {plan->persistent_bytes[space], INT64_MAX}},
                       (Value){0}));
    TRY(visit_ports(walk, TENSOR_STATE, walk_read));
    return visit_ports(walk, TENSOR_OUTPUT, walk_read);
}

static Status begin_step(Walk *walk, int32_t micro_batches) {
    const Plan *plan = walk->plan;
    walk->step++;
    walk->micro_batch = 0;
    walk->micro_batches = micro_batches;
    TRY(visit_fixture(walk, walk_write, plan->settings, VALUE_SETTINGS));
    TRY(visit_fixture(walk, walk_write, plan->loss, VALUE_LOSS));
    return visit_fixture(walk, walk_write, plan->squares, VALUE_SQUARES);
}

static Status read_loss(Walk *walk) {
    Value loss = {.kind = VALUE_LOSS,
                  .version = walk->step,
                  .terms = {0, walk->micro_batches},
                  .joined = walk->plan->options.ranks > 1};
    return host_access(walk, walk_read, walk->plan->loss, loss, 0);
}

static Status walk_forward_pass(Walk *walk, ProgramKind kind) {
    TRY(begin_step(walk, 1));
    TRY(walk_program(walk, kind));
    if (kind == PROGRAM_EVALUATE)
        TRY(read_loss(walk));
    return visit_homes(walk, walk_read);
}

static Status walk_step(Walk *walk, int32_t micro_batches) {
    TRY(begin_step(walk, micro_batches));
    for (; walk->micro_batch < micro_batches; walk->micro_batch++)
        TRY(walk_program(walk, plan_micro_batch_program(walk->micro_batch, micro_batches)));
    TRY(visit_homes(walk, walk_read));
    TRY(walk_program(walk, PROGRAM_UPDATE));
    walk->updates++;
    TRY(visit_fixture(walk, walk_read, walk->plan->clipping, VALUE_CLIPPING));
    TRY(read_loss(walk));
    return visit_homes(walk, walk_read);
}

static Status read_graph(Walk *walk) {
    Pool *pool = &walk->pool;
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

// A guest finds the weights where its lender's own plan says that they are, and nothing else.
static Status begin_guest(Walk *walk) {
    const Plan *plan = walk->plan, *lender = plan->options.lender;
    if (plan->shards != lender->shards || plan->options.precision != lender->options.precision ||
        plan->space_bytes[SPACE_OFFLOAD] > lender->space_bytes[SPACE_OFFLOAD])
        return FAIL(walk->error, STATUS_FAILED,
                    "the verifier refuses the plan: it does not match its lender");
    for (int32_t index = 0; index < lender->units.count; index++) {
        const Unit *unit = &lender->units.items[index];
        Operand home = unit->homes[STATE_WEIGHTS];
        int64_t begin = plan_operand_offset(lender, home, walk->shard);
        Place place = {lender->buffers.items[home.buffer].space, {begin, begin + home.bytes}};
        int64_t skipped = unit->whole[STATE_WEIGHTS] ? 0 : walk->shard * home.bytes;
        TRY(walk_write(walk, place,
                       value_at(walk_state(walk, index, STATE_WEIGHTS), place, skipped)));
    }
    walk->read_only[SPACE_DEVICE] = lender->kept_bytes;
    walk->read_only[SPACE_OFFLOAD] = lender->persistent_bytes[SPACE_OFFLOAD];
    TRY(walk_program(walk, PROGRAM_UPDATE));
    return visit_homes(walk, walk_read);
}

static Status walk_run(Walk *walk) {
    const Plan *plan = walk->plan;
    if (!memory_start(&walk->memory))
        return FAIL_NO_MEMORY(walk->error);
    TRY(read_graph(walk));
    TRY(check_round_tables(walk));
    TRY(plan->options.lender ? begin_guest(walk) : visit_homes(walk, walk_write));
    // Generation runs twice, so that it follows itself.
    if (plan->options.sequences) {
        walk->program = PROGRAM_PREDICT;
        TRY(visit_ports(walk, TENSOR_STATE, walk_write));
        TRY(walk_forward_pass(walk, PROGRAM_PREDICT));
    }
    for (ProgramKind kind = PROGRAM_EVALUATE; kind < PROGRAM_KIND_COUNT; kind++)
        if (plan_has_forward_program(plan, kind))
            TRY(walk_forward_pass(walk, kind));
    if (!plan->options.training)
        return STATUS_OK;
    // The middle program runs twice, to follow itself. The last step starts on an old gradient.
    TRY(walk_step(walk, plan->micro_batches > 1 ? 4 : 1));
    if (plan->micro_batches > 1)
        TRY(walk_step(walk, 2));
    return walk_step(walk, 1);
}

static Status verify_shard(const Plan *plan, int32_t shard, bool claims_shards, Error *error) {
    Walk walk = {.plan = plan,
                 .shard = shard,
                 .claims_shards = claims_shards,
                 .error = error,
                 .at = NONE,
                 .program = PROGRAM_EVALUATE};
    Status status = walk_run(&walk);
    memory_free(&walk.memory);
    pool_free(&walk.pool);
    return status;
}

static bool addresses_differ_by_rank(const Plan *plan) {
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        for (int32_t at = 0; at < plan->programs[kind].count; at++) {
            for (int32_t index = 0; index < OPERAND_COUNT; index++) {
                if (plan->programs[kind].items[at].operands[index].in_own_shard)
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
