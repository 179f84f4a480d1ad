// Reads the state in a checkpoint that is known to match the graph. Nothing here is collective.
#pragma once

#include "checkpoint/layout.h"

// It keeps one shard open, as a checkpoint may have more than a process can open.
typedef struct {
    const Checkpoint *checkpoint;
    const Graph *graph;
    int64_t shard; // or NONE
    TensorFiles file;
} ShardReader;

ShardReader shard_reader_open(const Checkpoint *checkpoint, const Graph *graph);
void shard_reader_close(ShardReader *reader);

Status shard_reader_read_state(ShardReader *reader, const Parameter *parameter,
                               const SavedKind *kind, Range elements, float *out, Error *error);

// The weights themselves, in the form of Export.read.
Status shard_reader_read(void *context, int32_t parameter, Range elements, float *out,
                         Error *error);

// The type of the frozen parameters. Without any, `type` is left as it is.
Status shard_reader_frozen_type(ShardReader *reader, DataType *type, Error *error);
