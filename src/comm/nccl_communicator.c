// The communicator over NCCL. The world only carries the keys by which its groups find each other.
#include "base/size.h"
#include "comm/communicator.h"

#include <stdlib.h>

typedef struct {
    Communicator table;
    Device *device;
    const NcclFunctions *nccl;
    int32_t shard, shards;
    NcclGroup *groups[GROUP_WORLD + 1];
} NcclCommunicator;

static void gather(Communicator *communicator, void *whole, const void *shard,
                   int64_t shard_bytes) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    self->nccl->all_gather(self->device, self->groups[GROUP_SHARD], whole, shard, shard_bytes);
}

// Each collective costs the host a thread of NCCL's, so values are rounded where they lie, and go
// in one. A cast must not overlap itself: the first few pass through the scratch, and after them
// each run of values, as long as all before it, lands on those that have been read.
static int64_t first_run(int64_t count, DataType reduce_dtype, Scratch scratch) {
    return size_min(count,
                    scratch.bytes / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT / type_size(reduce_dtype));
}

// Leaves `count` 16-bit values in the first half of `values`.
static void round_in_place(const NcclCommunicator *self, float *values, int64_t count,
                           DataType reduce_dtype, Scratch scratch) {
    int64_t done = first_run(count, reduce_dtype, scratch);
    self->nccl->cast(self->device, scratch.memory, reduce_dtype, values, TYPE_FP32, done, false);
    self->nccl->cast(self->device, values, reduce_dtype, scratch.memory, reduce_dtype, done, false);
    for (; done < count; done *= 2)
        self->nccl->cast(self->device, (uint16_t *)values + done, reduce_dtype, values + done,
                         TYPE_FP32, size_min(done, count - done), false);
}

// Undoes round_in_place, from its last run to its first.
static void widen_in_place(const NcclCommunicator *self, float *values, int64_t count,
                           DataType reduce_dtype, Scratch scratch) {
    int64_t first = first_run(count, reduce_dtype, scratch), end = first;
    while (end < count)
        end *= 2;
    for (; end > first; end /= 2)
        self->nccl->cast(self->device, values + end / 2, TYPE_FP32, (uint16_t *)values + end / 2,
                         reduce_dtype, size_min(end, count) - end / 2, false);
    self->nccl->cast(self->device, scratch.memory, reduce_dtype, values, reduce_dtype, first,
                     false);
    self->nccl->cast(self->device, values, TYPE_FP32, scratch.memory, reduce_dtype, first, false);
}

// If `shard` is a part of `whole`, the first rank's sums lie under their own place. The others' lie
// wholly before theirs.
static void reduce_scatter_rounded(const NcclCommunicator *self, float *shard, float *whole,
                                   int64_t shard_count, bool accumulate, DataType reduce_dtype,
                                   Scratch scratch) {
    round_in_place(self, whole, self->shards * shard_count, reduce_dtype, scratch);
    uint16_t *own = (uint16_t *)whole + self->shard * shard_count;
    self->nccl->reduce_scatter(self->device, self->groups[GROUP_SHARD], own, whole, shard_count,
                               reduce_dtype);
    if (shard == whole)
        widen_in_place(self, shard, shard_count, reduce_dtype, scratch);
    else
        self->nccl->cast(self->device, shard, TYPE_FP32, own, reduce_dtype, shard_count,
                         accumulate);
}

static void reduce_scatter(Communicator *communicator, float *shard, float *whole,
                           int64_t shard_count, bool accumulate, DataType reduce_dtype,
                           Scratch scratch) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    if (reduce_dtype != TYPE_FP32) {
        reduce_scatter_rounded(self, shard, whole, shard_count, accumulate, reduce_dtype, scratch);
        return;
    }
    float *sum = accumulate ? whole + self->shard * shard_count : shard;
    self->nccl->reduce_scatter(self->device, self->groups[GROUP_SHARD], sum, whole, shard_count,
                               reduce_dtype);
    if (accumulate)
        self->nccl->cast(self->device, shard, TYPE_FP32, sum, reduce_dtype, shard_count, true);
}

static void reduce_replicas(Communicator *communicator, float *values, int64_t count,
                            DataType reduce_dtype, Scratch scratch) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    NcclGroup *replicas = self->groups[GROUP_REPLICAS];
    if (reduce_dtype != TYPE_FP32)
        round_in_place(self, values, count, reduce_dtype, scratch);
    self->nccl->all_reduce(self->device, replicas, values, count, reduce_dtype);
    if (reduce_dtype != TYPE_FP32)
        widen_in_place(self, values, count, reduce_dtype, scratch);
}

static void join_sums(Communicator *communicator, RankGroup group, ExactSum *sum) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    self->nccl->join_sums(self->device, self->groups[group], sum);
}

static void send_receive(Communicator *communicator, Transfer out, Transfer in) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    self->nccl->send_receive(self->device,
                             out.peer == self->shard ? NULL : self->groups[GROUP_SHARD], out, in);
}

static void destroy(Communicator *communicator) {
    free(communicator);
}

// Ranks of one colour form a group of `size`. Only its first member's key is not zeros, so a sum
// hands out all the groups' keys at once.
static Status form_group(const NcclCommunicator *self, const World *world, int32_t colour,
                         int32_t place, int32_t size, NcclGroup **group, Error *error) {
    *group = size == world->size ? self->groups[GROUP_WORLD] : NULL;
    if (*group || size == 1)
        return STATUS_OK;
    int32_t colours = world->size / size;
    NcclKey *keys = calloc((size_t)colours, sizeof *keys);
    Status status = keys ? STATUS_OK : FAIL_NO_MEMORY(error);
    if (keys && place == 0)
        status = self->nccl->make_key(self->device, &keys[colour], error);
    status = world_agree(world, status, error);
    if (status == STATUS_OK)
        status = world_combine(world, COMBINE_SUM, (int64_t *)keys, colours * COUNT_OF(keys->words),
                               error);
    if (status == STATUS_OK)
        status = self->nccl->join(self->device, &keys[colour], place, size, group, error);
    free(keys);
    return world_agree(world, status, error);
}

// The world comes first, because it also serves as any group that holds every rank.
static Status form_groups(NcclCommunicator *self, const World *world, Error *error) {
    NcclGroup **groups = self->groups;
    int32_t replica = world->rank / self->shards;
    int32_t replicas = world->size / self->shards;
    TRY(form_group(self, world, 0, world->rank, world->size, &groups[GROUP_WORLD], error));
    TRY(form_group(self, world, replica, self->shard, self->shards, &groups[GROUP_SHARD], error));
    return form_group(self, world, self->shard, replica, replicas, &groups[GROUP_REPLICAS], error);
}

Status nccl_communicator_create(const World *world, int32_t shard_group, Device *device,
                                const NcclFunctions *nccl, Communicator **communicator,
                                Error *error) {
    *communicator = NULL;
    if (shard_group < 1 || world->size % shard_group != 0)
        return FAIL(error, STATUS_BAD_INPUT, "--shard-group %d does not divide the %d ranks",
                    shard_group, world->size);

    NcclCommunicator *self = malloc(sizeof *self);
    Status status = world_agree(world, self ? STATUS_OK : FAIL_NO_MEMORY(error), error);
    if (!self)
        return status;
    *self = (NcclCommunicator){
        .table = {destroy, gather, reduce_scatter, reduce_replicas, join_sums, send_receive},
        .device = device,
        .nccl = nccl,
        .shard = world->rank % shard_group,
        .shards = shard_group,
    };
    if (status == STATUS_OK)
        status = form_groups(self, world, error);
    if (status == STATUS_OK)
        *communicator = &self->table;
    else
        free(self);
    return status;
}
