// The head on micro-batches in which tokens lack targets: its results, and the rows it multiplies.
#include "device/cuda/matmul.h"
#include "device/cuda/module.h"
#include "device/cuda/scratch.h"
#include "device/cuda/target.h"
#include "support/check.h"
#include "support/op_check.h"

#include <stdlib.h>

enum { VOCABULARY = 40 };

// The matmuls for logits, since the latest check began.
static struct {
    int64_t count, rows;
    bool uneven; // one had a number of rows that is no multiple of the step
} seen;

// The linker sends the head's matmuls through this.
__typeof__(cuda_multiply) watch_matmul __asm__("__wrap_cuda_multiply");
__typeof__(cuda_multiply) really_multiply __asm__("__real_cuda_multiply");

void watch_matmul(CudaContext *context, Matmul matmul) {
    if (matmul.columns == VOCABULARY) {
        seen.count++;
        seen.rows += matmul.rows;
        seen.uneven |= matmul.rows % CUDA_HEAD_ROW_STEP != 0;
    }
    really_multiply(context, matmul);
}

static int open_rig(void **state) {
    Rig *rig = *state = test_malloc(sizeof *rig);
    Error error;
    Device *device = NULL;
    GpuSetup setup = {.timeout_seconds = 600, .deterministic = true};
    assert_ok(shardline_cuda_module()->create_device(&setup, &device, &error));
    *rig = rig_open(device, cuda_target(true), "cuda");
    return 0;
}

static int close_rig(void **state) {
    rig_close(*state);
    test_free(*state);
    return 0;
}

// Compares with the reference, and leaves in `seen` the matmuls of one of the check's two runs.
static void check_head(Rig *rig, int64_t width, int32_t rows, int32_t length, Layout layout,
                       uint32_t variant) {
    memset(&seen, 0, sizeof seen);
    OpAttributes head = {.width = width, .vocabulary = VOCABULARY};
    OpCase op = {OP_HEAD_LOSS, head, rows, length, .layout = layout, .variant = variant};
    check_op_in(rig, 1, op, TYPE_BF16);
    seen.count /= 2;
    seen.rows /= 2;
}

// Seven tenths of the packed layout's slots have targets: here about 4,570.
static void only_the_targets_are_multiplied_in_few_shapes(void **state) {
    for (int64_t width = 15; width <= 16; width++) {
        check_head(*state, width, 13, 500, LAYOUT_PACKED, (uint32_t)(16 - width));
        assert_int_equal(seen.count, 2);
        assert_in_range(seen.rows, 4096 + CUDA_HEAD_ROW_STEP, 4096 + 3 * CUDA_HEAD_ROW_STEP);
        assert_false(seen.uneven);
    }
}

static void without_targets_one_small_chunk_clears_the_gradients(void **state) {
    for (uint32_t variant = 0; variant < 4; variant++) {
        check_head(*state, 16, 9, 500, LAYOUT_EMPTY, variant);
        assert_int_equal(seen.rows, CUDA_HEAD_ROW_STEP);
    }
}

static void full_rows_are_multiplied_as_they_lie(void **state) {
    check_head(*state, 16, 3, 341, LAYOUT_WHOLE, 0);
    assert_int_equal(seen.count, 1);
    assert_int_equal(seen.rows, 3 * 341);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_targets_are_multiplied_in_few_shapes),
        cmocka_unit_test(without_targets_one_small_chunk_clears_the_gradients),
        cmocka_unit_test(full_rows_are_multiplied_as_they_lie),
    };
    return cmocka_run_group_tests(tests, open_rig, close_rig);
}
