// A config.json, as far as its graph and the spelling that it is exported in.
#include "fuzzing.h"
#include "model/wrapper.h"

#include <math.h>

// More of the same layer would take all the time, and find nothing.
static bool is_deep(const json_t *config, const char *field) {
    json_int_t layers = json_integer_value(json_object_get(config, field));
    return layers > 40 && layers <= MAX_LAYERS;
}

static void build(Source *source) {
    Graph graph;
    ModelFacts facts;
    Error error = {""};
    if (!accepted(model_build(source, DROPOUT_FROM_CONFIG, (Tuning){0}, &graph, &facts, &error),
                  &error))
        return;
    uint64_t hash = graph_hash(&graph);
    require(graph_parameter_count(&graph, false) > 0, "a model has parameters");
    require(facts.eos_token < facts.vocabulary, "the end token is in the vocabulary");
    for (int32_t i = 0; i < graph.ops.count; i++) {
        double flops = graph_op_flops(&graph.ops.items[i], facts.max_positions);
        require(isfinite(flops) && flops >= 0, "an op's work can be counted");
    }
    graph_free(&graph);

    const Family *family = NULL;
    require(family_find(source, &family, &error) == STATUS_OK &&
                rope_respell(source->config, &family->rope, &error) == STATUS_OK &&
                wrapper_wrap(&source->config, &error) == STATUS_OK &&
                wrapper_unwrap(source, &error) == STATUS_OK &&
                model_build(source, DROPOUT_FROM_CONFIG, (Tuning){0}, &graph, &facts, &error) ==
                    STATUS_OK &&
                graph_hash(&graph) == hash,
            "the exported config describes the same model");
    graph_free(&graph);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_part(CONFIG_FILE, (Part){data, size});
    Path path = path_of(CONFIG_FILE);
    Source source;
    Error error = {""};
    if (accepted(source_open(&source, &(SourceRequest){.name = path.text}, &error), &error) &&
        !is_deep(source.config, "n_layer") && !is_deep(source.config, "num_hidden_layers"))
        build(&source);
    source_close(&source);
    return 0;
}
