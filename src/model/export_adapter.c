// Writes the config that tells PEFT which layers have adapters, and of what kind.
#include "model/export_adapter.h"

#include "base/text.h"
#include "model/score_head.h"
#include "model/token_rows.h"

#include <math.h>

#define WEIGHT_ENDING ".weight"

static const char *base_name(const Graph *graph, int32_t adapter) {
    return graph->parameters.items[graph->adapters.items[adapter].base].name;
}

static bool is_on_stack(const Graph *graph, int32_t adapter) {
    return graph->parameters.items[graph->adapters.items[adapter].base].stack > 0;
}

// Returns the ending of a name, such as ".q_proj.weight".
static const char *last_two_parts(const char *name) {
    const char *dot = strrchr(name, '.') - 1;
    while (*dot != '.')
        dot--;
    return dot;
}

// The modules that are only carried may have layers of the same name. And PEFT takes the names of
// an MLP's layers for the experts' too.
static bool all_are_adapted(const Graph *graph, const char *ending) {
    static const char *const of_mlps[] = {".gate_proj.weight", ".up_proj.weight",
                                          ".down_proj.weight", NULL};
    if (graph_first_op(graph, OP_ROUTE) && text_is_among(ending, of_mlps))
        return false;
    int32_t without = graph->carried.count;
    for (int32_t i = 0; i < graph->parameters.count; i++)
        without += text_ends_with(graph->parameters.items[i].name, ending);
    for (int32_t i = 0; i < graph->adapters.count; i++)
        without -= text_ends_with(base_name(graph, i), ending);
    return without == 0;
}

static bool is_first_adapted(const Graph *graph, int32_t adapter, const char *ending) {
    for (int32_t i = 0; i < adapter; i++)
        if (text_ends_with(base_name(graph, i), ending))
            return false;
    return true;
}

// Lists "q_proj" where every such layer has an adapter, and otherwise whole names.
static json_t *target_modules(const Graph *graph) {
    json_t *list = json_array();
    for (int32_t i = 0; i < graph->adapters.count; i++) {
        const char *name = base_name(graph, i);
        if (is_on_stack(graph, i))
            continue;
        const char *ending = last_two_parts(name);
        if (all_are_adapted(graph, ending)) {
            if (!is_first_adapted(graph, i, ending))
                continue;
            name = ending + 1;
        }
        list = json_with_item(list, json_stringn(name, strlen(name) - strlen(WEIGHT_ENDING)));
    }
    return list;
}

static json_t *with_target_parameters(json_t *config, const Graph *graph) {
    json_t *list = json_array();
    for (int32_t i = 0; i < graph->adapters.count; i++)
        if (is_on_stack(graph, i))
            list = json_with_item(list, json_string(base_name(graph, i)));
    if (!list || json_array_size(list) > 0)
        return json_with_member(config, "target_parameters", list);
    json_decref(list);
    return config;
}

// PEFT takes a list for the embedding and any tied head, and otherwise a list for each module.
static json_t *token_indices(const Graph *graph) {
    if (graph_ties_head(graph))
        return token_ids_to_json(graph->tables[TABLE_EMBEDDING].ids);
    json_t *lists = json_object();
    for (const TokenTable *table = graph->tables; table < graph->tables + TABLE_COUNT; table++) {
        int32_t group = graph->parameters.items[table->parameter].parameter_group;
        const char *module = graph->modules.items[graph->parameter_groups.items[group].module].name;
        const char *dot = strrchr(module, '.');
        if (table->chosen != NONE)
            lists = json_with_member(lists, dot ? dot + 1 : module, token_ids_to_json(table->ids));
    }
    return lists;
}

// A Hub name may end in "@revision". Bytes that are not UTF-8 are escaped, as JSON has no others.
static bool name_base_model(json_t *config, const char *model) {
    char name[PATH_MAX];
    text_escape(name, sizeof name, model);
    char *at = path_exists(model) ? NULL : strchr(name, '@');
    if (at)
        *at = '\0';
    json_t *names =
        json_pack("{ss ss?}", "base_model_name_or_path", name, "revision", at ? at + 1 : NULL);
    return json_object_update_new(config, names) == 0;
}

Status adapter_write_config(const Export *request, const char *folder, Error *error) {
    const Graph *graph = request->graph;
    const Adapter *first = &graph->adapters.items[0];
    json_t *alpha = first->alpha == floor(first->alpha) ? json_integer((json_int_t)first->alpha)
                                                        : json_real(first->alpha);
    bool scores = score_head_parameter(graph) != NONE;
    // clang-format off
    json_t *config = json_pack("{ss ss sI so sf so sb ss sb}",
        "peft_type", "LORA",
        "task_type", scores ? "SEQ_CLS" : "CAUSAL_LM",
        "r", (json_int_t)adapter_rank(graph, first),
        "lora_alpha", alpha,
        "lora_dropout", first->dropout,
        "target_modules", target_modules(graph),
        "fan_in_fan_out", first->inputs_first && !is_on_stack(graph, 0),
        "bias", "none",
        "inference_mode", true);
    // clang-format on
    config = with_target_parameters(config, graph);
    if (scores)
        config = json_with_member(config, "modules_to_save", json_pack("[s]", SCORE_MODULE));
    if (graph->tables[TABLE_EMBEDDING].chosen != NONE || graph->tables[TABLE_HEAD].chosen != NONE)
        config = json_with_member(config, "trainable_token_indices", token_indices(graph));
    bool made = config && (!request->base_model || name_base_model(config, request->base_model));
    Status status =
        made ? json_write_into(folder, ADAPTER_CONFIG_FILE, config, error) : FAIL_NO_MEMORY(error);
    json_decref(config);
    return status;
}
