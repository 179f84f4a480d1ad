// Gives a home to everything that outlives a program: each unit's state, sharded and offloaded as
// the options say, and the step's few small buffers.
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

    // Offloaded weights are fetched for every use anyway, so no rank needs more than its share.
    bool whole_weights = options->sharding != SHARDING_FULL && !parameters_away;
    house(plan, unit, STATE_WEIGHTS, whole_weights, parameters_away);
    if (unit->frozen)
        return;
    if (options->precision == TYPE_FP32) {
        unit->homes[STATE_MASTER] = state_shard(plan, unit, STATE_WEIGHTS);
        unit->whole[STATE_MASTER] = plan->shards == 1;
    } else {
        house(plan, unit, STATE_MASTER, false, optimizer_away);
    }
    house(plan, unit, STATE_GRADIENT, options->sharding == SHARDING_OPTIMIZER, optimizer_away);
    if (options->optimizer == OPTIMIZER_ADAMW) {
        house(plan, unit, STATE_FIRST_MOMENT, false, optimizer_away);
        house(plan, unit, STATE_SECOND_MOMENT, false, optimizer_away);
    }
}

static Operand add_fixture(Plan *plan, const char *name, int64_t bytes) {
    return add_buffer(
        plan, (Buffer){.name = name, .kind = MEMORY_WORKSPACE, .persistent = true, .bytes = bytes});
}

Status house_state(Plan *plan, Error *error) {
    const PlanOptions *options = &plan->options;
    int64_t slots = (int64_t)options->micro_batch * options->length;
    plan->batch = add_fixture(plan, "batch", slots * (int64_t)sizeof(Slot));
    plan->settings = add_fixture(plan, "settings", sizeof(StepSettings));
    plan->loss = add_fixture(plan, "loss", sizeof(ExactSum));
    plan->squares = add_fixture(plan, "squares", sizeof(ExactSum));
    plan->clipping = add_fixture(plan, "clipping", sizeof(Clipping));
    for (int32_t i = 0; i < plan->evaluation.tensors.count; i++) {
        const Tensor *tensor = &plan->evaluation.tensors.items[i];
        if (tensor->role == TENSOR_LOGITS)
            plan->logits = add_fixture(plan, "logits", tensor->shape.width * type_size(TYPE_FP32));
    }
    int64_t scratch = size_max(4 * MIB, plan->target.collective_scratch_bytes);
    if (options->ranks > 1 && options->training)
        plan->scratch = add_fixture(plan, "scratch", size_max(scratch, options->ranks * KIB));
    for (int32_t i = 0; i < plan->units.count; i++)
        house_unit(plan, &plan->units.items[i]);
    return POOL_STATUS(&plan->pool, error);
}
