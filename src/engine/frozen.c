// Copies a rank's shard of the frozen parameters to a file without a name, and reads it back.
#include "engine/frozen.h"

#include "checkpoint/layout.h"
#include "engine/engine.h"
#include "engine/machine.h"

static int64_t float_bytes(int64_t count) {
    return count * (int64_t)sizeof(float);
}

Status frozen_read(const FrozenCopy *copy, int32_t parameter, Range elements, float *out,
                   Error *error) {
    return file_read(&copy->file, float_bytes(copy->places[parameter] + elements.begin), out,
                     float_bytes(range_size(elements)), error);
}

// Replicas neither save nor export.
static Range own_piece(const Engine *engine, int32_t parameter) {
    const Plan *plan = &engine->planning.plan;
    if (!parameter_is_frozen(&engine->model.graph, parameter) ||
        engine->world->rank >= plan->shards)
        return (Range){0, 0};
    SavedParameter planned =
        parameter_as_planned(plan, &engine->model.graph.parameters.items[parameter]);
    return saved_piece(&planned, engine->world->rank);
}

Status scratch_folder(const Options *options, char folder[PATH_MAX], Error *error) {
    const char *named = options->out ? options->out : options->offload_dir;
    TRY(named ? path_copy(folder, named, error)
              : machine_cache_folder("scratch", NULL, folder, error));
    return folder_create(folder, error);
}

static Status copy_shard(Engine *engine, FrozenSource from, Error *error) {
    FrozenCopy *copy = &engine->frozen;
    int32_t count = engine->model.graph.parameters.count;
    copy->places = POOL_NEW(&copy->pool, int64_t, count);
    float *chunk = POOL_NEW(&copy->pool, float, TENSORS_CHUNK);
    TRY(POOL_STATUS(&copy->pool, error));
    int64_t total = 0;
    for (int32_t parameter = 0; parameter < count; parameter++) {
        Range own = own_piece(engine, parameter);
        copy->places[parameter] = total - own.begin;
        total += range_size(own);
    }
    if (total > 0) {
        char folder[PATH_MAX];
        TRY(scratch_folder(engine->options, folder, error));
        TRY(file_create_scratch(&copy->file, folder, float_bytes(total), error));
    }
    for (int32_t parameter = 0; parameter < count; parameter++) {
        Range own = own_piece(engine, parameter);
        for (int64_t begin = own.begin; begin < own.end; begin += TENSORS_CHUNK) {
            Range part = {begin, size_min(begin + TENSORS_CHUNK, own.end)};
            TRY(from.read(from.context, parameter, part, chunk, error));
            TRY(file_write(&copy->file, float_bytes(copy->places[parameter] + begin), chunk,
                           float_bytes(range_size(part)), error));
        }
    }
    pool_release(&copy->pool, chunk);
    return STATUS_OK;
}

Status frozen_keep(Engine *engine, FrozenSource source, Error *error) {
    frozen_close(&engine->frozen);
    engine->frozen.type = source.type;
    DataType precision = engine->planning.plan.options.precision;
    const Graph *graph = &engine->model.graph;
    bool freezes = graph_parameter_count(graph, true) < graph_parameter_count(graph, false);
    bool rounds = precision != TYPE_FP32 && precision != source.type;
    return freezes && rounds ? copy_shard(engine, source, error) : STATUS_OK;
}

void frozen_close(FrozenCopy *copy) {
    file_close(&copy->file);
    pool_free(&copy->pool);
    copy->places = NULL;
}
