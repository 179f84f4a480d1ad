// A frozen weight has no master copy, so a 16-bit run may hold only a rounded one. Checkpoints and
// exports need the original, and by then the model's files may have changed or gone. So each rank
// keeps its shard of them in a file without a name.
#include "checkpoint/shard_reader.h"
#include "job/run_parts.h"

static Status read_from_model(void *weights, int32_t parameter, Range elements, float *out,
                              Error *error) {
    return weights_read(weights, parameter, elements, out, error);
}

static int64_t float_bytes(int64_t count) {
    return count * (int64_t)sizeof(float);
}

static Status read_from_copy(void *context, int32_t parameter, Range elements, float *out,
                             Error *error) {
    const FrozenCopy *copy = context;
    return file_read(&copy->file, float_bytes(copy->places[parameter] + elements.begin), out,
                     float_bytes(range_size(elements)), error);
}

// Replicas neither save nor export.
static Range own_piece(const Run *run, int32_t parameter) {
    const Plan *plan = &run->planning.plan;
    if (!parameter_is_frozen(&run->inputs.graph, parameter) || run->world->rank >= plan->shards)
        return (Range){0, 0};
    SavedParameter planned =
        parameter_as_planned(plan, &run->inputs.graph.parameters.items[parameter]);
    return saved_piece(&planned, run->world->rank);
}

static Status create_file(const Run *run, File *file, int64_t bytes, Error *error) {
    char folder[PATH_MAX];
    TRY(run_scratch_folder(run, folder, error));
    return file_create_scratch(file, folder, bytes, error);
}

static Status copy_shard(Run *run, Originals from, Error *error) {
    FrozenCopy *copy = &run->frozen;
    file_close(&copy->file); // the library may resume again and again
    pool_free(&copy->pool);
    int32_t count = run->inputs.graph.parameters.count;
    copy->places = POOL_NEW(&copy->pool, int64_t, count);
    float *chunk = POOL_NEW(&copy->pool, float, TENSORS_CHUNK);
    TRY(POOL_STATUS(&copy->pool, error));
    int64_t total = 0;
    for (int32_t parameter = 0; parameter < count; parameter++) {
        Range own = own_piece(run, parameter);
        copy->places[parameter] = total - own.begin;
        total += range_size(own);
    }
    if (total > 0)
        TRY(create_file(run, &copy->file, float_bytes(total), error));
    for (int32_t parameter = 0; parameter < count; parameter++) {
        Range own = own_piece(run, parameter);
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

static bool rounds(const Run *run, DataType type) {
    DataType precision = run->planning.plan.options.precision;
    return precision != TYPE_FP32 && precision != type;
}

static Status keep(Run *run, Originals from, Error *error) {
    bool copies = rounds(run, from.type);
    run->trainer.originals = (Originals){from.type, copies ? read_from_copy : NULL, &run->frozen};
    return copies ? copy_shard(run, from, error) : STATUS_OK;
}

static Status keep_from_checkpoint(Run *run, Error *error) {
    ShardReader reader = shard_reader_open(&run->origin.checkpoint, &run->inputs.graph);
    Originals from = {.read = shard_reader_read, .context = &reader};
    Status status = shard_reader_frozen_type(&reader, &from.type, error);
    if (status == STATUS_OK)
        status = keep(run, from, error);
    shard_reader_close(&reader);
    return status;
}

Status frozen_keep_originals(Run *run, Error *error) {
    const Graph *graph = &run->inputs.graph;
    if (graph_parameter_count(graph, true) == graph_parameter_count(graph, false))
        return STATUS_OK;
    WeightReader *weights = run->inputs.weights;
    Status status =
        run_is_resumed(run)
            ? keep_from_checkpoint(run, error)
            : keep(run, (Originals){weights_frozen_type(weights), read_from_model, weights}, error);
    return world_agree(run->world, status, error);
}
