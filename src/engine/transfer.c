// Rank 0 asks each chunk of the rank that owns it; the others answer until they are told to stop,
// so that a failure to write leaves none of them waiting.
#include "engine/transfer.h"

#include "engine/ranks.h"

#include <math.h>
#include <stdlib.h>

static Status read_state(void *context, StateKind kind, int32_t index, Range elements, float *out,
                         Error *error) {
    const Engine *engine = context;
    const Parameter *parameter = &engine->model.graph.parameters.items[index];
    return runtime_read_state(engine->runtime, kind, parameter->parameter_group,
                              range_shift(elements, parameter->offset), out, error);
}

static Status write_state(void *context, StateKind kind, int32_t index, Range elements,
                          const float *values, Error *error) {
    const Engine *engine = context;
    const Parameter *parameter = &engine->model.graph.parameters.items[index];
    return runtime_write_state(engine->runtime, kind, parameter->parameter_group,
                               range_shift(elements, parameter->offset), values, error);
}

ShardedState engine_state(Engine *engine) {
    return (ShardedState){engine->world, &engine->planning.plan, read_state, write_state, engine};
}

typedef struct {
    int64_t parameter; // NONE: there are no more
    Range elements;
} Request;

// Followed by the elements if the status is STATUS_OK.
typedef struct {
    Status status;
    Error error;
} Reply;

static int64_t float_bytes(Range elements) {
    return range_size(elements) * (int64_t)sizeof(float);
}

static Status read_shard(Engine *engine, const Request *request, float *out, Error *error) {
    return read_state(engine, STATE_MASTER, (int32_t)request->parameter, request->elements, out,
                      error);
}

// Without a `chunk` to read into, it answers that memory has run out.
static Status serve(Engine *engine, float *chunk, Error *error) {
    const World *world = engine->world;
    for (;;) {
        Request request;
        TRY(world_receive(world, 0, &request, sizeof request, error));
        if (request.parameter == NONE)
            return STATUS_OK;
        Reply reply = {0};
        reply.status = chunk ? read_shard(engine, &request, chunk, &reply.error)
                             : FAIL_NO_MEMORY(&reply.error);
        TRY(world_send(world, 0, &reply, sizeof reply, error));
        if (reply.status == STATUS_OK)
            TRY(world_send(world, 0, chunk, float_bytes(request.elements), error));
    }
}

static Status fetch(Engine *engine, int32_t owner, const Request *request, float *out,
                    Error *error) {
    if (owner == 0)
        return read_shard(engine, request, out, error);
    Reply reply;
    TRY(world_send(engine->world, owner, request, sizeof *request, error));
    TRY(world_receive(engine->world, owner, &reply, sizeof reply, error));
    if (reply.status != STATUS_OK)
        return FAIL(error, reply.status, "rank %d: %s", owner, reply.error.message);
    return world_receive(engine->world, owner, out, float_bytes(request->elements), error);
}

static Range shard_of_parameter(Engine *engine, const Parameter *parameter, int32_t shard) {
    Range owned = runtime_shard_range(engine->runtime, parameter->parameter_group, shard);
    return range_intersect(range_shift(owned, -parameter->offset),
                           (Range){0, parameter_elements(parameter)});
}

static bool is_in_file(const Engine *engine, int32_t index) {
    return engine->frozen.rounded && parameter_is_frozen(&engine->model.graph, index);
}

static Status collect(void *context, int32_t index, Range elements, float *out, Error *error) {
    Engine *engine = context;
    if (is_in_file(engine, index))
        return frozen_shard_read(&engine->frozen.shard, index, elements, out, error);
    const Parameter *parameter = &engine->model.graph.parameters.items[index];
    for (int32_t shard = 0; shard < engine->planning.plan.shards; shard++) {
        Request request = {index,
                           range_intersect(elements, shard_of_parameter(engine, parameter, shard))};
        if (range_size(request.elements) > 0)
            TRY(fetch(engine, shard, &request, out + (request.elements.begin - elements.begin),
                      error));
    }
    for (int64_t at = 0; at < range_size(elements); at++)
        if (!isfinite(out[at]))
            return FAIL(error, STATUS_FAILED,
                        "training diverged: %s is not finite, so no model was written; lower --lr",
                        parameter->name);
    return STATUS_OK;
}

static Status use_and_dismiss(Engine *engine, UseWeights *use, void *context, Error *error) {
    Status status = use(context, (WeightSource){collect, engine}, error);
    Request stop = {.parameter = NONE};
    for (int32_t owner = 1; owner < engine->planning.plan.shards; owner++)
        TRY(world_send(engine->world, owner, &stop, sizeof stop, error));
    return status;
}

Status transfer_lend(Engine *engine, UseWeights *use, void *context, Error *error) {
    const World *world = engine->world;
    Status status = STATUS_OK;
    if (world->rank == 0) {
        status = use_and_dismiss(engine, use, context, error);
    } else if (world->rank < engine->planning.plan.shards) {
        float *chunk = malloc(EXPORT_CHUNK * sizeof *chunk);
        status = serve(engine, chunk, error);
        free(chunk);
    }
    return world_agree(world, status, error);
}

Status transfer_to_all(Engine *engine, StateKind kind, int32_t index, float *values, Error *error) {
    const World *world = engine->world;
    const Parameter *parameter = &engine->model.graph.parameters.items[index];
    if (is_in_file(engine, index)) {
        Range all = {0, parameter_elements(parameter)};
        TRY(frozen_store(engine, NULL, CHECK_IF_TOUCHED, error));
        TRY(ON_RANK_0(world, collect(engine, index, all, values, error), error));
        return world_broadcast(world, 0, values, float_bytes(all), error);
    }
    for (int32_t shard = 0; shard < engine->planning.plan.shards; shard++) {
        Range part = shard_of_parameter(engine, parameter, shard);
        if (range_size(part) == 0)
            continue;
        float *out = values + part.begin;
        Status status =
            shard == world->rank ? read_state(engine, kind, index, part, out, error) : STATUS_OK;
        TRY(world_agree(world, status, error));
        TRY(world_broadcast(world, shard, out, float_bytes(part), error));
    }
    return STATUS_OK;
}
