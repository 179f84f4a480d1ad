// Collectives on device memory, behind one table of functions. Each is queued on the device's
// communication stream, and the device's `finish` reports its failure.
#pragma once

#include "comm/world.h"
#include "device/collectives.h"
#include "graph/rank_group.h"

// Memory that a collective may use as it likes, in slices if its data is larger.
typedef struct {
    void *memory;
    int64_t bytes; // at least 1 KiB for each rank of the group
} Scratch;

typedef struct Communicator Communicator;
struct Communicator {
    void (*destroy)(Communicator *communicator);

    // Over the shard group. `share` is either outside `whole` or this rank's part of it.
    void (*gather)(Communicator *communicator, void *whole, const void *shard, int64_t shard_bytes);

    // Over the shard group: share = (accumulate ? share : 0) + (sum of this rank's part of every
    // `whole`, in rank order). `share` may be that part, if not accumulating; `whole` is spoilt.
    // With `wire` bf16, every rank's term is rounded to it first, this rank's too.
    void (*reduce_scatter)(Communicator *communicator, float *shard, float *whole,
                           int64_t shard_count, bool accumulate, DataType reduce_dtype,
                           Scratch scratch);

    // Over the replicas, in place, summed likewise. An element's result does not depend on its
    // place or on the count, and is the same on every rank.
    void (*reduce_replicas)(Communicator *communicator, float *values, int64_t count,
                            DataType reduce_dtype, Scratch scratch);

    void (*join_sums)(Communicator *communicator, RankGroup group, ExactSum *sum);
};

// Collective. For devices whose memory the host can read. `shard_group` divides the world's size.
Status host_communicator_create(const World *world, int32_t shard_group, Device *device,
                                Communicator **communicator, Error *error);

// The same for a device whose memory the host cannot read, through a bounded pinned buffer. Its
// results are the same to the bit.
Status staged_communicator_create(const World *world, int32_t shard_group, Device *device,
                                  Communicator **communicator, Error *error);

// Collective. For ranks that each have a GPU of their own, and have loaded NCCL. It sums in an
// order of its own, which may depend on an element's place, and with `wire` bf16 rounds every
// partial sum.
Status nccl_communicator_create(const World *world, int32_t shard_group, Device *device,
                                const NcclFunctions *nccl, Communicator **communicator,
                                Error *error);
