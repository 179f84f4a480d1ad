// The CPU behind the table of device functions: its memory, its choice of kernels, and the team of
// threads that runs them.
#include "device/cpu/cpu.h"

#include "base/pulse.h"
#include "device/clipping.h"
#include "device/cpu/gemm.h"
#include "device/cpu/kernel_set.h"
#include "device/cpu/streams.h"
#include "device/cpu/workspace.h"

#include <omp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

typedef struct Mapping {
    struct Mapping *next;
    void *memory;
    size_t bytes;
} Mapping;

typedef struct {
    Device device;
    int32_t threads;
    const KernelSet *kernels;
    bool uses_library, multiplies_bf16, pairs_bf16;
    Streams *streams;
    Mapping *mappings;
} Cpu;

static Streams *streams_of(Device *device) {
    return ((Cpu *)device)->streams;
}

static void cpu_release(Device *device, void *memory) {
    Mapping **link = &((Cpu *)device)->mappings;
    while ((*link)->memory != memory)
        link = &(*link)->next;
    Mapping *mapping = *link;
    *link = mapping->next;
    munmap(mapping->memory, mapping->bytes);
    free(mapping);
}

static void cpu_destroy(Device *device) {
    Cpu *cpu = (Cpu *)device;
    streams_destroy(cpu->streams);
    while (cpu->mappings)
        cpu_release(device, cpu->mappings->memory);
    free(cpu);
}

static Status cpu_allocate(Device *device, int64_t bytes, void **memory, Error *error) {
    Cpu *cpu = (Cpu *)device;
    Mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return FAIL_NO_MEMORY(error);
    size_t size = (size_t)size_max(bytes, 1);
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) {
        free(mapping);
        return FAIL(error, STATUS_NO_MEMORY, "out of memory: cannot allocate %.1f MiB",
                    (double)bytes / (double)MIB);
    }
    madvise(mapped, size, MADV_HUGEPAGE); // only advice: small pages work too
    *mapping = (Mapping){cpu->mappings, mapped, size};
    cpu->mappings = mapping;
    *memory = mapped;
    return STATUS_OK;
}

// A huge page would become resident whole, for the first bytes that are written in it.
static void cpu_expect_sparse(void *memory, int64_t bytes) {
    uintptr_t skipped = (uintptr_t)memory % (uintptr_t)sysconf(_SC_PAGESIZE);
    madvise((char *)memory - skipped, (size_t)bytes + skipped, MADV_NOHUGEPAGE);
}

static Status cpu_create_events(Device *device, int32_t count, Error *error) {
    return streams_create_events(streams_of(device), count, error);
}

static void cpu_record(Device *device, Stream stream, int32_t event) {
    streams_record(streams_of(device), stream, event);
}

static void cpu_wait(Device *device, Stream stream, int32_t event) {
    streams_wait(streams_of(device), stream, event);
}

static Status cpu_finish(Device *device, Error *error) {
    return streams_finish(streams_of(device), error);
}

static void cpu_call(Device *device, Stream stream, HostFunction function, const void *argument,
                     size_t size) {
    streams_call(streams_of(device), stream, function, argument, size);
}

static void cpu_copy(Device *device, void *to, const void *from, int64_t bytes) {
    if (bytes > 0 && !streams_failed(streams_of(device)))
        memcpy(to, from, (size_t)bytes);
}

static void cpu_fill(Device *device, void *memory, uint8_t byte, int64_t bytes) {
    if (bytes > 0 && !streams_failed(streams_of(device)))
        memset(memory, byte, (size_t)bytes);
}

typedef void Job(const Cpu *cpu, const void *argument, Worker *worker);

// Subnormal numbers are common in softmax's tails and in Adam's moments, and many x86 processors
// take a hundred cycles over each. So a job sees them as zero.
static void run_without_subnormals(Job *job, const Cpu *cpu, const void *argument, Worker *worker) {
#ifdef __x86_64__
    enum { FLUSH_RESULTS = 0x8000, FLUSH_OPERANDS = 0x40 };
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | FLUSH_RESULTS | FLUSH_OPERANDS);
    job(cpu, argument, worker);
    _mm_setcsr(before);
#else
    job(cpu, argument, worker);
#endif
}

static void run_on_threads(Device *device, int32_t threads, Job *job, const void *argument) {
    const Cpu *cpu = (Cpu *)device;
    if (streams_failed(cpu->streams))
        return;
    _Atomic int64_t claimed = 0;
#pragma omp parallel num_threads(threads)
    {
        omp_set_num_threads(1); // the matrix library starts none; this ends with the region
        Worker worker = {.index = omp_get_thread_num(),
                         .count = omp_get_num_threads(),
                         .claimed = &claimed,
                         .uses_library = cpu->uses_library,
                         .multiplies_bf16 = cpu->multiplies_bf16,
                         .pairs_bf16 = cpu->pairs_bf16};
        run_without_subnormals(job, cpu, argument, &worker);
        pulse_beat();
        if (worker.failed)
            streams_fail(cpu->streams, STATUS_NO_MEMORY,
                         &(Error){"a matmul failed, most likely for lack of memory"});
    }
}

static void run_on_team(Device *device, Job *job, const void *argument) {
    run_on_threads(device, ((Cpu *)device)->threads, job, argument);
}

static void share_workspace(Worker *worker, void *workspace, Workspace sizes) {
    if (!workspace)
        return;
    worker->shared = workspace;
    worker->scratch = (char *)workspace + sizes.shared_bytes + worker->index * sizes.scratch_bytes;
    worker->scratch_bytes = sizes.scratch_bytes;
}

static void launch_job(const Cpu *cpu, const void *argument, Worker *worker) {
    const OpLaunch *launch = argument;
    share_workspace(worker, launch->workspace,
                    workspace_of(launch->kind, &launch->attributes, launch->type, launch->rows,
                                 launch->length));
    Kernel *own = cpu->kernels->ops[launch->kind];
    (own ? own : cpu->kernels->light)(launch, worker);
}

// Workers divide the tokens of an op without matmuls, so for one token a team would only wait.
static void cpu_launch(Device *device, const OpLaunch *launch) {
    bool needs_no_team = launch->attributes.sequences && token_count(launch) == 1 &&
                         !op_describe(launch->kind)->flops && launch->kind != OP_HEAD_LOGITS;
    run_on_threads(device, needs_no_team ? 1 : ((Cpu *)device)->threads, launch_job, launch);
}

typedef struct {
    const void *gradient;
    DataType type;
    int64_t count;
    const StepSettings *settings;
    ExactSum *sum;
} Squares;

static void squares_job(const Cpu *cpu, const void *argument, Worker *worker) {
    const Squares *squares = argument;
    cpu->kernels->add_squares(squares->gradient, squares->type, squares->count,
                              squares->settings->inverse_loss_scale, squares->sum, worker);
}

static void cpu_add_squares(Device *device, const void *gradient, DataType type, int64_t count,
                            const StepSettings *settings, ExactSum *sum) {
    run_on_team(device, squares_job, &(Squares){gradient, type, count, settings, sum});
}

static void cpu_decide_clipping(Device *device, const ExactSum *squares, const ExactSum *loss,
                                const StepSettings *settings, Clipping *clipping) {
    if (!streams_failed(streams_of(device)))
        *clipping = clipping_decide(exact_sum_value(squares), exact_sum_value(loss), settings);
}

static void update_job(const Cpu *cpu, const void *argument, Worker *worker) {
    cpu->kernels->update(argument, worker);
}

static void cpu_update(Device *device, const UpdateLaunch *launch) {
    run_on_team(device, update_job, launch);
}

static void convert_job(const Cpu *cpu, const void *argument, Worker *worker) {
    cpu->kernels->convert(argument, worker);
}

static void cpu_convert(Device *device, const ConvertLaunch *launch) {
    run_on_team(device, convert_job, launch);
}

static void orthogonalise_job(const Cpu *cpu, const void *argument, Worker *worker) {
    const OrthogonaliseLaunch *launch = argument;
    share_workspace(worker, launch->workspace,
                    workspace_of_iteration(launch->rows, launch->columns, launch->type));
    cpu->kernels->orthogonalise(launch, worker);
}

static void cpu_orthogonalise(Device *device, const OrthogonaliseLaunch *launch) {
    run_on_team(device, orthogonalise_job, launch);
}

static Status choose_kernels(Cpu *cpu, Error *error) {
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
    // Intel's cores issue that instruction at half the rate of a multiply-add, or less.
    bool pairs = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#endif
    const struct {
        const char *name;
        const KernelSet *kernels;
        bool runs, uses_library, multiplies_bf16, pairs_bf16;
    } choices[] = {
#ifdef __x86_64__
        {"avx512", &kernels_avx512, avx512, true, gemm_has_bf16(), pairs},
        {"avx2", &kernels_avx2, avx2, false, false, false}, // our matmul beats the library there
#endif
        {"baseline", &kernels_baseline, true, true, false, false},
        {"emulated-bf16", &kernels_baseline, true, true, false, true}, // for tests
    };
    const char *wanted = getenv("SHARDLINE_CPU_KERNELS");
    for (int32_t i = 0; i < COUNT_OF(choices); i++) {
        if (choices[i].runs && (!wanted || !*wanted || strcmp(wanted, choices[i].name) == 0)) {
            cpu->kernels = choices[i].kernels;
            cpu->uses_library = choices[i].uses_library;
            cpu->multiplies_bf16 = choices[i].multiplies_bf16;
            cpu->pairs_bf16 = choices[i].pairs_bf16;
            return STATUS_OK;
        }
    }
    return FAIL(error, STATUS_BAD_INPUT,
                "SHARDLINE_CPU_KERNELS: this processor runs no kernels named '%s'; unset it, or "
                "choose among baseline, avx2 and avx512",
                wanted);
}

Status cpu_device_create(int32_t threads, Device **device, Error *error) {
    if (threads < 1)
        return FAIL(error, STATUS_BAD_INPUT, "the CPU needs at least 1 thread, not %d", threads);
    Cpu *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return FAIL_NO_MEMORY(error);
    gemm_forbid_threads();
    cpu->threads = threads;
    cpu->device = (Device){.destroy = cpu_destroy,
                           .allocate = cpu_allocate,
                           .release = cpu_release,
                           .expect_sparse = cpu_expect_sparse,
                           .create_events = cpu_create_events,
                           .record = cpu_record,
                           .wait = cpu_wait,
                           .finish = cpu_finish,
                           .call = cpu_call,
                           .upload = cpu_copy,
                           .download = cpu_copy,
                           .fill = cpu_fill,
                           .launch = cpu_launch,
                           .add_squares = cpu_add_squares,
                           .decide_clipping = cpu_decide_clipping,
                           .update = cpu_update,
                           .convert = cpu_convert,
                           .orthogonalise = cpu_orthogonalise};
    Status status = choose_kernels(cpu, error);
    if (status == STATUS_OK)
        status = streams_create(&cpu->streams, error);
    if (status != STATUS_OK) {
        free(cpu);
        return status;
    }
    *device = &cpu->device;
    return STATUS_OK;
}
