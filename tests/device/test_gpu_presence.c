// Telling whether there is a GPU without CUDA, and refusing a module that is not ours.
#include "base/file.h"
#include "device/cuda/loader.h"
#include "support/check.h"

#include <dlfcn.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

static int make_root(void **state) {
    unsetenv("CUDA_VISIBLE_DEVICES");
    unsetenv("SHARDLINE_CUDA_MODULE");
    char root[] = "gpu-presence-XXXXXX";
    *state = mkdtemp(root) ? strdup(root) : NULL;
    return *state ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static int remove_root(void **state) {
    int result = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void add(const char *root, const char *name) {
    Error error;
    char path[PATH_MAX];
    assert_ok(path_join(path, root, name, &error));
    assert_ok(folder_create(path, &error));
}

static void only_a_device_file_proves_a_gpu(void **state) {
    add(*state, "dev/nvidiactl");
    add(*state, "proc/driver/nvidia/gpus");
    assert_int_equal(cuda_gpu_presence(*state), GPU_ABSENT);
    add(*state, "proc/driver/nvidia/gpus/0000:07:00.0");
    assert_int_equal(cuda_gpu_presence(*state), GPU_POSSIBLE);
    add(*state, "dev/nvidia3");
    assert_int_equal(cuda_gpu_presence(*state), GPU_PRESENT);
}

static void the_environment_can_hide_every_gpu(void **state) {
    add(*state, "dev/nvidia0");
    for (const char *const *value = (const char *[]){"", "-1", "NoDevFiles", NULL}; *value;
         value++) {
        setenv("CUDA_VISIBLE_DEVICES", *value, 1);
        assert_int_equal(cuda_gpu_presence(*state), GPU_ABSENT);
    }
    setenv("CUDA_VISIBLE_DEVICES", "0", 1);
    assert_int_equal(cuda_gpu_presence(*state), GPU_PRESENT);
}

static void a_named_module_is_tried_and_checked(void **state) {
    Error error;
    const CudaModule *module = NULL;
    setenv("SHARDLINE_CUDA_MODULE", "no-such-module.so", 1);
    assert_int_equal(cuda_gpu_presence(*state), GPU_POSSIBLE);
    assert_fails(cuda_module_load(&module, &error), STATUS_BAD_INPUT, "module is missing");

    char path[PATH_MAX];
    assert_ok(path_join(path, *state, "module.so", &error));
    assert_ok(file_write_whole(path, "text", 4, &error));
    setenv("SHARDLINE_CUDA_MODULE", path, 1);
    assert_fails(cuda_module_load(&module, &error), STATUS_BAD_INPUT, "cannot be loaded");

    Dl_info other_library;
    assert_true(dladdr(dlsym(RTLD_DEFAULT, "_cmocka_run_group_tests"), &other_library));
    setenv("SHARDLINE_CUDA_MODULE", other_library.dli_fname, 1);
    assert_fails(cuda_module_load(&module, &error), STATUS_BAD_INPUT, "is not the CUDA module");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(only_a_device_file_proves_a_gpu, make_root, remove_root),
        cmocka_unit_test_setup_teardown(the_environment_can_hide_every_gpu, make_root, remove_root),
        cmocka_unit_test_setup_teardown(a_named_module_is_tried_and_checked, make_root,
                                        remove_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
