// Finds the shards that hold some elements of a parameter, and reads each one's piece.
#include "checkpoint/shard_reader.h"

#include <inttypes.h>
#include <stdio.h>

ShardReader shard_reader_open(const Checkpoint *checkpoint, const Graph *graph) {
    return (ShardReader){.checkpoint = checkpoint, .graph = graph, .shard = NONE};
}

void shard_reader_close(ShardReader *reader) {
    tensors_close(&reader->file);
}

static Status turn_to(ShardReader *reader, int64_t shard, Error *error) {
    if (reader->shard == shard)
        return STATUS_OK;
    const Checkpoint *checkpoint = reader->checkpoint;
    char path[PATH_MAX];
    TRY(path_join(path, checkpoint->folder, checkpoint->manifest.shards.items[shard].name, error));
    tensors_close(&reader->file);
    reader->shard = shard;
    return tensors_open_file(&reader->file, path, error);
}

Status shard_reader_read_state(ShardReader *reader, const Parameter *parameter,
                               const SavedKind *kind, Range elements, float *out, Error *error) {
    const SavedParameter *saved = manifest_find(&reader->checkpoint->manifest, parameter->name);
    char name[2 * MANIFEST_MAX_NAME];
    snprintf(name, sizeof name, "%s%s", kind->prefix, saved->name);
    Range shards = saved_shards(saved, elements);
    for (int64_t shard = shards.begin; shard < shards.end; shard++) {
        TRY(turn_to(reader, shard, error));
        Range piece = saved_piece(saved, shard);
        const StoredTensor *tensor = tensors_find(&reader->file, name);
        if (!tensor || !tensor->readable || tensor->elements != range_size(piece))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s lacks the %" PRId64 " numbers of %s that the manifest puts there",
                        reader->file.files.items[0].path, range_size(piece), name);
        Range part = range_intersect(piece, elements);
        TRY(tensors_read(&reader->file, tensor, range_shift(part, -piece.begin),
                         out + (part.begin - elements.begin), error));
    }
    return STATUS_OK;
}

Status shard_reader_read(void *context, int32_t parameter, Range elements, float *out,
                         Error *error) {
    ShardReader *reader = context;
    return shard_reader_read_state(reader, &reader->graph->parameters.items[parameter],
                                   &saved_kinds[0], elements, out, error);
}

// A save gives all frozen parameters one type, but the precise ones.
Status shard_reader_frozen_type(ShardReader *reader, DataType *type, Error *error) {
    int32_t parameter = 0;
    while (!parameter_is_frozen(reader->graph, parameter) ||
           reader->graph->parameters.items[parameter].is_precise)
        if (++parameter == reader->graph->parameters.count)
            return STATUS_OK;
    float first = 0;
    TRY(shard_reader_read(reader, parameter, (Range){0, 1}, &first, error));
    char name[2 * MANIFEST_MAX_NAME];
    snprintf(name, sizeof name, "%s%s", saved_kinds[0].prefix,
             reader->graph->parameters.items[parameter].name);
    *type = tensors_find(&reader->file, name)->type;
    return STATUS_OK;
}
