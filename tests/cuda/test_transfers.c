// Transfers that are larger than the buffers that they pass through, and a GPU's failures.
#include "base/size.h"
#include "comm/communicator.h"
#include "device/cuda/module.h"
#include "runtime/offload.h"
#include "support/check.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>

enum { COUNT = (9 << 20) + 3, BYTES = 4 * COUNT }; // over two rings, and two slices of a file

typedef struct {
    Device *device;
    float *values, *seen; // on the host
    void *memory;
} Rig;

static int open_rig(void **state) {
    Error error;
    Rig *rig = *state = test_malloc(sizeof *rig);
    *rig = (Rig){.values = malloc(BYTES), .seen = calloc(1, BYTES)};
    assert_true(rig->values && rig->seen);
    for (int32_t i = 0; rig->values && i < COUNT; i++)
        rig->values[i] = (float)i;
    GpuSetup setup = {.index = 1, .timeout_seconds = 60};
    assert_ok(shardline_cuda_module()->create_device(&setup, &rig->device, &error));
    assert_ok(rig->device->allocate(rig->device, BYTES, &rig->memory, &error));
    rig->device->upload(rig->device, rig->memory, rig->values, BYTES);
    return 0;
}

static int close_rig(void **state) {
    Rig *rig = *state;
    rig->device->destroy(rig->device);
    free(rig->values);
    free(rig->seen);
    test_free(rig);
    return 0;
}

static void check_seen(const Rig *rig, int32_t first) {
    int32_t wrong = 0;
    for (int32_t i = first; i < COUNT; i++)
        wrong += rig->seen[i - first] != rig->values[i];
    assert_int_equal(wrong, 0);
}

static void uploads_and_downloads_go_round_the_ring(void **state) {
    Rig *rig = *state;
    rig->device->download(rig->device, rig->seen, rig->memory, BYTES);
    check_seen(rig, 0);
}

static void check_offload(Rig *rig, const char *folder) {
    Error error;
    Device *device = rig->device;
    OffloadStore store;
    assert_ok(offload_open(&store, device, folder, BYTES + 512, &error));
    assert_ok(device->finish(device, &error));
    offload_queue_copy(&store, DIRECTION_STORE, 512, rig->memory, BYTES);
    assert_ok(device->finish(device, &error));
    assert_ok(offload_copy(&store, DIRECTION_LOAD, 512, rig->seen, BYTES, &error));
    check_seen(rig, 0);

    assert_ok(offload_copy(&store, DIRECTION_STORE, 0, rig->values + 1, BYTES - 4, &error));
    offload_queue_copy(&store, DIRECTION_LOAD, 0, rig->memory, BYTES - 4);
    assert_ok(device->finish(device, &error));
    device->download(device, rig->seen, rig->memory, BYTES - 4);
    check_seen(rig, 1);
    offload_close(&store);
}

static void offload_to_host_memory_keeps_every_byte(void **state) {
    check_offload(*state, NULL);
}

static void offload_to_a_file_keeps_every_byte(void **state) {
    check_offload(*state, ".");
}

static NcclFunctions real_nccl;
static int32_t collectives;

static void count_reduce_scatter(Device *device, NcclGroup *group, void *shard, const void *whole,
                                 int64_t shard_count, DataType type) {
    collectives++;
    real_nccl.reduce_scatter(device, group, shard, whole, shard_count, type);
}

static void count_all_reduce(Device *device, NcclGroup *group, void *values, int64_t count,
                             DataType type) {
    collectives++;
    real_nccl.all_reduce(device, group, values, count, type);
}

static float rounded(float value) {
    return bf16_to_float(bf16_from_float(value));
}

static void a_reduction_in_bf16_is_one_collective_however_small_the_scratch(void **state) {
    enum { SHARD = 1543, ROOM = 2048 };
    Error error;
    Rig *rig = *state;
    World world = world_alone();
    NcclFunctions nccl = real_nccl = *shardline_cuda_module()->nccl;
    nccl.reduce_scatter = count_reduce_scatter;
    nccl.all_reduce = count_all_reduce;
    Communicator *communicator = NULL;
    assert_ok(nccl_communicator_create(&world, 1, rig->device, &nccl, &communicator, &error));
    assert_ok(rig->device->finish(rig->device, &error));
    float *shard = rig->memory, *in_place = shard + ROOM, *whole = in_place + ROOM;
    Scratch scratch = {whole + ROOM, BUFFER_ALIGNMENT};
    communicator->reduce_scatter(communicator, shard, whole, SHARD, true, TYPE_BF16, scratch);
    communicator->reduce_replicas(communicator, shard, SHARD, TYPE_BF16, scratch);
    communicator->reduce_scatter(communicator, in_place, in_place, SHARD, false, TYPE_BF16,
                                 scratch);
    assert_ok(rig->device->finish(rig->device, &error));
    communicator->destroy(communicator);
    assert_int_equal(collectives, 3);
    rig->device->download(rig->device, rig->seen, shard, sizeof *shard * 2 * ROOM);
    for (int32_t i = 0; i < ROOM; i++) {
        float sum = rig->values[i] + rounded(rig->values[2 * ROOM + i]),
              own = rig->values[ROOM + i];
        assert_true(rig->seen[i] == (i < SHARD ? rounded(sum) : rig->values[i]));
        assert_true(rig->seen[ROOM + i] == (i < SHARD ? rounded(own) : own));
    }
}

static void *download_all(void *argument) {
    Rig *rig = argument;
    rig->device->download(rig->device, rig->seen, rig->memory, BYTES);
    return NULL;
}

// The harness ends the process if work goes to another GPU than the thread's current one.
static void the_device_serves_another_thread_and_one_that_has_chosen_another_gpu(void **state) {
    Rig *rig = *state;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, download_all, rig), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    check_seen(rig, 0);
    memset(rig->seen, 0, BYTES);
    assert_int_equal(cudaSetDevice(0), cudaSuccess);
    download_all(rig);
    check_seen(rig, 0);
}

static Status fail_with(void *message, Error *error) {
    return FAIL(error, STATUS_FAILED, "%s", (const char *)message);
}

static void the_first_failure_sticks(void **state) {
    Error error;
    Rig *rig = *state;
    Device *device = rig->device;
    void *vast = NULL;
    assert_fails(device->allocate(device, GIB * 1024, &vast, &error), STATUS_NO_MEMORY,
                 "--memory-limit");
    assert_ok(device->finish(device, &error));
    device->call(device, STREAM_COMMUNICATE, fail_with, "first", sizeof "first");
    device->call(device, STREAM_COMMUNICATE, fail_with, "second", sizeof "second");
    assert_fails(device->finish(device, &error), STATUS_FAILED, "first");
    device->download(device, rig->seen, rig->memory, 8);
    assert_true(rig->seen[1] == 0);
    assert_fails(device->finish(device, &error), STATUS_FAILED, "first");
}

#define ON_RIG(test) cmocka_unit_test_setup_teardown(test, open_rig, close_rig)

int main(void) {
    setenv("HARNESS_GPUS", "2", 1);
    const struct CMUnitTest tests[] = {
        ON_RIG(uploads_and_downloads_go_round_the_ring),
        ON_RIG(offload_to_host_memory_keeps_every_byte),
        ON_RIG(offload_to_a_file_keeps_every_byte),
        ON_RIG(a_reduction_in_bf16_is_one_collective_however_small_the_scratch),
        ON_RIG(the_device_serves_another_thread_and_one_that_has_chosen_another_gpu),
        ON_RIG(the_first_failure_sticks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
