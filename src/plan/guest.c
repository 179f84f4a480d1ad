// Plans a guest, which runs between another plan's programs. It reads that lender's weights where
// they lie, or gathers them once into copies, and puts what else it needs in the lender's idle
// memory as far as that goes.
#include "plan/passes.h"

PlanOptions plan_as_guest(const Plan *lender) {
    const PlanOptions *lent = &lender->options;
    return (PlanOptions){.prediction = OUTPUT_LOGITS,
                         .lender = lender,
                         .batch_rows = lent->ranks,
                         .micro_batch = 1,
                         .ranks = lent->ranks,
                         .shard_group = lent->shard_group,
                         .sharding = lent->sharding,
                         .precision = lent->precision,
                         .reshard = lent->reshard,
                         .forward_prefetch = lent->forward_prefetch};
}

int64_t plan_guest_bytes(const Plan *guest) {
    const int64_t *own = guest->totals.memory, *lent = guest->options.lender->totals.memory;
    return plan_own_arena_bytes(guest) + size_max(0, own[MEMORY_OVERHEAD] - lent[MEMORY_OVERHEAD]);
}

Status borrow_units(Plan *plan, Error *error) {
    const Plan *lender = plan->options.lender;
    plan->places = lender->places;
    for (int32_t i = 0; i < lender->units.count; i++) {
        const Unit *lent = &lender->units.items[i];
        ARRAY_PUSH(&plan->pool, &plan->units,
                   (Unit){.name = lent->name,
                          .module = lent->module,
                          .frozen = true,
                          .elements = lent->elements,
                          .shard_elements = lent->shard_elements,
                          .parameter_groups = lent->parameter_groups});
    }
    return POOL_STATUS(&plan->pool, error);
}

static Operand borrow(Plan *plan, Operand lent) {
    if (!ARRAY_PUSH(&plan->pool, &plan->buffers, plan->options.lender->buffers.items[lent.buffer]))
        return (Operand){0};
    lent.buffer = plan->buffers.count - 1;
    return lent;
}

void borrow_weights(Plan *plan) {
    const Plan *lender = plan->options.lender;
    plan->persistent_bytes[SPACE_DEVICE] = lender->kept_bytes;
    plan->persistent_bytes[SPACE_OFFLOAD] = lender->persistent_bytes[SPACE_OFFLOAD];
    memcpy(plan->space_bytes, plan->persistent_bytes, sizeof plan->space_bytes);
    for (int32_t i = 0; i < plan->units.count; i++) {
        const Unit *lent = &lender->units.items[i];
        Unit *unit = &plan->units.items[i];
        Operand home = unit->homes[STATE_WEIGHTS] = borrow(plan, lent->homes[STATE_WEIGHTS]);
        unit->whole[STATE_WEIGHTS] = lent->whole[STATE_WEIGHTS];
        bool is_ready = lent->whole[STATE_WEIGHTS] && !operand_is_offloaded(plan, home);
        if (is_ready || !plan->options.copies_weights)
            continue;
        Buffer copy = {.name = unit->name,
                       .kind = MEMORY_GATHERED,
                       .persistent = true,
                       .bytes = unit->elements * plan_state_size(plan, STATE_WEIGHTS)};
        unit->source = home;
        unit->homes[STATE_WEIGHTS] = add_buffer(plan, copy);
        unit->whole[STATE_WEIGHTS] = true;
    }
}

Status schedule_copies(Pass *pass, Error *error) {
    (void)error;
    for (int32_t i = 0; i < pass->plan->units.count; i++) {
        const Unit *unit = &pass->plan->units.items[i];
        if (unit->source.bytes)
            insert_gather(pass, 0, 0, i, unit->source, unit->homes[STATE_WEIGHTS]);
    }
    return STATUS_OK;
}
