// The collectives of a device that can reach its peers without the host, as GPUs do through NCCL.
// This header names no type of NCCL or CUDA, so communicators are built without either.
#pragma once

#include "device/device.h"

// The members of a group find each other by a key.
typedef struct {
    int64_t words[16];
} NcclKey;

// The GPUs that take part in a collective together. NULL stands for this GPU alone.
typedef struct NcclGroup NcclGroup;

// Bytes that go to one member of a group, or come from one. There may be none.
typedef struct {
    void *memory;
    int64_t bytes;
    int32_t peer;
} Transfer;

// A function that takes no Error queues its work on the device's communication stream. Counts are
// in elements.
typedef struct {
    // This must be called first. It fails if NCCL is not installed.
    Status (*load)(Device *device, Error *error);

    // One member makes a key, and then all join with it. The device owns its groups.
    Status (*make_key)(Device *device, NcclKey *key, Error *error);
    Status (*join)(Device *device, const NcclKey *key, int32_t place, int32_t size,
                   NcclGroup **group, Error *error);

    // `shard` is either outside `whole` or this member's part of it.
    void (*all_gather)(Device *device, NcclGroup *group, void *whole, const void *shard,
                       int64_t shard_bytes);
    void (*reduce_scatter)(Device *device, NcclGroup *group, void *shard, const void *whole,
                           int64_t shard_count, DataType type);
    void (*all_reduce)(Device *device, NcclGroup *group, void *values, int64_t count,
                       DataType type);
    void (*join_sums)(Device *device, NcclGroup *group, ExactSum *sum);
    // As Communicator's.
    void (*send_receive)(Device *device, NcclGroup *group, Transfer out, Transfer in);

    // Casts `from` to the type of `to`, and overwrites `to` or adds to it. The two must not
    // overlap.
    void (*cast)(Device *device, void *to, DataType to_type, const void *from, DataType from_type,
                 int64_t count, bool accumulate);
} NcclFunctions;
