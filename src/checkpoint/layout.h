// How a checkpoint's files and tensors are named, and how parameters are cut into its shards.
#pragma once

#include "checkpoint/checkpoint.h"

#define SHARD_PREFIX "shard-"
#define SHARD_SUFFIX ".safetensors"

// A shard's tensors are named <prefix><parameter>.
typedef struct {
    StateKind kind;
    const char *prefix;
} SavedKind;

enum { KINDS_WITHOUT_MOMENTS = 1, KINDS_WITH_MOMENTUM = 2, KINDS_WITH_MOMENTS = 3 };
extern const SavedKind saved_kinds[KINDS_WITH_MOMENTS];

// How many of saved_kinds a parameter has.
static inline int32_t kind_count(Optimizer optimizer, const SavedParameter *parameter) {
    if (optimizer == OPTIMIZER_SGD || parameter->frozen)
        return KINDS_WITHOUT_MOMENTS;
    return parameter->muon ? KINDS_WITH_MOMENTUM : KINDS_WITH_MOMENTS;
}

// How a plan cuts one of its trained parameters into the ranks' shards. A frozen one is in none.
SavedParameter parameter_as_planned(const Plan *plan, const Parameter *parameter);

// The elements of a parameter that a rank saves. Replicas are beyond the last shard.
static inline Range planned_piece(const SavedParameter *parameter, int32_t rank) {
    return parameter->frozen ? (Range){0, 0} : saved_piece(parameter, rank);
}
