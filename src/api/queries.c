// What a trainer tells of itself: counts, its plan, and its parameters and their gradients.
#include "api/handles.h"

#include "base/spelling.h"
#include "engine/transfer.h"

#include <inttypes.h>

static Status get_count(const sl_trainer *trainer, const char *name, int64_t *count, Call *call) {
    TRY(trainer_check(trainer, call));
    REQUIRE(name, &call->error);
    REQUIRE(count, &call->error);
    const struct {
        const char *name;
        int64_t value;
    } counts[] = {
        {"rank", trainer->world.rank},
        {"ranks", trainer->world.size},
        {"steps", trainer->engine.counters.steps},
        {"updates", trainer->engine.counters.updates},
        {"max_rows", trainer->feeder.max_rows},
        {"max_length", trainer->feeder.max_length},
        {"vocabulary", trainer->feeder.vocabulary},
        {"parameters", trainer->engine.model.graph.parameters.count},
    };
    Hint hint = {.typed = name};
    for (int32_t i = 0; i < COUNT_OF(counts); i++) {
        if (strcmp(name, counts[i].name) == 0) {
            *count = counts[i].value;
            return STATUS_OK;
        }
        hint_offer(&hint, counts[i].name);
    }
    const char *meant = hint_near_miss(&hint);
    return meant ? FAIL(&call->error, STATUS_BAD_INPUT, "there is no count '%s'; did you mean %s?",
                        name, meant)
                 : FAIL(&call->error, STATUS_BAD_INPUT,
                        "there is no count '%s'; shardline.h lists them", name);
}

sl_status sl_trainer_count(const sl_trainer *trainer, const char *name, int64_t *count) {
    Call call = call_begin();
    return call_end(&call, get_count(trainer, name, count, &call));
}

static Status get_plan(const sl_trainer *trainer, const char **json, Call *call) {
    TRY(trainer_check(trainer, call));
    REQUIRE(json, &call->error);
    *json = trainer->plan_json;
    return STATUS_OK;
}

sl_status sl_trainer_plan_json(const sl_trainer *trainer, const char **json) {
    Call call = call_begin();
    return call_end(&call, get_plan(trainer, json, &call));
}

static Status check_index(const sl_trainer *trainer, int64_t index, Call *call) {
    TRY(trainer_check(trainer, call));
    int32_t count = trainer->engine.model.graph.parameters.count;
    if (index < 0 || index >= count)
        return FAIL(&call->error, STATUS_BAD_INPUT,
                    "there is no parameter %" PRId64 "; they count from 0 to %d", index, count - 1);
    return STATUS_OK;
}

sl_status sl_trainer_parameter(const sl_trainer *trainer, int64_t index, const char **name,
                               int64_t *rows, int64_t *columns, int *trainable) {
    Call call = call_begin();
    Status status = check_index(trainer, index, &call);
    if (status != STATUS_OK)
        return call_end(&call, status);
    const Graph *graph = &trainer->engine.model.graph;
    const Parameter *parameter = &graph->parameters.items[index];
    if (name)
        *name = parameter->name;
    if (rows)
        *rows = parameter->rows ? parameter->rows : parameter->columns;
    if (columns)
        *columns = parameter->rows ? parameter->columns : 0;
    if (trainable)
        *trainable = !parameter_is_frozen(graph, (int32_t)index);
    return call_end(&call, STATUS_OK);
}

sl_status sl_trainer_parameter_stack(const sl_trainer *trainer, int64_t index, int64_t *stack) {
    Call call = call_begin();
    Status status = check_index(trainer, index, &call);
    if (status == STATUS_OK && stack)
        *stack = trainer->engine.model.graph.parameters.items[index].stack;
    return call_end(&call, status);
}

static Status find_parameter(const ModelFiles *model, const char *name, int32_t *index,
                             Error *error) {
    const Graph *graph = &model->graph;
    for (*index = 0; *index < graph->parameters.count; ++*index)
        if (strcmp(name, graph->parameters.items[*index].name) == 0)
            return STATUS_OK;
    if (model->facts.tied && strcmp(name, "lm_head.weight") == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "lm_head.weight is tied to the token embedding; read it by that one's name");
    Hint hint = {.typed = name};
    for (int32_t i = 0; i < graph->parameters.count; i++)
        hint_offer(&hint, graph->parameters.items[i].name);
    const char *meant = hint_near_miss(&hint);
    return meant ? FAIL(error, STATUS_BAD_INPUT, "there is no parameter '%s'; did you mean %s?",
                        name, meant)
                 : FAIL(error, STATUS_BAD_INPUT,
                        "there is no parameter '%s'; this model's have names like %s", name,
                        graph->parameters.items[graph->parameters.count / 2].name);
}

static Status check_read(const ModelFiles *model, StateKind kind, const char *name,
                         const float *values, int64_t count, int32_t *index, Error *error) {
    REQUIRE(name, error);
    REQUIRE(values, error);
    TRY(find_parameter(model, name, index, error));
    int64_t elements = parameter_elements(&model->graph.parameters.items[*index]);
    if (count != elements)
        return FAIL(error, STATUS_BAD_INPUT, "%s has %" PRId64 " elements, not %" PRId64, name,
                    elements, count);
    if (kind == STATE_GRADIENT && parameter_is_frozen(&model->graph, *index))
        return FAIL(error, STATUS_BAD_INPUT, "%s is frozen, so it has no gradient", name);
    return STATUS_OK;
}

static Status read_whole(sl_trainer *trainer, StateKind kind, const char *name, float *values,
                         int64_t count, Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    int32_t index = NONE;
    Status verdict = check_read(&trainer->engine.model, kind, name, values, count, &index, error);
    Action action = kind == STATE_GRADIENT ? ACTION_READ_GRADIENT : ACTION_READ_PARAMETER;
    TRY(trainer_meet(trainer, action, verdict, &index, sizeof index, call));
    if (kind == STATE_GRADIENT && trainer->gradient_scale == 0)
        return FAIL_OUT_OF_ORDER(call, "there is no gradient before a step, after a resume, or "
                                       "after a step without targets; take a step first");
    TRY(transfer_to_all(&trainer->engine, kind, index, values, error));
    for (int64_t at = 0; kind == STATE_GRADIENT && at < count; at++)
        values[at] = (float)(values[at] / trainer->gradient_scale);
    return STATUS_OK;
}

sl_status sl_trainer_read_parameter(sl_trainer *trainer, const char *name, float *values,
                                    int64_t count) {
    Call call = call_begin();
    return call_end(&call, read_whole(trainer, STATE_MASTER, name, values, count, &call));
}

sl_status sl_trainer_read_gradient(sl_trainer *trainer, const char *name, float *values,
                                   int64_t count) {
    Call call = call_begin();
    return call_end(&call, read_whole(trainer, STATE_GRADIENT, name, values, count, &call));
}
