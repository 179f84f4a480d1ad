// Divides the parameters into units by the wrap policy, and lays each unit out flat.
#include "plan/passes.h"

// Every block, and a table unless it is tied: a tied one is needed at both ends of the model.
static void select_blocks(Plan *plan, bool *selected) {
    const Graph *graph = &plan->evaluation;
    int32_t *readers = POOL_NEW(&plan->pool, int32_t, graph->tensors.count);
    if (!readers)
        return;
    for (int32_t i = 0; i < graph->forward_count; i++) {
        for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
            if (graph->ops.items[i].inputs[slot] != NONE)
                readers[graph->ops.items[i].inputs[slot]]++;
        }
    }
    for (int32_t i = 0; i < graph->modules.count; i++)
        selected[i] = graph->modules.items[i].kind != MODULE_PLAIN;
    for (int32_t i = 0; i < graph->parameter_groups.count; i++) {
        const ParameterGroup *parameter_group = &graph->parameter_groups.items[i];
        if (readers[parameter_group->tensor] > 1 &&
            graph->modules.items[parameter_group->module].kind == MODULE_TABLE)
            selected[parameter_group->module] = false;
    }
}

// Innermost first, a module becomes a unit once enough parameters in it have none yet.
static void select_by_size(Plan *plan, bool *selected) {
    const Graph *graph = &plan->evaluation;
    int64_t *unwrapped = POOL_NEW(&plan->pool, int64_t, graph->modules.count);
    if (!unwrapped)
        return;
    for (int32_t i = 0; i < graph->parameter_groups.count; i++)
        unwrapped[graph->parameter_groups.items[i].module] +=
            graph->parameter_groups.items[i].elements;
    for (int32_t i = graph->modules.count - 1; i > 0; i--) {
        selected[i] = unwrapped[i] >= plan->options.wrap_size;
        if (!selected[i])
            unwrapped[graph->modules.items[i].parent] += unwrapped[i];
    }
}

static bool add_unit(Plan *plan, int32_t module, bool frozen) {
    const char *name = module == 0 ? "root" : plan->evaluation.modules.items[module].name;
    if (frozen && plan->options.training)
        name = pool_format(&plan->pool, "%s (frozen)", name);
    return ARRAY_PUSH(&plan->pool, &plan->units,
                      (Unit){.name = name, .module = module, .frozen = frozen});
}

Status form_units(Plan *plan, Error *error) {
    const Graph *graph = &plan->evaluation;
    bool *selected = POOL_NEW(&plan->pool, bool, graph->modules.count);
    // For each module, its trainable and its frozen unit, counted from 1.
    int32_t *numbers = POOL_NEW(&plan->pool, int32_t, 2 * (int64_t)graph->modules.count);
    plan->places = POOL_NEW(&plan->pool, ParameterGroupPlace, graph->parameter_groups.count);
    TRY(POOL_STATUS(&plan->pool, error));

    if (plan->options.wrap == WRAP_BLOCK)
        select_blocks(plan, selected);
    if (plan->options.wrap == WRAP_SIZE)
        select_by_size(plan, selected);
    if (plan->options.wrap == WRAP_GLOB)
        TRY(select_modules(graph, "--wrap", plan->options.wrap_glob, selected, error));

    for (int32_t i = 0; i < graph->parameter_groups.count; i++) {
        const ParameterGroup *parameter_group = &graph->parameter_groups.items[i];
        int32_t module = parameter_group->module;
        while (module != 0 && !selected[module])
            module = graph->modules.items[module].parent;
        bool frozen = parameter_group->frozen || !plan->options.training;
        int32_t *number = &numbers[2 * module + frozen];
        if (*number == 0) {
            if (!add_unit(plan, module, frozen))
                return FAIL_NO_MEMORY(error);
            *number = plan->units.count;
        }
        Unit *unit = &plan->units.items[*number - 1];
        plan->places[i] = (ParameterGroupPlace){*number - 1, unit->elements};
        unit->elements += round_up(parameter_group->elements, UNIT_ALIGNMENT);
        ARRAY_PUSH(&plan->pool, &unit->parameter_groups, i);
    }
    for (int32_t i = 0; i < plan->units.count; i++) {
        Unit *unit = &plan->units.items[i];
        unit->elements = round_up(unit->elements, (int64_t)UNIT_ALIGNMENT * plan->shards);
        unit->shard_elements = unit->elements / plan->shards;
    }
    return STATUS_OK;
}
