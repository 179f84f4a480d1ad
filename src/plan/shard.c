// Brings each unit's weights to the ops that read them, and takes its gradient home after the last
// op that adds to it. It sees only the list of ops, so replays are readers like any other.
#include "plan/passes.h"

// Instructions that are inserted at one place come in this order.
enum { BEFORE_REDUCING, REDUCING, AFTER_REDUCING };

enum { FLOAT_SIZE = sizeof(float) };

typedef struct {
    Operand weights;          // where ops read them now
    int32_t last_turn, phase; // of the latest reader
    Operand gradient;         // where ops write it
    int32_t first_term;       // the instruction that writes it first
    int32_t last_term;        // or NONE
} UnitUse;

typedef struct {
    Pass *pass;
    Plan *plan;
    bool first_micro_batch, last_micro_batch;
    int32_t load_lead; // instructions by which an offloaded gradient is prefetched
    UnitUse *uses;
    bool *has_term; // by parameter group

    // A turn is a stretch of ops on one module's units. Prefetching counts in turns. A turn without
    // a matmul is too short to hide anything, and runs on into the next.
    ARRAY(int32_t) turn_starts;
    int32_t turn_module;
    bool turn_has_matmul;
} Sharder;

static Operand add_transient(Plan *plan, const Unit *unit, MemoryKind kind, int64_t bytes) {
    return add_buffer(plan, (Buffer){.name = unit->name, .kind = kind, .bytes = bytes});
}

static void note_turn(Sharder *sharder, const Unit *unit, int32_t at) {
    if (sharder->turn_starts.count == 0 ||
        (unit->module != sharder->turn_module && sharder->turn_has_matmul)) {
        ARRAY_PUSH(&sharder->pass->pool, &sharder->turn_starts, at);
        sharder->turn_has_matmul = false;
    }
    sharder->turn_module = unit->module;
}

static void gather_unit(Sharder *sharder, int32_t index, int32_t position, int32_t priority) {
    Plan *plan = sharder->plan;
    const Unit *unit = &plan->units.items[index];
    int64_t bytes = unit->elements * plan_state_size(plan, STATE_WEIGHTS);
    Operand whole = add_transient(plan, unit, MEMORY_GATHERED, bytes);
    insert_gather(sharder->pass, position, priority, index, unit->homes[STATE_WEIGHTS], whole);
    sharder->uses[index].weights = whole;
}

// Gives a unit's whole weights for the op at `at`: its previous reader's, or newly gathered ones.
static Operand find_weights(Sharder *sharder, int32_t index, int32_t at) {
    const Plan *plan = sharder->plan;
    const PlanOptions *options = &plan->options;
    const Unit *unit = &plan->units.items[index];
    if (unit->whole[STATE_WEIGHTS] && !operand_is_offloaded(plan, unit->homes[STATE_WEIGHTS]))
        return unit->homes[STATE_WEIGHTS];
    note_turn(sharder, unit, at);
    if (sharder->pass->pool.failed)
        return (Operand){0};

    UnitUse *use = &sharder->uses[index];
    int32_t phase = sharder->pass->program->items[at].phase;
    int32_t turn = sharder->turn_starts.count - 1;
    int32_t ahead =
        phase == 0 ? options->forward_prefetch : options->backward_prefetch == PREFETCH_PRE;
    int32_t prefetch_turn = turn > ahead ? turn - ahead : 0;
    // Releasing gains nothing if the next gather would begin at once.
    bool needed_again_soon = prefetch_turn <= use->last_turn + (ahead > 0);
    if (!use->weights.bytes || (options->reshard && phase != use->phase && !needed_again_soon)) {
        bool post = phase > 0 && options->backward_prefetch == PREFETCH_POST;
        gather_unit(sharder, index, ahead ? sharder->turn_starts.items[prefetch_turn] : at,
                    post ? BEFORE_REDUCING : AFTER_REDUCING);
    }
    use->last_turn = turn;
    use->phase = phase;
    return use->weights;
}

// Says whether ops and reductions can add to a unit's gradient in its home.
static bool is_at_hand(const Plan *plan, const Unit *unit) {
    return plan->options.state_precision == TYPE_FP32 &&
           !operand_is_offloaded(plan, unit->homes[STATE_GRADIENT]);
}

static Operand find_gradient(Sharder *sharder, int32_t index, int32_t at) {
    Plan *plan = sharder->plan;
    const Unit *unit = &plan->units.items[index];
    UnitUse *use = &sharder->uses[index];
    if (use->last_term == NONE) {
        use->gradient =
            unit->whole[STATE_GRADIENT] && is_at_hand(plan, unit)
                ? unit->homes[STATE_GRADIENT]
                : add_transient(plan, unit, MEMORY_UNREDUCED, unit->elements * FLOAT_SIZE);
        use->first_term = at;
    }
    use->last_term = at;
    return use->gradient;
}

static void bind_parameters(Sharder *sharder, Instruction *instruction, int32_t at) {
    const Plan *plan = sharder->plan;
    const Graph *graph = sharder->pass->program->graph;
    const Op *op = &graph->ops.items[instruction->op];
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
        int32_t parameter_group = graph_parameter_group_of(graph, op->inputs[slot]);
        if (parameter_group == NONE)
            continue;
        Operand weights = find_weights(sharder, plan->places[parameter_group].unit, at);
        instruction->reads[slot] =
            operand_part(weights, plan_parameter_group_range(plan, parameter_group),
                         plan_state_size(plan, STATE_WEIGHTS));
    }
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
        int32_t parameter_group = graph_parameter_group_of(graph, op->outputs[slot]);
        if (parameter_group == NONE)
            continue;
        int32_t unit = plan->places[parameter_group].unit;
        Operand gradient = find_gradient(sharder, unit, at);
        instruction->writes[slot] =
            operand_part(gradient, plan_parameter_group_range(plan, parameter_group), FLOAT_SIZE);
        bool holds_earlier_micro_batches =
            plan->units.items[unit].whole[STATE_GRADIENT] && !sharder->first_micro_batch;
        instruction->accumulate[slot] =
            sharder->has_term[parameter_group] || holds_earlier_micro_batches;
        sharder->has_term[parameter_group] = true;
    }
    sharder->turn_has_matmul |= op_describe(op->kind)->flops != NULL;
}

// Queues a reduction behind the unit's last term. It may run beside the next `linger` ops.
static void queue_reduction(Sharder *sharder, Instruction reduce, int32_t linger) {
    reduce.linger = linger;
    reduce.workspace = sharder->plan->scratch;
    insert_later(sharder->pass, sharder->uses[reduce.unit].last_term + 1, REDUCING, reduce);
}

// Fills `kept` from the gradient's home. Ops add to a whole gradient at once, while a shard is not
// needed before the reduction.
static void fetch_gradient(Sharder *sharder, int32_t index, Operand kept) {
    Plan *plan = sharder->plan;
    const Unit *unit = &plan->units.items[index];
    const UnitUse *use = &sharder->uses[index];
    bool whole = unit->whole[STATE_GRADIENT], widens = plan->options.state_precision != TYPE_FP32;
    Operand from = unit->homes[STATE_GRADIENT];
    if (operand_is_offloaded(plan, from)) {
        Operand loaded = widens ? add_transient(plan, unit, MEMORY_UNREDUCED, from.bytes) : kept;
        int32_t position = (int32_t)size_max(0, use->first_term - (whole ? sharder->load_lead : 0));
        insert_later(sharder->pass, position, AFTER_REDUCING,
                     new_move(DO_LOAD, index, from, loaded));
        from = loaded;
    }
    if (widens)
        insert_later(sharder->pass, whole ? use->first_term : use->last_term + 1,
                     whole ? AFTER_REDUCING : BEFORE_REDUCING,
                     new_move(DO_WIDEN, index, from, kept));
}

// Puts `kept` in `home`, once any reduction has had its `linger` ops, so that rounding holds no op
// up.
static void put_gradient(Sharder *sharder, int32_t index, Operand kept, Operand home, bool reduced,
                         int32_t linger) {
    Plan *plan = sharder->plan;
    const Program *program = sharder->pass->program;
    bool offloaded = operand_is_offloaded(plan, home);
    int32_t position = sharder->uses[index].last_term + 1, priority = REDUCING;
    if (plan->options.state_precision != TYPE_FP32) {
        for (int32_t ops = reduced ? linger : 0; ops > 0; position++, priority = BEFORE_REDUCING)
            ops -= program->items[position].opcode == DO_OP;
        Operand rounded =
            offloaded ? add_transient(plan, &plan->units.items[index], MEMORY_UNREDUCED, home.bytes)
                      : home;
        insert_later(sharder->pass, position, priority, new_move(DO_ROUND, index, kept, rounded));
        kept = rounded;
    }
    Instruction store = new_move(DO_STORE, index, kept, home);
    store.linger = linger;
    if (offloaded)
        insert_later(sharder->pass, position, priority, store);
}

static void take_gradient_home(Sharder *sharder, int32_t index, int32_t linger) {
    Plan *plan = sharder->plan;
    const Unit *unit = &plan->units.items[index];
    const UnitUse *use = &sharder->uses[index];
    Operand home = unit->homes[STATE_GRADIENT];
    bool whole = unit->whole[STATE_GRADIENT], at_hand = is_at_hand(plan, unit);
    bool last = sharder->last_micro_batch;

    // `kept` stands in for the home, in fp32 on the device, and `shard` is this rank's part of it.
    Operand kept =
        whole     ? use->gradient
        : at_hand ? home
                  : add_transient(plan, unit, MEMORY_UNREDUCED, unit->shard_elements * FLOAT_SIZE);
    Operand shard = whole ? operand_own_shard(plan, kept) : kept;

    if (!at_hand && !sharder->first_micro_batch)
        fetch_gradient(sharder, index, kept);
    bool scatters = plan->shards > 1 && (!whole || last);
    if (scatters) {
        Instruction reduce = new_instruction(DO_REDUCE, index);
        reduce.writes[0] = shard;
        reduce.writes[1] = use->gradient;
        reduce.accumulate[0] = !whole && !sharder->first_micro_batch;
        queue_reduction(sharder, reduce, linger);
    }
    bool joins = plan->options.ranks > plan->shards && last;
    if (joins) {
        Instruction reduce = new_instruction(DO_REDUCE_REPLICAS, index);
        reduce.writes[0] = shard;
        reduce.rank_group = GROUP_REPLICAS;
        queue_reduction(sharder, reduce, linger);
    }
    if (!at_hand)
        put_gradient(sharder, index, last ? shard : kept,
                     last ? state_shard(plan, unit, STATE_GRADIENT) : home, scatters || joins,
                     linger);
}

// Each unit's reduction has until the next one's begins, so at most two gradients are whole. Under
// Muon a block's vectors are a unit of their own, which is too small to count as the next.
static void reduce_gradients(Sharder *sharder, int32_t *ops_until_next, bool *has_muon_unit) {
    const Plan *plan = sharder->plan;
    const Program *program = sharder->pass->program;
    for (int32_t i = 0; i < plan->units.count; i++)
        has_muon_unit[plan->units.items[i].module] |= plan->units.items[i].muon;
    for (int32_t i = 0; i < plan->units.count; i++) {
        const Unit *unit = &plan->units.items[i];
        bool is_small = !unit->muon && unit->module != 0 && has_muon_unit[unit->module];
        if (sharder->uses[i].last_term != NONE && !is_small)
            ops_until_next[sharder->uses[i].last_term] = 1;
    }
    for (int32_t at = program->count - 1, ops = 0; at >= 0; at--) {
        bool ends_unit = ops_until_next[at];
        ops_until_next[at] = ops;
        ops = (ends_unit ? 0 : ops) + (program->items[at].opcode == DO_OP);
    }
    bool overlaps = plan->options.backward_prefetch != PREFETCH_OFF;
    for (int32_t i = plan->units.count - 1; i >= 0; i--) {
        if (sharder->uses[i].last_term != NONE)
            take_gradient_home(sharder, i,
                               overlaps ? ops_until_next[sharder->uses[i].last_term] : 0);
    }
}

Status gather_weights_and_reduce_gradients(Pass *pass, Error *error) {
    Plan *plan = pass->plan;
    Program *program = pass->program;
    const Graph *graph = program->graph;
    Sharder sharder = {
        .pass = pass,
        .plan = plan,
        .first_micro_batch = pass->kind == PROGRAM_ONLY || pass->kind == PROGRAM_FIRST,
        .last_micro_batch = pass->kind == PROGRAM_ONLY || pass->kind == PROGRAM_LAST,
        .uses = POOL_NEW(&pass->pool, UnitUse, plan->units.count),
        .has_term = POOL_NEW(&pass->pool, bool, graph->parameter_groups.count),
        .load_lead = plan->options.backward_prefetch == PREFETCH_PRE ? block_op_count(graph) : 0,
    };
    int32_t *ops_until_next = POOL_NEW(&pass->pool, int32_t, program->count);
    bool *has_muon_unit = POOL_NEW(&pass->pool, bool, graph->modules.count);
    TRY(POOL_STATUS(&pass->pool, error));
    for (int32_t i = 0; i < plan->units.count; i++)
        sharder.uses[i].last_term = NONE;
    for (int32_t at = 0; at < program->count; at++) {
        if (program->items[at].opcode == DO_OP)
            bind_parameters(&sharder, &program->items[at], at);
    }
    reduce_gradients(&sharder, ops_until_next, has_muon_unit);
    if (pass->kind == PROGRAM_EVALUATE && plan->options.ranks > 1)
        insert_later(pass, program->count, AFTER_REDUCING, new_join(plan->loss, GROUP_WORLD));
    return STATUS_OK;
}
