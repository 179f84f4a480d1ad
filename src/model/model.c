// Finds a config's family, and has it build the graph.
#include "model/model.h"

#include "model/family.h"

static Fields fields_of(const Source *source, Error *error) {
    return (Fields){.object = source->config, .file = source->config_name, .error = error};
}

// transformers obeys these fields in a model of any family.
static void forbid_other_models(Config *config, const Family *family) {
    const char *method = json_text(config_find(config, "quantization_config"), "quant_method");
    if (!family->reads_mxfp4 || !method || strcmp(method, "mxfp4") != 0)
        config_forbid(config, "quantization_config", "quantised models are");
    config_forbid(config, "add_cross_attention", "cross-attention is");
    config_forbid(config, "pruned_heads", "pruned heads are");
    if (!family->has_per_layer_config)
        config_forbid(config, PER_LAYER_CONFIG, "settings that differ between layers are");
    if (config_find(config, "is_causal") && !field_flag(&config->fields, "is_causal", true))
        field_refuse(&config->fields, "is_causal",
                     "only causal attention is supported" OTHER_MODELS);
}

static Status build(const Source *source, Config *config, Tuning tuning, Graph *graph,
                    Error *error) {
    *graph = (Graph){0};
    const Family *family = NULL;
    TRY(family_find(source, &family, error));
    *config->facts = (ModelFacts){.padding_token = NONE};
    forbid_other_models(config, family);
    Builder builder = builder_start(graph, error);
    tuning.has_usual_targets = !tuning.targets;
    if (!tuning.targets)
        tuning.targets = family->lora_targets;
    builder.tuning = &tuning;
    family_build(family, &builder, config);
    if (config->fields.status != STATUS_OK)
        builder.status = config->fields.status;
    else if (builder.status == STATUS_BAD_INPUT)
        error_prefix(error, "%s", source->config_name);
    TRY(builder_finish(&builder));
    Status status = tuning_apply(&tuning, graph, error);
    if (status != STATUS_OK)
        graph_free(graph);
    return status;
}

Status model_build(const Source *source, float dropout, Tuning tuning, Graph *graph,
                   ModelFacts *facts, Error *error) {
    Config config = {.fields = fields_of(source, error), .dropout = dropout, .facts = facts};
    return build(source, &config, tuning, graph, error);
}

Status model_read_config(const Source *source, Config *config, Error *error) {
    Graph graph;
    TRY(build(source, config, (Tuning){0}, &graph, error));
    graph_free(&graph);
    return STATUS_OK;
}

Status model_settle_config(const Source *source, double dropout, json_t **settled,
                           ModelFacts *facts, Error *error) {
    *settled = json_deep_copy(source->config);
    Config config = {fields_of(source, error), dropout, facts, .settled = *settled};
    return *settled ? model_read_config(source, &config, error) : FAIL_NO_MEMORY(error);
}

// A misspelt field is the likelier cause, if the default that took its place is refused too.
Status model_check_spelling(const Source *source, Error *error) {
    ModelFacts facts;
    Config config = {fields_of(source, error), DROPOUT_FROM_CONFIG, .facts = &facts};
    Status status = model_read_config(source, &config, error);
    if (config.name_count == 0 || status == STATUS_NO_MEMORY)
        return status;
    config.fields.status = STATUS_OK;
    config_refuse_near_misses(&config, &config.fields, config.names, config.name_count);
    rope_check_spelling(&config);
    return config.fields.status;
}
