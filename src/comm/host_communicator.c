// The communicator over the world's link: each collective is a host function on the communication
// stream.
#include "comm/communicator.h"
#include "comm/team.h"

#include <assert.h>
#include <stdlib.h>

typedef struct {
    Communicator table;
    Device *device;
    Team teams[GROUP_WORLD + 1];
} HostCommunicator;

typedef struct {
    const Team *team;
    union {
        struct {
            char *whole;
            const char *shard;
            int64_t shard_bytes;
        } gather;
        Reduction reduction;
        ExactSum *sum;
        struct {
            Transfer out, in;
        } transfers;
    };
} Call;

static_assert(sizeof(Call) <= HOST_ARGUMENT_BYTES, "a call must fit a stream's queue");

static void queue(Communicator *communicator, RankGroup group, HostFunction function, Call call) {
    HostCommunicator *self = (HostCommunicator *)communicator;
    call.team = &self->teams[group];
    self->device->call(self->device, STREAM_COMMUNICATE, function, &call, sizeof call);
}

static Status run_gather(void *argument, Error *error) {
    const Call *call = argument;
    int64_t bytes = call->gather.shard_bytes;
    char *own = call->gather.whole + call->team->rank * bytes;
    if (own != call->gather.shard)
        memcpy(own, call->gather.shard, (size_t)bytes);
    return team_gather(call->team, call->gather.whole, call->team->size * bytes, 1, error);
}

static void gather(Communicator *communicator, void *whole, const void *shard,
                   int64_t shard_bytes) {
    queue(communicator, GROUP_SHARD, run_gather, (Call){.gather = {whole, shard, shard_bytes}});
}

static Status run_reduce_scatter(void *argument, Error *error) {
    const Call *call = argument;
    return team_reduce(call->team, &call->reduction, error);
}

static void reduce_scatter(Communicator *communicator, float *shard, float *whole,
                           int64_t shard_count, bool accumulate, DataType reduce_dtype,
                           Scratch scratch) {
    int64_t count = shard_count * ((HostCommunicator *)communicator)->teams[GROUP_SHARD].size;
    Reduction reduction = {shard, whole, count, accumulate, reduce_dtype, scratch};
    queue(communicator, GROUP_SHARD, run_reduce_scatter, (Call){.reduction = reduction});
}

// Each rank sums one part, and then they trade parts, so all hold the same bits.
static Status run_reduce_replicas(void *argument, Error *error) {
    const Call *call = argument;
    Reduction reduction = call->reduction;
    float *values = reduction.shard;
    Range own = team_part(call->team, call->team->rank, reduction.count);
    reduction.shard += size_min(own.begin, reduction.count);
    TRY(team_reduce(call->team, &reduction, error));
    return team_gather(call->team, values, reduction.count, sizeof *values, error);
}

static void reduce_replicas(Communicator *communicator, float *values, int64_t count,
                            DataType reduce_dtype, Scratch scratch) {
    Reduction reduction = {values, values, count, false, reduce_dtype, scratch};
    queue(communicator, GROUP_REPLICAS, run_reduce_replicas, (Call){.reduction = reduction});
}

static Status run_join_sums(void *argument, Error *error) {
    const Call *call = argument;
    if (call->team->size == 1)
        return STATUS_OK;
    return call->team->transport->combine(call->team, COMBINE_SUM, call->sum->words,
                                          EXACT_SUM_WORDS, error);
}

static void join_sums(Communicator *communicator, RankGroup group, ExactSum *sum) {
    queue(communicator, group, run_join_sums, (Call){.sum = sum});
}

static Status run_send_receive(void *argument, Error *error) {
    const Call *call = argument;
    return team_send_receive(call->team, call->transfers.out, call->transfers.in, error);
}

static void send_receive(Communicator *communicator, Transfer out, Transfer in) {
    queue(communicator, GROUP_SHARD, run_send_receive, (Call){.transfers = {out, in}});
}

static void destroy(Communicator *communicator) {
    HostCommunicator *self = (HostCommunicator *)communicator;
    for (int32_t group = 0; group < COUNT_OF(self->teams); group++)
        if (self->teams[group].size > 1)
            self->teams[group].transport->close(&self->teams[group]);
    free(self);
}

// Forms a team of `size` ranks: `first`, `first + stride` and so on.
static Status form_team(const World *world, int32_t first, int32_t stride, int32_t size, Team *team,
                        Error *error) {
    Team formed = {.rank = (world->rank - first) / stride, .size = size};
    if (size > 1) {
        formed.transport = world->link->transport;
        TRY(formed.transport->split(world->link, first, stride, &formed, error));
    }
    *team = formed;
    return STATUS_OK;
}

static Status form_teams(const World *world, int32_t shard_group, Team *teams, Error *error) {
    int32_t shard = world->rank % shard_group;
    int32_t replicas = world->size / shard_group;
    TRY(form_team(world, world->rank - shard, 1, shard_group, &teams[GROUP_SHARD], error));
    TRY(form_team(world, shard, shard_group, replicas, &teams[GROUP_REPLICAS], error));
    return form_team(world, 0, 1, world->size, &teams[GROUP_WORLD], error);
}

Status host_communicator_create(const World *world, int32_t shard_group, Device *device,
                                Communicator **communicator, Error *error) {
    *communicator = NULL;
    if (shard_group < 1 || world->size % shard_group != 0)
        return FAIL(error, STATUS_BAD_INPUT, "--shard-group %d does not divide the %d ranks",
                    shard_group, world->size);

    HostCommunicator *self = calloc(1, sizeof *self);
    Status status = world_agree(world, self ? STATUS_OK : FAIL_NO_MEMORY(error), error);
    if (!self)
        return status;
    self->table =
        (Communicator){destroy, gather, reduce_scatter, reduce_replicas, join_sums, send_receive};
    self->device = device;
    if (status == STATUS_OK)
        status = form_teams(world, shard_group, self->teams, error);
    if (status == STATUS_OK)
        *communicator = &self->table;
    else
        destroy(&self->table);
    return status;
}
