// What the files behind checkpoint.h share: names on disk, how weights are cut into shards, and the
// folder that a save fills.
#pragma once

#include "base/file_lock.h"
#include "checkpoint/checkpoint.h"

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

static inline const Unit *parameter_unit(const Plan *plan, const Parameter *parameter) {
    return &plan->units.items[plan->places[parameter->parameter_group].unit];
}

// How a plan cuts one of its weights among the shares.
SavedParameter parameter_as_planned(const Plan *plan, const Parameter *parameter);

// A checkpoint while it is written, under a hidden name.
typedef struct {
    char path[PATH_MAX];
    FileLock lock; // on rank 0, from draft_create to draft_close
} Draft;

Status draft_name(Draft *draft, const char *folder, Error *error);
Status draft_create(Draft *draft, const CheckpointRequest *request, Error *error);
Status draft_publish(const Draft *draft, const CheckpointRequest *request, Error *error);
void draft_close(Draft *draft, const char *folder); // discards what was not published
