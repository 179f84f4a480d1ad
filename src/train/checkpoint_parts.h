// What the files behind checkpoint.h share: names on disk, and the folder that a save fills.
#pragma once

#include "train/checkpoint.h"

#define SHARD_PREFIX "shard-"
#define SHARD_SUFFIX ".safetensors"

// A shard's tensors are named <prefix><weight>.
typedef struct {
    StateKind kind;
    const char *prefix;
} SavedKind;

enum { KINDS_WITHOUT_MOMENTS = 1, KINDS_WITH_MOMENTS = 3 };
extern const SavedKind saved_kinds[KINDS_WITH_MOMENTS];

// How many of saved_kinds a weight has.
static inline int32_t kind_count(Optimizer optimizer, bool frozen) {
    return optimizer == OPTIMIZER_ADAMW && !frozen ? KINDS_WITH_MOMENTS : KINDS_WITHOUT_MOMENTS;
}

static inline const Unit *weight_unit(const Plan *plan, const Weight *weight) {
    return &plan->units.items[plan->places[weight->parameter].unit];
}

// How a plan cuts one of its weights among the shares.
SavedWeight weight_as_planned(const Plan *plan, const Weight *weight);

// Each file that export_description may write, and then NULL.
const char *description_name(int32_t index);

// The hidden name under which `folder` is written.
Status draft_name(char draft[PATH_MAX], const char *folder, Error *error);
Status draft_create(const char *draft, const CheckpointRequest *request, Error *error);
Status draft_publish(const char *draft, const CheckpointRequest *request, Error *error);
void draft_discard(const char *draft, const char *folder);

// Reads the weights of a checkpoint that is known to match the graph; not collective.
// It keeps one shard open, as a checkpoint may have more than a process can open.
typedef struct {
    const Checkpoint *checkpoint;
    const Graph *graph;
    int64_t shard; // or NONE
    TensorFiles file;
} ShardReader;

ShardReader shard_reader_open(const Checkpoint *checkpoint, const Graph *graph);
Status shard_reader_read(void *context, int32_t weight, Range elements, float *out, Error *error);
Status shard_reader_frozen_type(ShardReader *reader, DataType *type, Error *error);
void shard_reader_close(ShardReader *reader);
