// A group of one GPU on whichever NCCL the CUDA module finds, so that a machine with one GPU can
// load the real library, connect, run each collective and shut down.
#include "device/cuda/loader.h"
#include "support/check.h"
#include "support/rigs.h"

#include <stdlib.h>

enum { COUNT = 1024, BYTES = 4 * COUNT };

static void every_collective_of_one_member_gives_its_input(void **state) {
    Rig *rig = &((Rigs *)*state)->rigs[0];
    Device *device = rig->device;
    Error error;
    const CudaModule *module = NULL;
    assert_ok(cuda_module_load(&module, &error));
    const NcclFunctions *nccl = module->nccl;
    NcclKey key;
    NcclGroup *group = NULL;
    assert_ok(nccl->load(device, &error));
    assert_ok(nccl->make_key(device, &key, &error));
    assert_ok(nccl->join(device, &key, 0, 1, &group, &error));
    assert_non_null(group);

    float values[COUNT], found[COUNT];
    for (int32_t i = 0; i < COUNT; i++)
        values[i] = (float)(i % 256); // exact in bf16
    void *first = rig_place(rig, values, BYTES), *gathered = rig_place(rig, NULL, BYTES);
    void *rounded = rig_place(rig, NULL, BYTES / 2), *reduced = rig_place(rig, NULL, BYTES / 2);
    void *last = rig_place(rig, NULL, BYTES), *received = rig_place(rig, NULL, BYTES);
    ExactSum sum = {0};
    exact_sum_add(&sum, 1.5F);
    ExactSum *joined = rig_place(rig, &sum, sizeof sum);
    assert_ok(device->finish(device, &error));

    nccl->all_gather(device, group, gathered, first, BYTES);
    nccl->cast(device, rounded, TYPE_BF16, gathered, TYPE_FP32, COUNT, false);
    nccl->reduce_scatter(device, group, reduced, rounded, COUNT, TYPE_BF16);
    nccl->cast(device, last, TYPE_FP32, reduced, TYPE_BF16, COUNT, false);
    nccl->all_reduce(device, group, last, COUNT, TYPE_FP32);
    nccl->join_sums(device, group, joined);
    nccl->send_receive(device, group, (Transfer){last, BYTES, 0}, (Transfer){received, BYTES, 0});
    assert_ok(device->finish(device, &error));
    rig_fetch(rig, found, received, BYTES);
    assert_memory_equal(found, values, BYTES);
    rig_fetch(rig, &sum, joined, sizeof sum);
    assert_true(exact_sum_value(&sum) == 1.5);
    rig_reset(rig);
}

int main(void) {
    setenv("SHARDLINE_TEST_DEVICE", "cuda", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_collective_of_one_member_gives_its_input),
    };
    return cmocka_run_group_tests(tests, rigs_open, rigs_close);
}
