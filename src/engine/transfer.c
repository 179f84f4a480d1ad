// Loading and export. To export, rank 0 asks each chunk of the rank that owns it; the others answer
// until they are told to stop, so that a failure to write leaves none of them waiting.
#include "engine/transfer.h"

#include <math.h>
#include <stdlib.h>

static Status read_state(void *context, StateKind kind, int32_t index, Range elements, float *out,
                         Error *error) {
    const Engine *engine = context;
    if (engine->frozen.places && parameter_is_frozen(&engine->model.graph, index))
        return frozen_read(&engine->frozen, index, elements, out, error);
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
    return (ShardedState){engine->world,       &engine->planning.plan,
                          engine->frozen.type, read_state,
                          write_state,         engine};
}

typedef struct {
    Engine *engine;
    float *chunk; // EXPORT_CHUNK elements
} Transfer;

static Status transfer_begin(Transfer *transfer, Engine *engine, Error *error) {
    *transfer = (Transfer){engine, malloc(EXPORT_CHUNK * sizeof(float))};
    return world_agree(engine->world, transfer->chunk ? STATUS_OK : FAIL_NO_MEMORY(error), error);
}

static Status load_parameter(const Transfer *transfer, const WeightReader *reader, int32_t index,
                             Error *error) {
    Runtime *runtime = transfer->engine->runtime;
    const Parameter *parameter = &transfer->engine->model.graph.parameters.items[index];
    Range whole = {parameter->offset, parameter->offset + parameter_elements(parameter)};
    Range held = range_intersect(whole, runtime_held_range(runtime, parameter->parameter_group));
    for (int64_t begin = held.begin; begin < held.end; begin += EXPORT_CHUNK) {
        Range part = {begin, size_min(begin + EXPORT_CHUNK, held.end)};
        TRY(weights_read(reader, index, range_shift(part, -parameter->offset), transfer->chunk,
                         error));
        TRY(runtime_write_state(runtime, STATE_MASTER, parameter->parameter_group, part,
                                transfer->chunk, error));
    }
    return STATUS_OK;
}

static Status load_weights(const Transfer *transfer, const WeightReader *reader, Error *error) {
    int32_t count = transfer->engine->model.graph.parameters.count;
    for (int32_t index = 0; index < count; index++) {
        TRY(load_parameter(transfer, reader, index, error));
        progress_advance(transfer->engine->progress, "Loading weights", PROGRESS_ITEMS, index + 1,
                         count);
    }
    return STATUS_OK;
}

Status transfer_in(Engine *engine, const WeightReader *reader, Error *error) {
    Transfer transfer;
    Status status = transfer_begin(&transfer, engine, error);
    if (status == STATUS_OK)
        status = world_agree(engine->world, load_weights(&transfer, reader, error), error);
    free(transfer.chunk);
    return status;
}

typedef struct {
    int64_t parameter; // NONE: the export is over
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

static Status serve(const Transfer *transfer, Error *error) {
    const World *world = transfer->engine->world;
    for (;;) {
        Request request;
        TRY(world_receive(world, 0, &request, sizeof request, error));
        if (request.parameter == NONE)
            return STATUS_OK;
        Reply reply = {0};
        reply.status = read_shard(transfer->engine, &request, transfer->chunk, &reply.error);
        TRY(world_send(world, 0, &reply, sizeof reply, error));
        if (reply.status == STATUS_OK)
            TRY(world_send(world, 0, transfer->chunk, float_bytes(request.elements), error));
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

static Status collect(void *context, int32_t index, Range elements, float *out, Error *error) {
    const Transfer *transfer = context;
    Engine *engine = transfer->engine;
    const Parameter *parameter = &transfer->engine->model.graph.parameters.items[index];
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

static Status write_and_dismiss(Transfer *transfer, Export *request, Error *error) {
    request->read = collect;
    request->context = transfer;
    Status status = export_model(request, error);
    Request stop = {.parameter = NONE};
    for (int32_t owner = 1; owner < transfer->engine->planning.plan.shards; owner++)
        TRY(world_send(transfer->engine->world, owner, &stop, sizeof stop, error));
    return status;
}

Status transfer_out(Engine *engine, Export request, Error *error) {
    const World *world = engine->world;
    Transfer transfer;
    Status status = transfer_begin(&transfer, engine, error);
    if (status == STATUS_OK) {
        if (world->rank == 0)
            status = write_and_dismiss(&transfer, &request, error);
        else if (world->rank < engine->planning.plan.shards)
            status = serve(&transfer, error);
        status = world_agree(world, status, error);
    }
    free(transfer.chunk);
    return status;
}

Status transfer_to_all(Engine *engine, StateKind kind, int32_t index, float *values, Error *error) {
    const World *world = engine->world;
    const Parameter *parameter = &engine->model.graph.parameters.items[index];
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
