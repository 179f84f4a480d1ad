// The communicator for GPUs without NCCL: each slice of a collective is copied to pinned memory,
// goes through the host communicator, and is copied back. One stream orders all three, so one
// buffer is enough. No kernel waits for another rank, so ranks can take turns on one GPU.
#include "base/size.h"
#include "comm/communicator.h"

#include <stdlib.h>

enum { STAGE_BYTES = 16 << 20, SCRATCH_BYTES = 4 << 20 };

typedef struct {
    Communicator table;
    Communicator *host;
    Device *device;
    int32_t shard, shards;
    char *stage;
    Scratch scratch;
} StagedCommunicator;

static void to_host(const StagedCommunicator *self, void *stage, const void *memory,
                    int64_t bytes) {
    self->device->copy_out(self->device, STREAM_COMMUNICATE, stage, memory, bytes);
}

static void to_device(const StagedCommunicator *self, void *memory, const void *stage,
                      int64_t bytes) {
    self->device->copy_in(self->device, STREAM_COMMUNICATE, memory, stage, bytes);
}

static void gather(Communicator *communicator, void *whole, const void *shard,
                   int64_t shard_bytes) {
    const StagedCommunicator *self = (StagedCommunicator *)communicator;
    int64_t step = STAGE_BYTES / self->shards;
    for (int64_t begin = 0; begin < shard_bytes; begin += step) {
        int64_t bytes = size_min(step, shard_bytes - begin);
        char *own = self->stage + self->shard * bytes;
        to_host(self, own, (const char *)shard + begin, bytes);
        self->host->gather(self->host, self->stage, own, bytes);
        for (int32_t rank = 0; rank < self->shards; rank++) {
            char *part = (char *)whole + rank * shard_bytes;
            if (part != shard)
                to_device(self, part + begin, self->stage + rank * bytes, bytes);
        }
    }
}

// The stage holds a slice of every part, and then the result.
static void reduce_scatter(Communicator *communicator, float *shard, float *whole,
                           int64_t shard_count, bool accumulate, DataType reduce_dtype,
                           Scratch unused) {
    (void)unused;
    const StagedCommunicator *self = (StagedCommunicator *)communicator;
    float *terms = (float *)self->stage;
    int64_t step = STAGE_BYTES / type_size(TYPE_FP32) / (self->shards + 1);
    for (int64_t begin = 0; begin < shard_count; begin += step) {
        int64_t count = size_min(step, shard_count - begin);
        int64_t bytes = count * type_size(TYPE_FP32);
        float *result = terms + self->shards * count;
        for (int32_t rank = 0; rank < self->shards; rank++)
            to_host(self, terms + rank * count, whole + rank * shard_count + begin, bytes);
        if (accumulate)
            to_host(self, result, shard + begin, bytes);
        self->host->reduce_scatter(self->host, result, terms, count, accumulate, reduce_dtype,
                                   self->scratch);
        to_device(self, shard + begin, result, bytes);
    }
}

static void reduce_replicas(Communicator *communicator, float *values, int64_t count,
                            DataType reduce_dtype, Scratch unused) {
    (void)unused;
    const StagedCommunicator *self = (StagedCommunicator *)communicator;
    int64_t step = STAGE_BYTES / type_size(TYPE_FP32);
    for (int64_t begin = 0; begin < count; begin += step) {
        int64_t size = size_min(step, count - begin);
        to_host(self, self->stage, values + begin, size * type_size(TYPE_FP32));
        self->host->reduce_replicas(self->host, (float *)self->stage, size, reduce_dtype,
                                    self->scratch);
        to_device(self, values + begin, self->stage, size * type_size(TYPE_FP32));
    }
}

static void join_sums(Communicator *communicator, RankGroup group, ExactSum *sum) {
    const StagedCommunicator *self = (StagedCommunicator *)communicator;
    to_host(self, self->stage, sum, sizeof *sum);
    self->host->join_sums(self->host, group, (ExactSum *)self->stage);
    to_device(self, sum, self->stage, sizeof *sum);
}

// The first half of the stage sends, and the second receives.
static void send_receive(Communicator *communicator, Transfer out, Transfer in) {
    const StagedCommunicator *self = (StagedCommunicator *)communicator;
    int64_t step = STAGE_BYTES / 2;
    for (int64_t begin = 0; begin < size_max(out.bytes, in.bytes); begin += step) {
        Transfer sent = transfer_part(out, begin, step), received = transfer_part(in, begin, step);
        if (sent.bytes > 0)
            to_host(self, self->stage, sent.memory, sent.bytes);
        self->host->send_receive(self->host, (Transfer){self->stage, sent.bytes, out.peer},
                                 (Transfer){self->stage + step, received.bytes, in.peer});
        if (received.bytes > 0)
            to_device(self, received.memory, self->stage + step, received.bytes);
    }
}

static void destroy(Communicator *communicator) {
    StagedCommunicator *self = (StagedCommunicator *)communicator;
    self->host->destroy(self->host);
    free(self);
}

Status staged_communicator_create(const World *world, int32_t shard_group, Device *device,
                                  Communicator **communicator, Error *error) {
    *communicator = NULL;
    Communicator *host = NULL;
    TRY(host_communicator_create(world, shard_group, device, &host, error));
    int64_t scratch_bytes = size_max(SCRATCH_BYTES, world->size * KIB);
    void *pinned = NULL;
    StagedCommunicator *self = malloc(sizeof *self);
    Status status =
        self ? device->allocate_pinned(device, STAGE_BYTES + scratch_bytes, &pinned, error)
             : FAIL_NO_MEMORY(error);
    status = world_agree(world, status, error);
    if (status != STATUS_OK || !self) {
        host->destroy(host);
        free(self);
        return status;
    }
    *self = (StagedCommunicator){
        .table = {destroy, gather, reduce_scatter, reduce_replicas, join_sums, send_receive},
        .host = host,
        .device = device,
        .shard = world->rank % shard_group,
        .shards = shard_group,
        .stage = pinned,
        .scratch = {(char *)pinned + STAGE_BYTES, scratch_bytes},
    };
    *communicator = &self->table;
    return STATUS_OK;
}
