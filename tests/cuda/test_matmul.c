// What a matmul does when cuBLASLt offers no algorithm for a bias, and when its cache overflows.
#include "device/cuda/gpu.h"
#include "device/cuda/matmul.h"
#include "support/check.h"

#include <cublasLt.h>
#include <dlfcn.h>

enum { ROWS = 3, COLUMNS = 5, DEPTH = 2, B_AT = 64, BIAS_AT = 128, C_AT = 192, FLOATS = 256 };

static int searches, refusals_left;

// Takes the place of the stand-in's, and passes on what it does not refuse.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount) {
    searches++;
    *returnAlgoCount = 0;
    if (refusals_left > 0)
        return --refusals_left % 2 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
    __typeof__(cublasLtMatmulAlgoGetHeuristic) *search = dlsym(RTLD_NEXT, __func__);
    return search(lightHandle, operationDesc, Adesc, Bdesc, Cdesc, Ddesc, preference,
                  requestedAlgoCount, heuristicResultsArray, returnAlgoCount);
}

typedef struct {
    Device *device;
    float *memory;
} Rig;

static Rig open_rig(int refusals) {
    Error error;
    Rig rig = {0};
    void *memory = NULL;
    GpuSetup setup = {.timeout_seconds = 60};
    assert_ok(shardline_cuda_module()->create_device(&setup, &rig.device, &error));
    assert_ok(rig.device->allocate(rig.device, FLOATS * sizeof(float), &memory, &error));
    rig.memory = memory;
    searches = 0;
    refusals_left = refusals;
    return rig;
}

// Small whole numbers, so every sum is exact.
static void check_matmul(Rig rig, int64_t c_stride, bool accumulate) {
    float before[FLOATS], after[FLOATS];
    for (int i = 0; i < FLOATS; i++)
        before[i] = (float)(i % 11 - 5);
    rig.device->upload(rig.device, rig.memory, before, sizeof before);
    Matmul matmul = {.rows = ROWS,
                     .columns = COLUMNS,
                     .depth = DEPTH,
                     .a = {.data = rig.memory, .stride = DEPTH},
                     .b = {.data = rig.memory + B_AT, .stride = COLUMNS},
                     .c = {.data = rig.memory + C_AT, .stride = c_stride},
                     .scale = 1,
                     .accumulate = accumulate,
                     .bias = rig.memory + BIAS_AT};
    cuda_multiply(&gpu_of(rig.device)->context, matmul);
    rig.device->download(rig.device, after, rig.memory, sizeof after);
    Error error;
    assert_ok(rig.device->finish(rig.device, &error));
    for (int row = 0; row < ROWS; row++) {
        for (int column = 0; column < COLUMNS; column++) {
            float *c = &before[C_AT + row * c_stride + column];
            *c = (accumulate ? *c : 0) + before[BIAS_AT + column];
            for (int i = 0; i < DEPTH; i++)
                *c += before[row * DEPTH + i] * before[B_AT + i * COLUMNS + column];
        }
    }
    for (int i = 0; i < FLOATS; i++)
        assert_true(after[i] == before[i]);
}

static void a_bias_needs_no_epilogue(void **state) {
    (void)state;
    for (int refusals = 0; refusals <= 2; refusals++) {
        for (int64_t stride = COLUMNS; stride <= 8; stride += 3) {
            Rig rig = open_rig(refusals);
            check_matmul(rig, stride, false);
            check_matmul(rig, stride, true);
            assert_int_equal(searches, refusals ? 2 : 1);
            rig.device->destroy(rig.device);
        }
    }
}

static void a_shape_that_left_the_cache_is_described_again(void **state) {
    (void)state;
    enum { SHAPES = 32000 };
    Rig rig = open_rig(0);
    check_matmul(rig, COLUMNS, false);
    for (int64_t stride = 1; stride <= SHAPES; stride++) {
        Matrix one = {.data = rig.memory, .stride = stride},
               c = {.data = rig.memory + C_AT, .stride = 1};
        cuda_multiply(&gpu_of(rig.device)->context,
                      (Matmul){.rows = 1, .columns = 1, .depth = 1, .a = one, .b = one, .c = c});
    }
    check_matmul(rig, COLUMNS, false);
    assert_int_equal(searches, SHAPES + 2);
    rig.device->destroy(rig.device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bias_needs_no_epilogue),
        cmocka_unit_test(a_shape_that_left_the_cache_is_described_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
