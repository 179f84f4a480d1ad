// A run's plan as a JSON object, for `plan --json` and the library.
#include "job/run.h"

#include "plan/explain.h"

static json_t *memory_to_json(const PlanTotals *totals) {
    json_t *object = json_object();
    for (int kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        object = json_with_member(object, memory_kind_name((MemoryKind)kind),
                                  json_integer(totals->memory[kind]));
    return object;
}

json_t *run_plan_to_json(const Run *run) {
    const Graph *graph = &run->inputs.graph;
    const Plan *plan = &run->planning.plan;
    const PlanTotals *totals = &plan->totals;
    Options options = *run->options;
    options.command = COMMAND_PLAN; // which decides the options that are listed
    // clang-format off
    return json_pack("{sI sI sI so sb sI sI sI so so}",
        "parameters", (json_int_t)graph_parameter_count(graph, false),
        "trainable_parameters", (json_int_t)graph_parameter_count(graph, true),
        "memory_bytes", (json_int_t)totals->memory_bytes,
        "memory", memory_to_json(totals),
        "fits", !run->planning.exceeds_limit,
        "offload_bytes", (json_int_t)plan->space_bytes[SPACE_OFFLOAD],
        "gathered_bytes", (json_int_t)totals->gathered_bytes,
        "reduced_bytes", (json_int_t)totals->reduced_bytes,
        "flops", json_real_or_null(totals->flops),
        "options", options_to_json(&options));
    // clang-format on
}
