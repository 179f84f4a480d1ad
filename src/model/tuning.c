// Matches --freeze and --lora-targets against the names that transformers gives to parameters.
#include "model/tuning.h"

#include "base/text.h"
#include "model/score_head.h"

#include <fnmatch.h>
#include <string.h>

#define WEIGHT_ENDING ".weight"

bool tuning_freezes(const Tuning *tuning, const char *parameter) {
    for (int32_t i = 0; i < tuning->freeze_count; i++)
        if (fnmatch(tuning->freeze[i], parameter, 0) == 0)
            return true;
    return false;
}

typedef struct {
    const char *text;
    size_t length;
} LoraTarget;

// Returns false at the end of the list.
static bool next_target(const char **list, LoraTarget *target) {
    *list += strspn(*list, ", ");
    *target = (LoraTarget){*list, strcspn(*list, ", ")};
    *list += target->length;
    return target->length > 0;
}

// As in PEFT, a target is a module's whole name, or what follows one of its dots.
static bool target_matches(LoraTarget target, const char *parameter) {
    if (target.length == strlen(ALL_LINEAR) && text_starts_with(target.text, ALL_LINEAR))
        return true;
    size_t module_length = strlen(parameter) - strlen(WEIGHT_ENDING);
    if (!text_ends_with(parameter, WEIGHT_ENDING) || target.length > module_length)
        return false;
    const char *start = parameter + (module_length - target.length);
    return memcmp(start, target.text, target.length) == 0 &&
           (start == parameter || start[-1] == '.');
}

bool tuning_adapts(const Tuning *tuning, const char *parameter) {
    if (tuning->rank == 0 || tuning_freezes(tuning, parameter))
        return false;
    const char *list = tuning->targets;
    for (LoraTarget target; next_target(&list, &target);)
        if (target_matches(target, parameter))
            return true;
    return false;
}

// Names the weight of the model's first linear layer, as an example for messages.
static const char *example_weight(const Graph *graph) {
    const Op *op = graph->ops.items;
    while (op->kind != OP_LINEAR)
        op++;
    const Parameter *parameter = graph->parameters.items;
    while (parameter->parameter_group != graph->tensors.items[op->inputs[1]].parameter_group)
        parameter++;
    return parameter->name;
}

static Status check_glob(const char *glob, const Graph *graph, Error *error) {
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        if (!parameter->in_adapter && fnmatch(glob, parameter->name, 0) == 0)
            return STATUS_OK;
    }
    for (int32_t i = 0; i < graph->carried.count; i++) { // such modules are never trained
        const char *module = graph->carried.items[i];
        if (memmem(glob, strlen(glob), module, strlen(module) - strlen(".")))
            return STATUS_OK;
    }
    bool means_head = fnmatch(glob, "lm_head.weight", 0) == 0;
    const char *reason = score_head_parameter(graph) != NONE
                             ? ", as " SCORE_WEIGHT " takes its place"
                             : ", as the head is tied to the token embedding";
    return FAIL(error, STATUS_BAD_INPUT,
                "--freeze '%s' matches no parameter%s; this model's have names like '%s', and a "
                "glob such as '*.mlp.*' must match the whole name",
                glob, means_head ? reason : "", example_weight(graph));
}

static Status check_target(LoraTarget target, const Tuning *tuning, const Graph *graph,
                           Error *error) {
    for (int32_t i = 0; i < graph->adapters.count; i++)
        if (target_matches(target, graph->parameters.items[graph->adapters.items[i].base].name))
            return STATUS_OK;
    const char *example = example_weight(graph);
    return FAIL(error, STATUS_BAD_INPUT,
                "--lora-targets: '%.*s' matches no linear layer in a block%s; give the ends of "
                "names like '%.*s', or " ALL_LINEAR,
                (int)target.length, target.text,
                tuning->freeze_count > 0 ? " that --freeze leaves to train" : "",
                (int)(strlen(example) - strlen(WEIGHT_ENDING)), example);
}

static Status check_targets(const Tuning *tuning, const Graph *graph, Error *error) {
    const char *list = tuning->targets;
    for (LoraTarget target; next_target(&list, &target);)
        TRY(check_target(target, tuning, graph, error));
    if (graph->adapters.count == 0)
        return FAIL(error, STATUS_BAD_INPUT, "--lora-targets names no layer; try " ALL_LINEAR);
    return STATUS_OK;
}

static Status quantize(const Tuning *tuning, Graph *graph, Error *error) {
    bool trains = tuning->rank > 0 || tuning->freeze_count > 0;
    for (int32_t i = 0; !trains && i < graph->parameter_groups.count; i++)
        graph->parameter_groups.items[i].frozen = true;
    TRY(graph_quantize(graph, error));
    if (graph_quantized_count(graph) > 0)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "--quantize nf4 is for the frozen linear layers in blocks, and --freeze matches "
                "none; give --lora-rank, or freeze weights such as '%s'",
                example_weight(graph));
}

Status tuning_apply(const Tuning *tuning, Graph *graph, Error *error) {
    for (int32_t i = 0; i < tuning->freeze_count; i++)
        TRY(check_glob(tuning->freeze[i], graph, error));
    if (tuning->rank > 0)
        TRY(check_targets(tuning, graph, error));
    graph->adapter_has_tables = tuning->rows.vocabulary > 0;
    // The layers fuse only parameters that are all frozen or all trained.
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        bool adapted = tuning->rank > 0 && i != score_head_parameter(graph);
        graph->parameter_groups.items[parameter->parameter_group].frozen =
            parameter->is_buffer ||
            (adapted ? !parameter->in_adapter : tuning_freezes(tuning, parameter->name));
    }
    if (graph_parameter_count(graph, true) == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--freeze matches every parameter, so there is nothing to train");
    return tuning->quantizes ? quantize(tuning, graph, error) : STATUS_OK;
}
