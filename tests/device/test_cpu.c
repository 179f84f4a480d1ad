// The CPU device's streams, events, failures and threads, and its exponential.
#include "base/size.h"
#include "device/cpu/cpu.h"
#include "device/cpu/kernels/functions.h"
#include "support/check.h"

#include <dirent.h>
#include <semaphore.h>
#include <stdlib.h>

typedef struct {
    int32_t entries[4000];
    int32_t count;
} Log;

typedef struct {
    Log *log;
    int32_t entry;
} Note;

static Status write_note(void *argument, Error *error) {
    (void)error;
    Note *note = argument;
    note->log->entries[note->log->count++] = note->entry;
    return STATUS_OK;
}

static Status pass_gate(void *argument, Error *error) {
    (void)error;
    sem_wait(*(sem_t **)argument);
    return STATUS_OK;
}

static Status refuse(void *argument, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT, "refusal %d", *(int *)argument);
}

static void note(Device *device, Stream stream, Log *log, int32_t entry) {
    device->call(device, stream, write_note, &(Note){log, entry}, sizeof(Note));
}

static void hold(Device *device, Stream stream, sem_t *gate) {
    sem_init(gate, 0, 0);
    device->call(device, stream, pass_gate, &gate, sizeof(sem_t *));
}

static void assert_counts_up(const Log *log, int32_t count) {
    assert_int_equal(log->count, count);
    for (int32_t i = 0; i < count; i++)
        assert_int_equal(log->entries[i], i);
}

static Device *open_device(void) {
    Error error;
    Device *device;
    assert_ok(cpu_device_create(1, &device, &error));
    assert_ok(device->create_events(device, 2, &error));
    return device;
}

static void a_stream_keeps_its_order_past_the_size_of_its_queue(void **state) {
    (void)state;
    Log log = {0};
    Device *device = open_device();
    for (int32_t i = 0; i < COUNT_OF(log.entries); i++)
        note(device, STREAM_COPY, &log, i);
    device->destroy(device);
    assert_counts_up(&log, COUNT_OF(log.entries));
}

static void events_order_streams(void **state) {
    (void)state;
    Error error;
    Log log = {0};
    sem_t gate;
    Device *device = open_device();
    hold(device, STREAM_COPY, &gate);
    for (int32_t i = 1; i < 200; i++) {
        Stream stream = i % 2 ? STREAM_COPY : STREAM_COMMUNICATE;
        device->wait(device, stream, 0);
        note(device, stream, &log, i);
        device->record(device, stream, 0);
    }
    note(device, STREAM_COMPUTE, &log, 0);
    sem_post(&gate);
    device->wait(device, STREAM_COMPUTE, 0);
    note(device, STREAM_COMPUTE, &log, 200);
    assert_ok(device->finish(device, &error));
    assert_counts_up(&log, 201);
    device->destroy(device);
}

static void a_wait_ignores_work_after_its_record(void **state) {
    (void)state;
    Log log = {0};
    sem_t gate;
    Device *device = open_device();
    note(device, STREAM_COPY, &log, 0);
    device->record(device, STREAM_COPY, 1);
    hold(device, STREAM_COPY, &gate);
    device->wait(device, STREAM_COMPUTE, 1);
    assert_counts_up(&log, 1);
    sem_post(&gate);
    device->destroy(device);
}

static void the_first_failure_stays_and_later_work_is_dropped(void **state) {
    (void)state;
    Error error;
    Log log = {0};
    Device *device = open_device();
    void *memory;
    assert_ok(device->allocate(device, 1, &memory, &error));
    device->call(device, STREAM_COPY, refuse, &(int){1}, sizeof(int));
    note(device, STREAM_COPY, &log, 0);
    device->record(device, STREAM_COPY, 0);
    device->wait(device, STREAM_COMMUNICATE, 0);
    device->call(device, STREAM_COMMUNICATE, refuse, &(int){2}, sizeof(int));
    device->wait(device, STREAM_COMPUTE, 0);
    device->fill(device, memory, 1, 1);
    for (int time = 0; time < 2; time++)
        assert_fails(device->finish(device, &error), STATUS_BAD_INPUT, "refusal 1");
    assert_int_equal(log.count, 0);
    assert_int_equal(*(char *)memory, 0);
    device->destroy(device);
}

static void impossible_requests_are_refused(void **state) {
    (void)state;
    Error error;
    Device *device = open_device();
    void *memory;
    assert_fails(device->allocate(device, INT64_MAX / 2, &memory, &error), STATUS_NO_MEMORY, "MiB");
    char large[HOST_ARGUMENT_BYTES + 1] = {0};
    device->call(device, STREAM_COPY, refuse, large, sizeof large);
    assert_fails(device->finish(device, &error), STATUS_FAILED, "129 bytes");
    device->destroy(device);
    setenv("SHARDLINE_CPU_KERNELS", "abacus", 1);
    assert_fails(cpu_device_create(1, &device, &error), STATUS_BAD_INPUT, "'abacus'");
    unsetenv("SHARDLINE_CPU_KERNELS");
}

static int count_threads(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    while (tasks && readdir(tasks))
        count++;
    assert_true(tasks && closedir(tasks) == 0);
    return count;
}

// Ranks share a machine's cores, so a rank must keep to its own.
static void the_matrix_library_starts_no_threads(void **state) {
    (void)state;
    enum { SIZE = 512 };
    Error error;
    setenv("SHARDLINE_CPU_KERNELS", "baseline", 1); // these always use the library
    Device *device = open_device();
    unsetenv("SHARDLINE_CPU_KERNELS");
    void *x, *y;
    assert_ok(device->allocate(device, sizeof(float[SIZE][SIZE]), &x, &error));
    assert_ok(device->allocate(device, sizeof(float[SIZE][SIZE]), &y, &error));
    int before = count_threads();
    device->launch(device, &(OpLaunch){OP_LINEAR,
                                       {.width = SIZE, .out_width = SIZE},
                                       TYPE_FP32,
                                       1,
                                       SIZE,
                                       .inputs = {x, x},
                                       .outputs = {y}});
    assert_ok(device->finish(device, &error));
    assert_true(count_threads() <= before); // an earlier test's may still have been ending
    device->destroy(device);
}

static void a_smaller_micro_batch_never_needs_more_workspace(void **state) {
    (void)state;
    Target target = cpu_target(3);
    OpAttributes attributes = {768, 3072, 50257, .heads = 12, .kv_heads = 4, .head_size = 64};
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        for (DataType type = TYPE_FP32; type <= TYPE_FP16; type++) {
            int64_t before = 0;
            for (int64_t length = 1; length < 2000; length++) {
                int64_t rows = 1 + length / 700;
                int64_t bytes =
                    target.workspace_bytes(&target, kind, &attributes, type, rows, length);
                assert_true(bytes >= before);
                before = bytes;
            }
        }
    }
}

static void the_exponential_is_within_two_units_of_libm(void **state) {
    (void)state;
    for (int step = -87000; step <= 88000; step++) {
        float x = (float)step / 1000;
        assert_true(fabs(exponential(splat(x))[0] / exp((double)x) - 1) < 2 * 0x1p-23);
    }
    assert_true(exponential(splat(-INFINITY))[0] == 0 && exponential(splat(0))[0] == 1);
    assert_true(isinf(exponential(splat(1000))[0]) && isnan(exponential(splat(NAN))[0]));
}

static void powers_of_two_are_within_two_units_of_libm(void **state) {
    (void)state;
    for (int step = -125000; step <= 126000; step++) {
        float x = (float)step / 1000;
        assert_true(fabs(power_of_two(splat(x))[0] / exp2((double)x) - 1) < 2 * 0x1p-23);
    }
    assert_true(power_of_two(splat(-INFINITY))[0] == 0 && power_of_two(splat(0))[0] == 1);
    assert_true(isnan(power_of_two(splat(NAN))[0]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stream_keeps_its_order_past_the_size_of_its_queue),
        cmocka_unit_test(events_order_streams),
        cmocka_unit_test(a_wait_ignores_work_after_its_record),
        cmocka_unit_test(the_first_failure_stays_and_later_work_is_dropped),
        cmocka_unit_test(impossible_requests_are_refused),
        cmocka_unit_test(the_matrix_library_starts_no_threads),
        cmocka_unit_test(a_smaller_micro_batch_never_needs_more_workspace),
        cmocka_unit_test(the_exponential_is_within_two_units_of_libm),
        cmocka_unit_test(powers_of_two_are_within_two_units_of_libm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
