// Divides the parameters into units by the wrap policy, and lays each unit out flat.
#include "plan/passes.h"

// Selects every block, and each table unless it is tied: a tied one is needed at both ends of the
// model.
static void select_blocks(const Graph *graph, bool *selected) {
    for (int32_t i = 0; i < graph->modules.count; i++)
        selected[i] = graph->modules.items[i].kind != MODULE_PLAIN;
    for (const Op *op = graph->ops.items; op < graph->ops.items + graph->forward_count; op++) {
        for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
            int32_t read = graph_parameter_group_of(graph, op->inputs[slot]);
            int32_t owner = read == NONE ? op->module : graph->parameter_groups.items[read].module;
            if (owner != op->module && graph->modules.items[owner].kind == MODULE_TABLE)
                selected[owner] = false;
        }
    }
}

// Innermost first, a module becomes a unit once enough of its parameters are in no unit yet.
static void select_by_size(Plan *plan, bool *selected) {
    const Graph *graph = &plan->model;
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

// These keep different state, so a module has a unit for each.
typedef enum { UNIT_TRAINED, UNIT_FROZEN, UNIT_MUON, UNIT_KIND_COUNT } UnitKind;

static UnitKind unit_kind(const Plan *plan, int32_t parameter_group) {
    if (plan->model.parameter_groups.items[parameter_group].frozen || !plan->options.training)
        return UNIT_FROZEN;
    bool muon = plan->options.optimizer == OPTIMIZER_MUON &&
                graph_block_of_matrices(&plan->model, parameter_group) != NONE;
    return muon ? UNIT_MUON : UNIT_TRAINED;
}

static bool add_unit(Plan *plan, int32_t module, UnitKind kind) {
    bool frozen = kind == UNIT_FROZEN, muon = kind == UNIT_MUON;
    const char *name = module == 0 ? "root" : plan->model.modules.items[module].name;
    if (kind != UNIT_TRAINED && plan->options.training)
        name = pool_format(&plan->pool, "%s (%s)", name, frozen ? "frozen" : "Muon");
    return ARRAY_PUSH(&plan->pool, &plan->units,
                      (Unit){.name = name, .module = module, .frozen = frozen, .muon = muon});
}

Status form_units(Plan *plan, Error *error) {
    if (plan->options.lender)
        return borrow_units(plan, error);
    const Graph *graph = &plan->model;
    bool *selected = POOL_NEW(&plan->pool, bool, graph->modules.count);
    // These number each module's unit of each kind, counted from 1.
    int32_t *numbers =
        POOL_NEW(&plan->pool, int32_t, UNIT_KIND_COUNT * (int64_t)graph->modules.count);
    plan->places = POOL_NEW(&plan->pool, ParameterGroupPlace, graph->parameter_groups.count);
    TRY(POOL_STATUS(&plan->pool, error));

    if (plan->options.wrap == WRAP_BLOCK)
        select_blocks(graph, selected);
    if (plan->options.wrap == WRAP_SIZE)
        select_by_size(plan, selected);
    if (plan->options.wrap == WRAP_GLOB)
        TRY(select_modules(graph, "--wrap", plan->options.wrap_glob, selected, error));

    for (int32_t i = 0; i < graph->parameter_groups.count; i++) {
        const ParameterGroup *parameter_group = &graph->parameter_groups.items[i];
        int32_t module = parameter_group->module;
        while (module != 0 && !selected[module])
            module = graph->modules.items[module].parent;
        UnitKind kind = unit_kind(plan, i);
        int32_t *number = &numbers[UNIT_KIND_COUNT * module + (int32_t)kind];
        if (*number == 0) {
            if (!add_unit(plan, module, kind))
                return FAIL_NO_MEMORY(error);
            *number = plan->units.count;
        }
        Unit *unit = &plan->units.items[*number - 1];
        plan->places[i] = (ParameterGroupPlace){*number - 1, unit->elements};
        unit->elements += round_up(plan_parameter_group_size(plan, i), UNIT_ALIGNMENT);
        ARRAY_PUSH(&plan->pool, &unit->parameter_groups, i);
    }
    for (int32_t i = 0; i < plan->units.count; i++) {
        Unit *unit = &plan->units.items[i];
        unit->elements = round_up(unit->elements, (int64_t)UNIT_ALIGNMENT * plan->shards);
        unit->shard_elements = unit->elements / plan->shards;
    }
    return STATUS_OK;
}
