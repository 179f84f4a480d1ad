// The sets of ranks that a collective can run over.
#pragma once

// With shard groups of G ranks, rank r holds shard r % G.
typedef enum {
    GROUP_SHARD,    // the G consecutive ranks that hold one copy of the state between them
    GROUP_REPLICAS, // the ranks that hold the same shard
    GROUP_WORLD,
} RankGroup;
