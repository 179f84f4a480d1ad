// Gives a home to everything that outlives a program: each unit's state, sharded and offloaded as
// the options say, the graphs' inputs, outputs and state, and the step's few small buffers.
#include "base/exact_sum.h"
#include "graph/step.h"
#include "plan/passes.h"

static void house(Plan *plan, Unit *unit, StateKind kind, bool whole, bool offloaded) {
    static const MemoryKind memory_kinds[STATE_KIND_COUNT] = {
        MEMORY_WEIGHTS, MEMORY_MASTER, MEMORY_GRADIENTS, MEMORY_OPTIMIZER, MEMORY_OPTIMIZER};
    int64_t elements = whole ? unit->elements : unit->shard_elements;
    unit->whole[kind] = whole || plan->shards == 1;
    unit->homes[kind] = add_buffer(plan, (Buffer){
                                             .name = unit->name,
                                             .kind = memory_kinds[kind],
                                             .space = offloaded ? SPACE_OFFLOAD : SPACE_DEVICE,
                                             .persistent = true,
                                             .bytes = elements * plan_state_size(plan, kind),
                                         });
}

static void house_unit(Plan *plan, Unit *unit) {
    const PlanOptions *options = &plan->options;
    bool parameters_away = options->offload & OFFLOAD_PARAMETERS;
    bool optimizer_away = options->offload & OFFLOAD_OPTIMIZER;

    // Offloaded weights are fetched for every use anyway, so no rank needs more than its shard.
    bool whole_weights = options->sharding != SHARDING_FULL && !parameters_away;
    house(plan, unit, STATE_WEIGHTS, whole_weights, parameters_away);
    if (unit->frozen)
        return;
    if (!plan_has_master(plan)) {
        unit->homes[STATE_MASTER] = state_shard(plan, unit, STATE_WEIGHTS);
        unit->whole[STATE_MASTER] = plan->shards == 1;
    } else {
        house(plan, unit, STATE_MASTER, false, optimizer_away);
    }
    house(plan, unit, STATE_GRADIENT, options->sharding == SHARDING_OPTIMIZER, optimizer_away);
    if (options->optimizer != OPTIMIZER_SGD)
        house(plan, unit, STATE_FIRST_MOMENT, false, optimizer_away);
    if (plan_uses_adamw(plan, unit))
        house(plan, unit, STATE_SECOND_MOMENT, false, optimizer_away);
}

static Operand add_fixture(Plan *plan, const char *name, int64_t bytes) {
    return add_buffer(
        plan, (Buffer){.name = name, .kind = MEMORY_WORKSPACE, .persistent = true, .bytes = bytes});
}

// The one output that is a sum lies in the step's own, which the host clears and the ranks join.
static void house_ports(Plan *plan, const Graph *graph) {
    for (int32_t i = 0; i < plan->model.tensors.count; i++) {
        const Tensor *tensor = &graph->tensors.items[i];
        if (plan->ports[i].bytes || (tensor->role != TENSOR_INPUT &&
                                     tensor->role != TENSOR_OUTPUT && tensor->role != TENSOR_STATE))
            continue;
        plan->ports[i] = tensor->shape.type == ELEMENT_SUM
                             ? plan->loss
                             : add_fixture(plan, tensor->name, plan_tensor_bytes(plan, tensor));
    }
}

Status house_state(Plan *plan, Error *error) {
    const PlanOptions *options = &plan->options;
    plan->ports = POOL_NEW(&plan->pool, Operand, plan->model.tensors.count);
    TRY(POOL_STATUS(&plan->pool, error));
    if (options->lender)
        borrow_weights(plan);
    for (int32_t i = 0; !options->lender && i < plan->units.count; i++)
        house_unit(plan, &plan->units.items[i]);
    int64_t state_end = plan->persistent_bytes[SPACE_DEVICE];
    plan->settings = add_fixture(plan, "settings", sizeof(StepSettings));
    plan->loss = add_fixture(plan, "loss", LOSS_SUM_COUNT * sizeof(ExactSum));
    plan->squares = add_fixture(plan, "squares", sizeof(ExactSum));
    plan->clipping = add_fixture(plan, "clipping", sizeof(Clipping));
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++)
        house_ports(plan, plan->programs[kind].graph);
    plan->batch = plan->ports[plan->model.batch];
    int64_t scratch = size_max(4 * MIB, plan->target.collective_scratch_bytes);
    if (options->ranks > 1 && options->training)
        plan->scratch = add_fixture(plan, "scratch", size_max(scratch, options->ranks * KIB));
    // A guest that generates takes over the KV cache of a lender that was planned to.
    plan->kept_bytes = options->sequences ? state_end : plan->persistent_bytes[SPACE_DEVICE];
    return POOL_STATUS(&plan->pool, error);
}
