// Transfers that are larger than the buffers that they pass through, and a GPU's failures.
#include "base/size.h"
#include "comm/communicator.h"
#include "device/cuda/module.h"
#include "runtime/offload.h"
#include "support/check.h"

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
    GpuSetup setup = {.timeout_seconds = 60};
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

static void reductions_in_bf16_go_through_a_small_scratch(void **state) {
    enum { SHARD = 1543 };
    Error error;
    Rig *rig = *state;
    World world = world_alone();
    Communicator *communicator = NULL;
    assert_ok(nccl_communicator_create(&world, 1, rig->device, shardline_cuda_module()->nccl,
                                       &communicator, &error));
    assert_ok(rig->device->finish(rig->device, &error));
    float *shard = rig->memory, *whole = shard + 2048;
    Scratch scratch = {whole + 2048, KIB};
    communicator->reduce_scatter(communicator, shard, whole, SHARD, true, TYPE_BF16, scratch);
    communicator->reduce_replicas(communicator, shard, SHARD, TYPE_BF16, scratch);
    assert_ok(rig->device->finish(rig->device, &error));
    communicator->destroy(communicator);
    rig->device->download(rig->device, rig->seen, shard, 2048 * sizeof *shard);
    for (int32_t i = 0; i < 2048; i++) {
        float sum = rig->values[i] + bf16_to_float(bf16_from_float(rig->values[2048 + i]));
        assert_true(rig->seen[i] == (i < SHARD ? bf16_to_float(bf16_from_float(sum)) : (float)i));
    }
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
    const struct CMUnitTest tests[] = {
        ON_RIG(uploads_and_downloads_go_round_the_ring),
        ON_RIG(offload_to_host_memory_keeps_every_byte),
        ON_RIG(offload_to_a_file_keeps_every_byte),
        ON_RIG(reductions_in_bf16_go_through_a_small_scratch),
        ON_RIG(the_first_failure_sticks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
