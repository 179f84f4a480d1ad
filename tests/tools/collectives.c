// Checks the world's messages and the MPI and staged communicators on RANKS ranks, for every shard
// group that divides them: collectives RANKS [time]. Any rank can compute any other's terms, and so
// the exact bits of every result. With `time` it measures the collectives instead.
#include "base/progress.h"
#include "base/size.h"
#include "cli/launch/launch.h"
#include "comm/communicator.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// Runs each call at once, on a copy of its argument.
typedef struct {
    Device table;
    Status status;
    Error error;
    void *pinned;
} InlineDevice;

static void call_inline(Device *device, Stream stream, HostFunction function, const void *argument,
                        size_t size) {
    InlineDevice *self = (InlineDevice *)device;
    _Alignas(max_align_t) char copy[HOST_ARGUMENT_BYTES];
    if (stream != STREAM_COMMUNICATE || size > sizeof copy)
        self->status = FAIL(&self->error, STATUS_FAILED, "a call breaks the device's rules");
    if (self->status == STATUS_OK)
        self->status = function(memcpy(copy, argument, size), &self->error);
}

static Status pin_inline(Device *device, int64_t bytes, void **pinned, Error *error) {
    *pinned = ((InlineDevice *)device)->pinned = calloc(1, (size_t)bytes);
    return *pinned ? STATUS_OK : FAIL_NO_MEMORY(error);
}

static void copy_inline(Device *device, Stream stream, void *to, const void *from, int64_t bytes) {
    (void)device, (void)stream;
    memcpy(to, from, (size_t)bytes);
}

typedef struct {
    World world;
    InlineDevice device;
    Communicator *communicator;
    int32_t group;
    int checks;
} Bench;

static void require(const Bench *bench, bool holds, const char *claim, int line) {
    if (holds && bench->device.status == STATUS_OK)
        return;
    fprintf(stderr, "line %d, rank %d, shard group %d: %s\n", line, bench->world.rank, bench->group,
            bench->device.status == STATUS_OK ? claim : bench->device.error.message);
    world_abort(&bench->world, 1);
    exit(1);
}

#define REQUIRE(claim) require(bench, claim, #claim, __LINE__)

// Magnitudes vary widely, so a sum in another order has other bits.
static float term(int32_t rank, int64_t index) {
    uint64_t mixed = ((uint64_t)index * 64 + (uint64_t)rank + 1) * 0x9e3779b97f4a7c15;
    uint32_t bits = (uint32_t)((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9 >> 32);
    return float_from_bits((bits & 0x83ffffff) | 0x3c000000);
}

enum { GUARD = 16, OLD_SHARD = 63 }; // the rank whose terms a share holds beforehand

// The terms go on past the end, where `release` checks that they are untouched.
static float *terms(int32_t rank, int64_t count) {
    float *values = malloc((size_t)(count + GUARD) * sizeof *values);
    if (!values)
        exit(1);
    for (int64_t i = 0; i < count + GUARD; i++)
        values[i] = term(rank, i);
    return values;
}

static void release(Bench *bench, float *values, int32_t rank, int64_t count) {
    for (int64_t i = count; i < count + GUARD; i++)
        REQUIRE(values[i] == term(rank, i));
    free(values);
}

static float sum_in_order(int32_t first, int32_t stride, int32_t ranks, int64_t index,
                          DataType reduce_dtype) {
    float sum = 0;
    for (int32_t i = 0; i < ranks; i++) {
        float value = term(first + i * stride, index);
        sum += reduce_dtype == TYPE_BF16 ? bf16_to_float(bf16_from_float(value)) : value;
    }
    return sum;
}

static void check_gather(Bench *bench, int64_t count, bool in_place) {
    int32_t rank = bench->world.rank, place = rank % bench->group;
    float *whole = terms(OLD_SHARD, count * bench->group);
    float *shard = terms(rank, count);
    int64_t bytes = count * type_size(TYPE_FP32);
    const void *source = in_place ? memcpy(whole + place * count, shard, (size_t)bytes) : shard;
    bench->communicator->gather(bench->communicator, whole, source, bytes);
    for (int64_t i = 0; i < count * bench->group; i++)
        REQUIRE(whole[i] == term(rank - place + (int32_t)(i / count), i % count));
    release(bench, whole, OLD_SHARD, count * bench->group);
    release(bench, shard, rank, count);
    bench->checks++;
}

typedef enum { SHARD_APART, SHARD_ACCUMULATES, SHARD_IN_PLACE } ShardKind;

static void check_reduce_scatter(Bench *bench, int64_t count, ShardKind kind, DataType reduce_dtype,
                                 Scratch scratch) {
    int32_t rank = bench->world.rank, place = rank % bench->group;
    float *whole = terms(rank, count * bench->group);
    float *apart = terms(OLD_SHARD, count);
    float *shard = kind == SHARD_IN_PLACE ? whole + place * count : apart;
    bench->communicator->reduce_scatter(bench->communicator, shard, whole, count,
                                        kind == SHARD_ACCUMULATES, reduce_dtype, scratch);
    for (int64_t i = 0; i < count; i++) {
        float old = kind == SHARD_ACCUMULATES ? term(OLD_SHARD, i) : 0;
        REQUIRE(shard[i] ==
                old + sum_in_order(rank - place, 1, bench->group, place * count + i, reduce_dtype));
    }
    release(bench, whole, rank, count * bench->group);
    release(bench, apart, OLD_SHARD, count);
    bench->checks++;
}

static void check_reduce_replicas(Bench *bench, int64_t count, DataType reduce_dtype,
                                  Scratch scratch) {
    int32_t rank = bench->world.rank, group = bench->group;
    float *values = terms(rank, count);
    bench->communicator->reduce_replicas(bench->communicator, values, count, reduce_dtype, scratch);
    for (int64_t i = 0; i < count; i++)
        REQUIRE(values[i] ==
                sum_in_order(rank % group, group, bench->world.size / group, i, reduce_dtype));
    release(bench, values, rank, count);
    bench->checks++;
}

static void check_join_sums(Bench *bench, RankGroup group) {
    int32_t rank = bench->world.rank;
    ExactSum sum = {0}, expected = {0};
    exact_sum_add(&sum, term(rank, 0));
    for (int32_t other = 0; other < bench->world.size; other++)
        if (group == GROUP_WORLD ||
            (group == GROUP_SHARD ? other / bench->group == rank / bench->group
                                  : other % bench->group == rank % bench->group))
            exact_sum_add(&expected, term(other, 0));
    bench->communicator->join_sums(bench->communicator, group, &sum);
    REQUIRE(memcmp(&sum, &expected, sizeof sum) == 0);
    bench->checks++;
}

// A rank sends `unit` elements times its place modulo 3, so the two transfers of a call differ in
// size, and some are empty.
static void check_send_receive(Bench *bench, int64_t unit) {
    int32_t rank = bench->world.rank, group = bench->group, place = rank % group;
    for (int32_t distance = 0; distance < group; distance++) {
        int32_t to = (place + distance) % group, from = (place + group - distance) % group;
        int64_t sent = unit * ((place + 1) % 3), received = unit * ((from + 1) % 3);
        float *out = terms(rank, sent), *in = terms(OLD_SHARD, received);
        bench->communicator->send_receive(bench->communicator, (Transfer){out, 4 * sent, to},
                                          (Transfer){in, 4 * received, from});
        for (int64_t i = 0; i < received; i++)
            REQUIRE(in[i] == term(rank - place + from, i));
        release(bench, out, rank, sent);
        release(bench, in, OLD_SHARD, received);
    }
    bench->checks++;
}

static void check_reductions(Bench *bench, int64_t count, int64_t scratch_bytes) {
    float *memory = terms(OLD_SHARD, scratch_bytes / 4);
    Scratch scratch = {memory, scratch_bytes};
    for (DataType reduce_dtype = TYPE_FP32; reduce_dtype <= TYPE_BF16; reduce_dtype++) {
        for (ShardKind kind = SHARD_APART; kind <= SHARD_IN_PLACE; kind++)
            check_reduce_scatter(bench, count, kind, reduce_dtype, scratch);
        check_reduce_replicas(bench, count, reduce_dtype, scratch);
    }
    release(bench, memory, OLD_SHARD, scratch_bytes / 4);
}

static void check_communicator(Bench *bench) {
    // Fewer elements than ranks, parts of unequal size, and one slice or several.
    const int64_t counts[] = {0, 1, 2, 5, 257, 1543};
    for (int32_t i = 0; i < COUNT_OF(counts); i++) {
        check_gather(bench, counts[i], i % 2);
        check_send_receive(bench, counts[i]);
        check_reductions(bench, counts[i], KIB * bench->world.size);
    }
    // Several messages to a slice, and more than are in flight at once.
    check_reductions(bench, 70001, 4 * MIB);
    check_send_receive(bench, bench->world.size == 2 ? 2200001 : 70001);
    if (bench->group == bench->world.size)
        check_gather(bench, 2200001 / (int64_t)size_max(1, bench->group - 1), true);
    for (RankGroup group = GROUP_SHARD; group <= GROUP_WORLD; group++)
        check_join_sums(bench, group);
}

// The large sizes overflow its pinned buffer. They are slow, so only two ranks try them.
static void check_staged(Bench *bench) {
    Error error;
    REQUIRE(staged_communicator_create(&bench->world, bench->group, &bench->device.table,
                                       &bench->communicator, &error) == STATUS_OK);
    check_gather(bench, 257, false);
    check_send_receive(bench, bench->world.size == 2 ? 1500001 : 257);
    check_reductions(bench, 257, KIB);
    for (RankGroup group = GROUP_SHARD; group <= GROUP_WORLD; group++)
        check_join_sums(bench, group);
    if (bench->world.size == 2 && bench->group == 2) {
        check_gather(bench, 2200001, true);
        check_reduce_scatter(bench, 1500001, SHARD_ACCUMULATES, TYPE_FP32, (Scratch){0});
    } else if (bench->world.size == 2) {
        check_reduce_replicas(bench, 4200001, TYPE_BF16, (Scratch){0});
    }
    bench->communicator->destroy(bench->communicator);
    free(bench->device.pinned);
}

static void check_world(Bench *bench) {
    const World *world = &bench->world;
    int32_t rank = world->rank, last = world->size - 1;
    Error error;
    REQUIRE(world_agree(world, STATUS_OK, &error) == STATUS_OK);
    Status status = STATUS_OK;
    if (rank >= last / 2)
        status = FAIL(&error, rank == last / 2 ? STATUS_BAD_INPUT : STATUS_FAILED, "%d", rank);
    REQUIRE(world_agree(world, status, &error) == STATUS_BAD_INPUT);
    REQUIRE(strtol(error.message, NULL, 10) == last / 2);

    const int64_t expected[] = {[COMBINE_SUM] = GIB * 8 * last * (last + 1) / 2,
                                [COMBINE_MIN] = 0,
                                [COMBINE_MAX] = GIB * 8 * last};
    for (Combine how = COMBINE_SUM; how <= COMBINE_MAX; how++) {
        int64_t value = GIB * 8 * rank;
        REQUIRE(world_combine(world, how, &value, 1, &error) == STATUS_OK);
        REQUIRE(value == expected[how]);
    }

    enum { COUNT = 50001 };
    float *values = terms(rank, COUNT);
    REQUIRE(world_broadcast(world, last, values, COUNT * sizeof *values, &error) == STATUS_OK);
    REQUIRE(values[0] == term(last, 0) && values[COUNT - 1] == term(last, COUNT - 1));
    if (rank > 0)
        REQUIRE(world_receive(world, rank - 1, values, 4, &error) == STATUS_OK);
    values[0] = rank > 0 ? values[0] + 1 : 0;
    if (rank < last)
        REQUIRE(world_send(world, rank + 1, values, 4, &error) == STATUS_OK);
    REQUIRE(values[0] == (float)rank);
    REQUIRE(world_send(world, last + 1, values, 4, &error) == STATUS_FAILED);
    release(bench, values, rank, COUNT);

    Communicator *refused = NULL;
    status = host_communicator_create(world, last + 2, &bench->device.table, &refused, &error);
    REQUIRE(status == STATUS_BAD_INPUT && !refused);
    bench->checks++;
}

static void time_collectives(Bench *bench, int64_t count, int repeats) {
    Communicator *communicator = bench->communicator;
    int64_t shard_count = count / bench->group;
    float *whole = terms(0, count), *shard = terms(0, shard_count);
    Scratch scratch = {terms(0, MIB), 4 * MIB};
    ExactSum sum = {0};
    const char *names[] = {"gather", "reduce_scatter", "join_sums"};
    for (int32_t kind = 0; kind < COUNT_OF(names); kind++) {
        communicator->join_sums(communicator, GROUP_WORLD, &sum);
        double start = clock_seconds();
        clock_t busy = clock();
        for (int repeat = 0; repeat < repeats; repeat++) {
            if (kind == 0)
                communicator->gather(communicator, whole, shard, shard_count * 4);
            else if (kind == 1)
                communicator->reduce_scatter(communicator, shard, whole, shard_count, false,
                                             TYPE_FP32, scratch);
            else
                communicator->join_sums(communicator, GROUP_WORLD, &sum);
        }
        if (bench->world.rank == 0)
            printf("%-15s %9ld floats: %8.3f ms, %8.3f ms of processor time\n", names[kind],
                   (long)count, (clock_seconds() - start) * 1e3 / repeats,
                   (double)(clock() - busy) * 1e3 / CLOCKS_PER_SEC / repeats);
    }
    free(whole);
    free(shard);
    free(scratch.memory);
}

int main(int argc, char **argv) {
    Bench *bench = &(Bench){.device.table = {.call = call_inline,
                                             .allocate_pinned = pin_inline,
                                             .copy_in = copy_inline,
                                             .copy_out = copy_inline}};
    Error error;
    if (argc < 2 || launch_begin((int32_t)strtol(argv[1], NULL, 10), 600, argv, &bench->world,
                                 &error) != STATUS_OK) {
        fprintf(stderr, "%s\n", argc < 2 ? "usage: collectives RANKS [time]" : error.message);
        return 1;
    }
    bool timing = argc > 2;
    int32_t size = bench->world.size;
    check_world(bench);
    for (bench->group = timing ? size : 1; bench->group <= size; bench->group++) {
        if (size % bench->group != 0)
            continue;
        REQUIRE(host_communicator_create(&bench->world, bench->group, &bench->device.table,
                                         &bench->communicator, &error) == STATUS_OK);
        if (timing) {
            time_collectives(bench, 1024, 200);
            time_collectives(bench, 7087872, 20); // a block of GPT-2 124M
        } else {
            check_communicator(bench);
        }
        bench->communicator->destroy(bench->communicator);
        if (!timing)
            check_staged(bench);
    }
    if (bench->world.rank == 0 && !timing)
        printf("%d checks on %d ranks\n", bench->checks, size);
    return launch_end(&bench->world, 0);
}
