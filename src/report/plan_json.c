// Lists the plan's sizes and traffic, and the options that would make it again.
#include "report/plan_json.h"

#include "plan/explain.h"

static json_t *memory_to_json(const Engine *engine) {
    const PlanTotals *totals = &engine->planning.plan.totals;
    json_t *object = json_object();
    for (int kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        object = json_with_member(object, memory_kind_name((MemoryKind)kind),
                                  json_integer(totals->memory[kind]));
    int64_t copy = engine_memory_bytes(engine) - totals->memory_bytes;
    return json_with_member(object, "checkpoint_copy", json_integer(copy));
}

json_t *plan_to_json(const Engine *engine, const Options *chosen) {
    const Graph *graph = &engine->model.graph;
    const Plan *plan = &engine->planning.plan;
    const PlanTotals *totals = &plan->totals;
    // clang-format off
    return json_pack("{sI sI sI so sb sI sI sI sI sI so so so}",
        "parameters", (json_int_t)graph_parameter_count(graph, false),
        "trainable_parameters", (json_int_t)graph_parameter_count(graph, true),
        "memory_bytes", (json_int_t)engine_memory_bytes(engine),
        "memory", memory_to_json(engine),
        "fits", !engine->planning.exceeds_limit,
        "offload_bytes", (json_int_t)plan->space_bytes[SPACE_OFFLOAD],
        "host_memory_bytes", (json_int_t)engine_host_memory_bytes(engine),
        "checkpoint_copy_bytes", (json_int_t)engine->planning.copy_bytes,
        "gathered_bytes", (json_int_t)totals->gathered_bytes,
        "reduced_bytes", (json_int_t)totals->reduced_bytes,
        "flops", json_real_or_null(totals->flops),
        "step_seconds", json_real_or_null(totals->seconds),
        "options", options_to_json(chosen));
    // clang-format on
}
