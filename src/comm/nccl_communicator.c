// The communicator over NCCL. The world only carries the keys by which its groups find each other.
#include "base/size.h"
#include "comm/communicator.h"

#include <stdlib.h>

typedef struct {
    Communicator table;
    Device *device;
    const NcclFunctions *nccl;
    int32_t share, shares;
    NcclGroup *groups[GROUP_WORLD + 1];
} NcclCommunicator;

static void gather(Communicator *communicator, void *whole, const void *share,
                   int64_t share_bytes) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    self->nccl->gather(self->device, self->groups[GROUP_SHARD], whole, share, share_bytes);
}

// How many elements of each of `parts` fit the scratch, in a number that keeps slices aligned.
static int64_t slice_length(Scratch scratch, int32_t parts, DataType wire) {
    return scratch.bytes / parts / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT / type_size(wire);
}

static void reduce_scatter_rounded(const NcclCommunicator *self, float *share, const float *whole,
                                   int64_t share_count, bool accumulate, DataType wire,
                                   Scratch scratch) {
    char *terms = scratch.memory;
    int64_t step = slice_length(scratch, self->shares, wire);
    for (int64_t begin = 0; begin < share_count; begin += step) {
        int64_t count = size_min(step, share_count - begin);
        int64_t bytes = count * type_size(wire);
        for (int32_t rank = 0; rank < self->shares; rank++)
            self->nccl->pack(self->device, terms + rank * bytes, whole + rank * share_count + begin,
                             wire, count);
        char *own = terms + self->share * bytes;
        self->nccl->sum_parts(self->device, self->groups[GROUP_SHARD], own, terms, count, wire);
        self->nccl->unpack(self->device, share + begin, own, wire, count, accumulate);
    }
}

static void reduce_scatter(Communicator *communicator, float *share, float *whole,
                           int64_t share_count, bool accumulate, DataType wire, Scratch scratch) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    if (wire != TYPE_FP32) {
        reduce_scatter_rounded(self, share, whole, share_count, accumulate, wire, scratch);
        return;
    }
    float *sum = accumulate ? whole + self->share * share_count : share;
    self->nccl->sum_parts(self->device, self->groups[GROUP_SHARD], sum, whole, share_count, wire);
    if (accumulate)
        self->nccl->unpack(self->device, share, sum, wire, share_count, true);
}

static void reduce_replicas(Communicator *communicator, float *values, int64_t count, DataType wire,
                            Scratch scratch) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    NcclGroup *replicas = self->groups[GROUP_REPLICAS];
    if (wire == TYPE_FP32) {
        self->nccl->sum(self->device, replicas, values, count, wire);
        return;
    }
    int64_t step = slice_length(scratch, 1, wire);
    for (int64_t begin = 0; begin < count; begin += step) {
        int64_t size = size_min(step, count - begin);
        self->nccl->pack(self->device, scratch.memory, values + begin, wire, size);
        self->nccl->sum(self->device, replicas, scratch.memory, size, wire);
        self->nccl->unpack(self->device, values + begin, scratch.memory, wire, size, false);
    }
}

static void join_sums(Communicator *communicator, Group group, ExactSum *sum) {
    const NcclCommunicator *self = (NcclCommunicator *)communicator;
    self->nccl->join_sums(self->device, self->groups[group], sum);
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
    int32_t replica = world->rank / self->shares;
    int32_t replicas = world->size / self->shares;
    TRY(form_group(self, world, 0, world->rank, world->size, &groups[GROUP_WORLD], error));
    TRY(form_group(self, world, replica, self->share, self->shares, &groups[GROUP_SHARD], error));
    return form_group(self, world, self->share, replica, replicas, &groups[GROUP_REPLICAS], error);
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
        .table = {destroy, gather, reduce_scatter, reduce_replicas, join_sums},
        .device = device,
        .nccl = nccl,
        .share = world->rank % shard_group,
        .shares = shard_group,
    };
    if (status == STATUS_OK)
        status = form_groups(self, world, error);
    if (status == STATUS_OK)
        *communicator = &self->table;
    else
        free(self);
    return status;
}
