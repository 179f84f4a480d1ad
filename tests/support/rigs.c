// Opens every device that runs here.
#include "support/rigs.h"

#include "base/size.h"
#include "device/cpu/cpu.h"
#include "device/cuda/loader.h"
#include "device/cuda/target.h"
#include "support/check.h"

#include <stdlib.h>

static void print_note(void *context, const char *line) {
    (void)context;
    print_message("%s\n", line);
}

static Status open_gpu(Rigs *all, Error *error) {
    const CudaModule *module;
    int32_t count;
    Device *device;
    TRY(cuda_module_load(&module, error));
    TRY(module->count_gpus(&count, error));
    static const Progress progress = {.note = print_note};
    GpuSetup setup = {.timeout_seconds = 600, .deterministic = true, .progress = &progress};
    TRY(module->create_device(&setup, &device, error));
    all->rigs[all->count++] = rig_open(device, cuda_target(true), "cuda");
    all->rigs[0].apart = getenv("SHARDLINE_TEST_APART") != NULL;
    return STATUS_OK;
}

int rigs_open(void **state) {
    Rigs *all = *state = calloc(1, sizeof *all);
    if (!all)
        return -1;
    Error error;
    const char *chosen = getenv("SHARDLINE_TEST_DEVICE");
    if (chosen && strcmp(chosen, "cuda") == 0) {
        assert_ok(open_gpu(all, &error));
        return 0;
    }
    const char *names[] = {"baseline", "avx2", "avx512", "emulated-bf16"};
    for (int32_t i = 0; i < COUNT_OF(names); i++) {
        setenv("SHARDLINE_CPU_KERNELS", names[i], 1);
        for (int32_t threads = 1; threads <= 3; threads += 2) {
            Device *device;
            if (cpu_device_create(threads, &device, &error) == STATUS_OK)
                all->rigs[all->count++] = rig_open(device, cpu_target(threads), names[i]);
            else
                print_message("skipped: %s\n", error.message);
        }
    }
    unsetenv("SHARDLINE_CPU_KERNELS");
    return all->count > 0 ? 0 : -1;
}

int rigs_close(void **state) {
    Rigs *all = *state;
    for (int32_t i = 0; i < all->count; i++)
        rig_close(&all->rigs[i]);
    free(all);
    return 0;
}
