// The real cuDNN builds the graphs that the device asks for at real models' sizes, and their
// workspaces lie within the plan's. Nothing is run, so the trial and the copies are left out.
#include "base/size.h"
#include "described_gpu.h"
#include "device/cuda/fused_attention.h"
#include "device/cuda/fused_buckets.h"
#include "device/cuda/fused_trial.h"
#include "device/cuda/kernels/buckets.h"
#include "device/cuda/kernels/fused_seed.h"
#include "device/cuda/target.h"
#include "support/check.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

FusedKernelEntry shardline_fused_kernel_3;

static const OpAttributes GPT2_MEDIUM = {.heads = 16, .kv_heads = 16, .head_size = 64};
static const OpAttributes LLAMA_1B = {.heads = 32, .kv_heads = 8, .head_size = 64};
static const OpAttributes LLAMA_8B = {.heads = 32, .kv_heads = 8, .head_size = 128};
static const OpAttributes QWEN_7B = {.heads = 28, .kv_heads = 4, .head_size = 128};
static const OpAttributes WIDE_HEADS = {.heads = 8, .kv_heads = 1, .head_size = 256};

// In place of the device's own, the trial passes, and the kernels do nothing.
Status fused_trial(CudaContext *context, FusedKernel *kernel, const OpLaunch *launch,
                   bool deterministic, Error *error) {
    (void)context, (void)kernel, (void)launch, (void)deterministic, (void)error;
    return STATUS_OK;
}

void cuda_fill_bucket(cudaStream_t stream, const BucketCopy *copy) {
    (void)stream, (void)copy;
}

void cuda_empty_bucket(cudaStream_t stream, const BucketCopy *copy) {
    (void)stream, (void)copy;
}

void cuda_attend_alone(cudaStream_t stream, const OpLaunch *launch, const LoneOperands *operands) {
    (void)stream, (void)launch, (void)operands;
}

void cuda_fused_seed(cudaStream_t stream, FusedSeed *seed, const StepSettings *settings,
                     const Slot *first, uint32_t site, uint32_t head) {
    (void)stream, (void)seed, (void)settings, (void)first, (void)site, (void)head;
}

typedef struct {
    OpAttributes attributes;
    int32_t rows, length;
    int32_t examples[12]; // the lengths in each row, before its padding; none for full rows
    bool fp16;
} Job;

// It passes builds on to cuDNN, and only looks at what is queued.
typedef struct {
    FusedKernel kernel;
    FusedKernel *cudnn;
    bool deterministic;
    char *workspace;
    int64_t planned; // for the op that is being launched
    int32_t builds, runs[FUSED_DIRECTION_COUNT];
    int64_t most_bytes; // that cuDNN asked for
    FusedShape latest;
    char note[1024];
} Watcher;

static Status prepare(FusedKernel *kernel, const FusedShape *shape, FusedPlan *plan, Error *error) {
    Watcher *watcher = (Watcher *)kernel;
    assert_true(shape->deterministic == watcher->deterministic);
    TRY(watcher->cudnn->prepare(watcher->cudnn, shape, plan, error));
    watcher->builds++;
    watcher->latest = *shape;
    int64_t bytes = plan->workspace_bytes[FUSED_BACKWARD];
    watcher->most_bytes = size_max(watcher->most_bytes, bytes);
    print_message("%d x %d, %d of %d heads of %d, %sdeterministic: %lld bytes\n", shape->rows,
                  shape->length, shape->kv_heads, shape->heads, shape->head_size,
                  shape->deterministic ? "" : "not ", (long long)bytes);
    return STATUS_OK;
}

static Status queue(FusedKernel *kernel, const FusedPlan *plan, FusedDirection direction,
                    const FusedOperands *operands, void *stream, Error *error) {
    (void)stream, (void)error;
    Watcher *watcher = (Watcher *)kernel;
    int64_t offset = (char *)operands->workspace - watcher->workspace;
    assert_int_equal(offset % BUFFER_ALIGNMENT, 0);
    assert_in_range(offset + plan->workspace_bytes[direction], 0, watcher->planned);
    watcher->runs[direction]++;
    return STATUS_OK;
}

static void destroy(FusedKernel *kernel) {
    FusedKernel *cudnn = ((Watcher *)kernel)->cudnn;
    cudnn->destroy(cudnn);
}

static void keep_note(void *context, const char *line) {
    Watcher *watcher = context;
    assert_string_equal(watcher->note, "");
    snprintf(watcher->note, sizeof watcher->note, "%s", line);
}

static Slot *make_slots(const Job *job) {
    Slot *slots = test_calloc((size_t)job->rows * (size_t)job->length, sizeof *slots);
    const int32_t full[] = {job->length, 0};
    for (int64_t row = 0; row < job->rows; row++) {
        Slot *next = slots + row * job->length;
        for (const int32_t *length = job->examples[0] ? job->examples : full; *length; length++)
            for (int32_t position = 0; position < *length; position++)
                next++->position = position;
    }
    return slots;
}

// Launches the forward and backward ops as the device does. All operands are addresses that
// nothing may touch.
static Watcher launch_both_ops(Job job, bool deterministic) {
    Error error;
    const size_t span = 64 * GIB;
    char *nowhere = mmap(NULL, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(nowhere != MAP_FAILED);
    Watcher watcher = {
        .kernel = {destroy, prepare, queue}, .deterministic = deterministic, .workspace = nowhere};
    assert_ok(shardline_fused_kernel_3(&watcher.cudnn, &error));
    CudaContext context = {0};
    GpuSetup setup = {.deterministic = deterministic,
                      .progress = &(Progress){.context = &watcher, .note = keep_note}};
    assert_ok(fused_attention_create(&watcher.kernel, &setup, &context.fused_attention, &error));
    Slot *slots = make_slots(&job);
    OpLaunch launch = {.attributes = job.attributes,
                       .type = job.fp16 ? TYPE_FP16 : TYPE_BF16,
                       .rows = job.rows,
                       .length = job.length,
                       .slots = (const Slot *)nowhere,
                       .host_slots = slots,
                       .workspace = nowhere};
    launch.attributes.scale = 1 / sqrtf((float)job.attributes.head_size);
    Target target = cuda_target(deterministic);
    for (launch.kind = OP_ATTENTION; launch.kind <= OP_ATTENTION_BACKWARD; launch.kind++) {
        attention_set_operands(&launch,
                               (AttentionArrays){nowhere, nowhere, nowhere, nowhere, nowhere});
        watcher.planned = target.workspace_bytes(&target, launch.kind, &launch.attributes,
                                                 launch.type, launch.rows, launch.length);
        bool fused = fused_attention_launch(&context, &launch);
        assert_true(fused == !*watcher.note);
    }
    assert_false(cuda_failed(&context));
    fused_attention_destroy(context.fused_attention);
    test_free(slots);
    munmap(nowhere, span);
    return watcher;
}

// One build for each shape means that none had to be cut smaller than the plan foresaw.
static Watcher assert_fused(Job job, bool deterministic, int32_t shapes) {
    Watcher watcher = launch_both_ops(job, deterministic);
    assert_string_equal(watcher.note, "");
    assert_int_equal(watcher.builds, shapes);
    assert_true(watcher.runs[FUSED_FORWARD] >= shapes);
    assert_int_equal(watcher.runs[FUSED_BACKWARD], watcher.runs[FUSED_FORWARD]);
    return watcher;
}

static void assert_tiled(Job job, bool deterministic, const char *words) {
    Watcher watcher = launch_both_ops(job, deterministic);
    assert_non_null(strstr(watcher.note, words));
    assert_int_equal(watcher.runs[FUSED_FORWARD] + watcher.runs[FUSED_BACKWARD], 0);
}

static void packed_rows_are_built(void **state) {
    (void)state;
    Job job = {LLAMA_1B, 4, 4096, .examples = {1400, 700, 500, 410, 330, 260, 200, 120, 60, 9, 1}};
    assert_fused(job, true, 5);
    assert_fused(job, false, 5);
}

static void packed_rows_are_built_with_a_window_dropout_and_separate_operands(void **state) {
    (void)state;
    Job job = {LLAMA_8B, 1, 8192, .examples = {5000, 900, 800}, .fp16 = true};
    job.attributes.window = 4096;
    job.attributes.dropout = 0.1F;
    job.attributes.separate_qkv = true;
    assert_fused(job, true, 2);
    assert_fused(job, false, 2);
}

static void rows_of_1023_are_built(void **state) {
    (void)state;
    Job job = {GPT2_MEDIUM, 16, .length = 1023};
    job.attributes.dropout = 0.1F;
    assert_int_equal(assert_fused(job, true, 1).latest.length, 1024);
    assert_fused(job, false, 1);
    assert_fused((Job){LLAMA_8B, 1, .length = 1023}, true, 1);
}

static void a_row_of_16384_is_built_and_takes_far_less_without_determinism(void **state) {
    (void)state;
    const Job jobs[] = {{LLAMA_8B, 1, .length = 16384}, {QWEN_7B, 1, .length = 16384}};
    for (int32_t i = 0; i < COUNT_OF(jobs); i++) {
        Watcher exact = assert_fused(jobs[i], true, 1), quick = assert_fused(jobs[i], false, 1);
        assert_int_equal(exact.latest.length, 16384);
        assert_true(4 * quick.most_bytes < exact.most_bytes);
        assert_true(quick.planned + GIB < exact.planned);
    }
}

static void a_longer_row_is_built_only_without_determinism(void **state) {
    (void)state;
    Job job = {QWEN_7B, 1, .length = 131071};
    assert_tiled(job, true, "give --deterministic off");
    assert_fused(job, false, 1);
}

static void short_rows_and_wide_heads_are_built(void **state) {
    (void)state;
    assert_int_equal(assert_fused((Job){WIDE_HEADS, 3, .length = 17}, true, 1).latest.length, 64);
    assert_fused((Job){WIDE_HEADS, 8, .length = 1024}, false, 1);
}

static void an_a100_fits_the_same_plan_but_tiles_wide_heads(void **state) {
    (void)state;
    assert_true(describe_gpu(DESCRIBED_A100));
    assert_fused((Job){LLAMA_1B, 8, .length = 1023}, true, 1);
    assert_fused((Job){QWEN_7B, 1, .length = 16384}, false, 1);
    assert_tiled((Job){WIDE_HEADS, 8, .length = 1024}, true, "failed: cuDNN");
}

static int describe_h100(void **state) {
    (void)state;
    return !describe_gpu(DESCRIBED_H100);
}

#define H100_TEST(name) cmocka_unit_test_setup(name, describe_h100)

int main(void) {
    const struct CMUnitTest tests[] = {
        H100_TEST(packed_rows_are_built),
        H100_TEST(packed_rows_are_built_with_a_window_dropout_and_separate_operands),
        H100_TEST(rows_of_1023_are_built),
        H100_TEST(a_row_of_16384_is_built_and_takes_far_less_without_determinism),
        H100_TEST(a_longer_row_is_built_only_without_determinism),
        H100_TEST(short_rows_and_wide_heads_are_built),
        cmocka_unit_test(an_a100_fits_the_same_plan_but_tiles_wide_heads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
