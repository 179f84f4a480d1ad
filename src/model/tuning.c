// Matches --freeze and --lora-targets against the names that transformers gives to parameters.
#include "model/tuning.h"

#include "base/text.h"
#include "model/score_head.h"
#include "model/wrapper.h"

#include <fnmatch.h>
#include <stdio.h>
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

static bool is_all_linear(LoraTarget target) {
    return target.length == strlen(ALL_LINEAR) && text_starts_with(target.text, ALL_LINEAR);
}

// As in PEFT, a target is the whole name of a module or a stack, or what follows one of its dots.
static bool target_matches(LoraTarget target, const char *parameter) {
    if (is_all_linear(target))
        return true;
    const char *given = name_below_root(target.text);
    bool is_whole = given && name_below_root(parameter);
    if (is_whole) {
        target = (LoraTarget){given, target.length - (size_t)(given - target.text)};
        parameter = name_below_root(parameter);
    }
    size_t module_length =
        strlen(parameter) - (text_ends_with(parameter, WEIGHT_ENDING) ? strlen(WEIGHT_ENDING) : 0);
    if (target.length > module_length)
        return false;
    const char *start = parameter + (module_length - target.length);
    return memcmp(start, target.text, target.length) == 0 &&
           (start == parameter || (!is_whole && start[-1] == '.'));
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

typedef struct {
    char text[320];
} PartName;

// Gives the name that a part of a stack goes by in targets, such as "mlp.experts.up_proj".
static PartName part_name(const char *stack, const char *part) {
    PartName name;
    snprintf(name.text, sizeof name.text, "%.*s.%s", (int)(strrchr(stack, '.') - stack), stack,
             part);
    return name;
}

Status tuning_adapts_stack(const Tuning *tuning, const char *parameter, const char *const *parts,
                           bool *adapts, Error *error) {
    int32_t count = 0, named = 0;
    for (; parts && parts[count] && !tuning_freezes(tuning, parameter); count++)
        named += tuning_adapts(tuning, part_name(parameter, parts[count]).text);
    *adapts = tuning_adapts(tuning, parameter) || (named > 0 && named == count);
    if (named > 0 && !*adapts)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--lora-targets names only one of the experts' %s and %s, which are one "
                    "parameter, " GATE_UP_STACK "; name both or neither",
                    parts[0], parts[1]);
    if (*adapts && tuning->dropout > 0)
        return FAIL(
            error, STATUS_BAD_INPUT,
            "--lora-dropout cannot be used with LoRA on experts, as PEFT could not load "
            "the adapter; give --lora-dropout 0, or --lora-targets without the experts, such "
            "as q_proj,k_proj,v_proj,o_proj");
    return STATUS_OK;
}

static bool target_names(LoraTarget target, const Parameter *base) {
    bool names = target_matches(target, base->name);
    for (const char *const *part = base->parts; part && *part; part++)
        names |= target_matches(target, part_name(base->name, *part).text);
    return names;
}

// Names the weight of the model's first linear layer, as an example for messages.
static const char *example_weight(const Graph *graph) {
    const Op *op = graph_first_op(graph, OP_LINEAR);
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
        if (target_names(target, &graph->parameters.items[graph->adapters.items[i].base]))
            return STATUS_OK;
    for (const Op *op = graph->ops.items; op < graph->ops.items + graph->ops.count; op++)
        if (op->kind == OP_LINEAR && op->attributes.fp32 &&
            target_matches(target, graph->modules.items[op->module].name) && !is_all_linear(target))
            return FAIL(error, STATUS_BAD_INPUT,
                        "--lora-targets: '%.*s' is a router, which takes no adapter; leave it out",
                        (int)target.length, target.text);
    const char *example = example_weight(graph);
    return FAIL(error, STATUS_BAD_INPUT,
                "--lora-targets: '%.*s' matches no linear layer in a block%s; give the ends of "
                "names like '%.*s'%s, or " ALL_LINEAR,
                (int)target.length, target.text,
                tuning->freeze_count > 0 ? " that --freeze leaves to train" : "",
                (int)(strlen(example) - strlen(WEIGHT_ENDING)), example,
                graph_first_op(graph, OP_ROUTE) ? " and '" EXPERTS "." GATE_UP_STACK "'" : "");
}

static bool has_layer(const Graph *graph, LoraTarget target) {
    bool has = false;
    for (int32_t i = 0; i < graph->parameters.count; i++)
        has |= target_matches(target, graph->parameters.items[i].name);
    return has;
}

static Status check_targets(const Tuning *tuning, const Graph *graph, Error *error) {
    const char *list = tuning->targets;
    for (LoraTarget target; next_target(&list, &target);)
        if (!tuning->has_usual_targets || has_layer(graph, target))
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
