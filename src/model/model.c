// Finds a config's family, and has it build the graph.
#include "model/model.h"

#include "base/size.h"
#include "base/text.h"
#include "model/family.h"

static const Family families[] = {
    {"gpt2", "GPT2LMHeadModel", "GPT2ForSequenceClassification", gpt2_build, "c_attn"},
    {"llama", "LlamaForCausalLM", "LlamaForSequenceClassification", llama_build, "q_proj,v_proj"},
    {"mistral", "MistralForCausalLM", "MistralForSequenceClassification", mistral_build,
     "q_proj,v_proj"},
    {"qwen2", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification", qwen2_build, "q_proj,v_proj"},
    {"qwen3", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification", qwen3_build, "q_proj,v_proj"},
};

static Fields fields_of(const Source *source, Error *error) {
    return (Fields){.object = source->config, .file = source->config_name, .error = error};
}

Status family_find(const Source *source, const Family **family, Error *error) {
    Fields fields = fields_of(source, error);
    const char *type = field_text(&fields, "model_type", "");
    char known[256] = "";
    for (int32_t i = 0; i < COUNT_OF(families); i++) {
        *family = &families[i];
        if (strcmp(type, families[i].model_type) == 0)
            return STATUS_OK;
        text_append(known, sizeof known, "%s%s", i ? ", " : "", families[i].model_type);
    }
    field_refuse(&fields, "model_type", "the supported types are %s", known);
    return STATUS_BAD_INPUT;
}

// transformers obeys these fields in a model of any family.
static void forbid_other_models(Config *config) {
    config_forbid(config, "quantization_config", "quantised models are");
    config_forbid(config, "add_cross_attention", "cross-attention is");
    config_forbid(config, "pruned_heads", "pruned heads are");
    config_forbid(config, "per_layer_config", "settings that differ between layers are");
    if (config_find(config, "is_causal") && !field_flag(&config->fields, "is_causal", true))
        field_refuse(&config->fields, "is_causal", "only causal attention is supported");
}

static Status build(const Source *source, Config *config, Tuning tuning, Graph *graph,
                    Error *error) {
    *graph = (Graph){0};
    const Family *family = NULL;
    TRY(family_find(source, &family, error));
    *config->facts = (ModelFacts){.padding_token = NONE};
    forbid_other_models(config);
    Builder builder = builder_start(graph, error);
    if (!tuning.targets)
        tuning.targets = family->lora_targets;
    builder.tuning = &tuning;
    family->build(&builder, config);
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
    config_check_spelling(&config);
    return config.fields.status;
}
