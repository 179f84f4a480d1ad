// What a plan is asked to do.
#pragma once

#include "base/floats.h"

#include <stdbool.h>

enum { AUTO = -1 }; // leaves a choice to plan_search

typedef enum { SHARDING_NONE, SHARDING_OPTIMIZER, SHARDING_GRADIENTS, SHARDING_FULL } Sharding;
typedef enum { WRAP_BLOCK, WRAP_ROOT, WRAP_SIZE, WRAP_GLOB } WrapPolicy;
typedef enum { PREFETCH_OFF, PREFETCH_POST, PREFETCH_PRE } BackwardPrefetch;
typedef enum { OPTIMIZER_ADAMW, OPTIMIZER_SGD, OPTIMIZER_MUON } Optimizer;

typedef enum {
    RECOMPUTE_NONE,
    RECOMPUTE_REENTRANT,     // replay the whole region
    RECOMPUTE_NON_REENTRANT, // replay what the backward pass reads
    RECOMPUTE_SELECTIVE,     // as non-reentrant, but keep the results of matmuls and attention
} Recompute;

typedef enum {
    OFFLOAD_OPTIMIZER = 1, // master weights, moments and gradients
    OFFLOAD_PARAMETERS = 2,
    OFFLOAD_ACTIVATIONS = 4,
    OFFLOAD_ALL = 7,
} OffloadFlag;

typedef struct Plan Plan;

// The strings and the lender are borrowed, and must outlive the plan.
typedef struct {
    // Without `training` there is no state but the weights, and one program: that which predicts,
    // if there is a `prediction`, and otherwise that which evaluates.
    bool training;
    const char *prediction; // one of the graph's outputs that is no sum, or NULL
    int32_t length;         // most positions in a row
    int64_t batch_rows;     // most rows in a step, over all ranks
    bool unpacked;          // rows may be far shorter than `length`
    int32_t ranks;
    int32_t shard_group; // divides `ranks`
    Sharding sharding;
    WrapPolicy wrap;
    int64_t wrap_size;
    const char *wrap_glob;
    DataType precision, reduce_precision;
    DataType state_precision; // fp32 or bf16: of master weights, kept gradients and moments
    Optimizer optimizer;
    int32_t recompute_group;    // blocks in an outer region; 0 for none
    const char *recompute_glob; // selects the regions in place of `recompute_blocks`; or NULL
    bool offload_takes_memory;  // offloaded bytes count as the rank's own, as on tmpfs
    int64_t offload_limit;      // most offloaded bytes on a rank, for plan_search; 0 for no limit

    // With `sequences`, a plan that does not train generates: its attention keeps a KV cache of so
    // many sequences of `positions` tokens, and its micro-batch is one row of their next tokens.
    int32_t sequences, positions;
    const Plan *lender;  // whose weights and idle memory a guest uses, or NULL; see plan_as_guest
    bool copies_weights; // a guest keeps whole copies of those that are sharded or offloaded

    // Each of these may be AUTO for plan_search.
    int32_t micro_batch;
    int32_t recompute;         // a Recompute
    int32_t recompute_blocks;  // how many, from the first; a larger number means all
    int32_t reshard;           // after the forward pass: 0 or 1
    int32_t forward_prefetch;  // units ahead
    int32_t backward_prefetch; // a BackwardPrefetch
    int32_t offload;           // OffloadFlags
} PlanOptions;
