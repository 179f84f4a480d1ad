// The shard that holds all of a run's frozen parameters, whole and as they came. It never changes,
// so the run's checkpoints share one file. Nothing here is collective.
#pragma once

#include "checkpoint/checkpoint.h"
#include "format/linked_file.h"

#define FROZEN_SHARD "shard-frozen.safetensors"

// It holds no file when zeroed.
typedef struct FrozenShard {
    const Graph *graph;
    DataType type; // holds every frozen parameter exactly but the precise ones, which are fp32
    LinkedFile linked;
} FrozenShard;

static inline int64_t frozen_parameter_count(const Graph *graph) {
    return graph_parameter_count(graph, false) - graph_parameter_count(graph, true);
}

int64_t frozen_shard_bytes(const FrozenShard *shard); // of its tensors

// Says whether working weights of this type would hold every frozen parameter exactly.
bool frozen_shard_fits(const FrozenShard *shard, DataType precision);

// Writes the file anew, on the disk of `folder` and if possible without a name. If `expected` has
// any bytes, other ones are refused. The checkpoints that share the earlier file get the new one.
Status frozen_shard_write(FrozenShard *shard, WeightSource source, const char *folder,
                          Digest expected, const Progress *progress, Error *error);

// Takes the file of a checked checkpoint that matches the graph, if it has one that we could have
// written. Otherwise the shard holds none afterwards.
Status frozen_shard_adopt(FrozenShard *shard, const Checkpoint *checkpoint, Error *error);

// In the form of WeightSource.read, for a FrozenShard.
Status frozen_shard_read(void *context, int32_t parameter, Range elements, float *out,
                         Error *error);

// Puts the file into a checkpoint that should have its bytes, and into all beside it that share the
// damaged one.
Status frozen_shard_replace(FrozenShard *shard, const Checkpoint *checkpoint, Error *error);

const SavedFile *manifest_frozen_shard(const Manifest *manifest); // or NULL
