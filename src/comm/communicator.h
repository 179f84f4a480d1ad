// Collectives on device memory, behind one table of functions. Each is queued on the device's
// communication stream, and the device's `finish` reports its failure.
#pragma once

#include "base/size.h"
#include "comm/world.h"
#include "device/collectives.h"
#include "graph/rank_group.h"

// Memory that a collective may use as it likes, in slices if its data is larger.
typedef struct {
    void *memory;
    int64_t bytes; // at least 1 KiB for each rank of the group
} Scratch;

// Gives up to `most` bytes of a transfer, from `begin` on.
static inline Transfer transfer_part(Transfer whole, int64_t begin, int64_t most) {
    Range part = range_intersect((Range){begin, begin + most}, (Range){0, whole.bytes});
    char *memory = range_size(part) > 0 ? (char *)whole.memory + begin : NULL;
    return (Transfer){memory, range_size(part), whole.peer};
}

typedef struct Communicator Communicator;
struct Communicator {
    void (*destroy)(Communicator *communicator);

    // Gathers over the shard group. `shard` is either outside `whole` or this rank's part of it.
    void (*gather)(Communicator *communicator, void *whole, const void *shard, int64_t shard_bytes);

    // Sums this rank's part of every `whole` in the shard group, in rank order, and overwrites
    // `shard` or adds to it. If it overwrites, `shard` may be that part. `whole` is spoilt. Every
    // rank's term is first rounded to the reduce dtype, this rank's too.
    void (*reduce_scatter)(Communicator *communicator, float *shard, float *whole,
                           int64_t shard_count, bool accumulate, DataType reduce_dtype,
                           Scratch scratch);

    // Sums over the replicas in place, in rank order, after rounding each term to the reduce dtype.
    // An element's result does not depend on its place or on the count, and is the same on every
    // rank.
    void (*reduce_replicas)(Communicator *communicator, float *values, int64_t count,
                            DataType reduce_dtype, Scratch scratch);

    void (*join_sums)(Communicator *communicator, RankGroup group, ExactSum *sum);

    // Sends and receives at once, within the shard group, where peers are counted from 0. Only the
    // peers take part, each with a transfer of the same size. A rank is its own peer for both or
    // for neither. The two may not overlap.
    void (*send_receive)(Communicator *communicator, Transfer out, Transfer in);
};

// Creating a communicator is collective, and `shard_group` must divide the world's size.

// The host communicator is for a device whose memory the host can read.
Status host_communicator_create(const World *world, int32_t shard_group, Device *device,
                                Communicator **communicator, Error *error);

// The staged communicator is for a device whose memory the host cannot read. It goes through a
// bounded pinned buffer, and gives the host communicator's results to the bit.
Status staged_communicator_create(const World *world, int32_t shard_group, Device *device,
                                  Communicator **communicator, Error *error);

// The NCCL communicator is for ranks that each have a GPU of their own, and have loaded NCCL. It
// sums in an order of its own, which may depend on an element's place, and rounds every partial sum
// to the reduce dtype.
Status nccl_communicator_create(const World *world, int32_t shard_group, Device *device,
                                const NcclFunctions *nccl, Communicator **communicator,
                                Error *error);
