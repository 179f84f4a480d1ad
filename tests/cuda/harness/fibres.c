// Runs a kernel: one block at a time, its threads as fibres. Blocks, warps and lanes come in a
// random order, and a warp runs on alone as far as the next barrier.
#undef _FORTIFY_SOURCE // its longjmp refuses to change stacks

#include "internal.h"

#include <link.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 64 << 10 };

typedef enum { READY, AT_BARRIER, AT_SHUFFLE, AT_BALLOT, ENDED } State;

typedef struct {
    State state;
    int line;
    uint32_t mask, source;
    uint64_t given, taken;
    uint3 index;
    jmp_buf context;
} Fibre;

HarnessPlace harness_place;

static Fibre fibres[MAX_THREADS], *current;
static uint32_t fibre_count;
static jmp_buf scheduler;
static const HarnessKernel *running;

// Unlike swapcontext, _longjmp makes no system call.
static void pause_fibre(State state, int line) {
    current->state = state;
    current->line = line;
    if (!_setjmp(current->context))
        _longjmp(scheduler, 1);
}

static void resume(Fibre *fibre) {
    current = fibre;
    harness_place.thread = fibre->index;
    if (!_setjmp(scheduler))
        _longjmp(fibre->context, 1);
}

static void fibre_main(void) {
    for (;;) {
        pause_fibre(ENDED, 0);
        running->run(running->closure);
    }
}

static void add_fibre(void) {
    char *stack =
        mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucontext_t start;
    REQUIRE(stack != MAP_FAILED && getcontext(&start) == 0, "cannot make a fibre");
    // Stacks of uneven depth do not all fall on the same lines of the cache.
    start.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES - fibre_count % 64 * 192};
    makecontext(&start, fibre_main, 0);
    current = &fibres[fibre_count++];
    if (!_setjmp(scheduler))
        setcontext(&start);
}

uint32_t harness_lane(void) {
    return (uint32_t)(current - fibres) % WARP;
}

void harness_barrier(int line) {
    pause_fibre(AT_BARRIER, line);
}

static uint64_t meet(State state, uint32_t mask, uint64_t value, uint32_t source, int line) {
    REQUIRE(mask >> harness_lane() & 1, "line %d: a lane is not in its own mask", line);
    current->mask = mask;
    current->given = value;
    current->source = source;
    pause_fibre(state, line);
    return current->taken;
}

uint64_t harness_shuffle(uint32_t mask, uint64_t value, uint32_t source_lane, int line) {
    REQUIRE(mask >> source_lane & 1, "line %d: a shuffle reads a lane outside its mask", line);
    return meet(AT_SHUFFLE, mask, value, source_lane, line);
}

uint32_t harness_ballot(uint32_t mask, int vote, int line) {
    return (uint32_t)meet(AT_BALLOT, mask, vote != 0, 0, line);
}

// Completes a shuffle or ballot if every lane of its mask has come to it.
static bool exchange(Fibre *lanes, uint32_t count, const Fibre *leader) {
    uint32_t mask = leader->mask, votes = 0;
    State state = leader->state;
    for (uint32_t rest = mask; rest; rest &= rest - 1) {
        uint32_t lane = (uint32_t)__builtin_ctz(rest);
        if (lane >= count || lanes[lane].state != state || lanes[lane].line != leader->line ||
            lanes[lane].mask != mask)
            return false;
        votes |= (uint32_t)(lanes[lane].given & 1) << lane;
    }
    for (uint32_t rest = mask; rest; rest &= rest - 1) {
        Fibre *lane = &lanes[__builtin_ctz(rest)];
        lane->taken = state == AT_BALLOT ? votes : lanes[lane->source].given;
        lane->state = READY;
    }
    return true;
}

static void run_warp(Fibre *lanes, uint32_t count) {
    for (bool moved = true; moved;) {
        uint32_t order = draw(WARP);
        for (uint32_t i = 0; i < WARP; i++)
            if ((i ^ order) < count && lanes[i ^ order].state == READY)
                resume(&lanes[i ^ order]);
        moved = false;
        const Fibre *stuck = NULL;
        for (const Fibre *lane = lanes; lane < lanes + count; lane++) {
            if (lane->state != AT_SHUFFLE && lane->state != AT_BALLOT)
                continue;
            stuck = lane;
            moved |= exchange(lanes, count, lane);
        }
        REQUIRE(moved || !stuck, "line %d: a divergent shuffle or ballot", stuck->line);
    }
}

// Visits 0 to count - 1 from a random start, upwards or downwards.
typedef struct {
    uint64_t count, start;
    bool downwards;
} Tour;

static Tour draw_tour(uint64_t count) {
    Tour tour = {count, draw((uint32_t)count), false};
    tour.downwards = draw(2);
    return tour;
}

static uint64_t visit(Tour tour, uint64_t i) {
    return (tour.start + (tour.downwards ? tour.count - i : i)) % tour.count;
}

static void run_block(uint32_t threads) {
    do {
        for (uint32_t i = 0; i < threads; i++)
            fibres[i].state = READY;
        Tour warps = draw_tour((threads + WARP - 1) / WARP);
        for (uint64_t i = 0; i < warps.count; i++) {
            uint32_t first = (uint32_t)visit(warps, i) * WARP;
            run_warp(&fibres[first], (uint32_t)size_min(WARP, threads - first));
        }
        for (uint32_t i = 1; i < threads; i++)
            REQUIRE(fibres[i].line == fibres[0].line, "line %d: a divergent barrier",
                    fibres[i].line ? fibres[i].line : fibres[0].line);
    } while (fibres[0].state != ENDED);
}

// Static shared memory is the thread-local storage of the object that holds the kernel.
static int spoil_static_shared(struct dl_phdr_info *object, size_t size, void *function) {
    (void)size;
    bool holds = false;
    size_t bytes = 0;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &object->dlpi_phdr[i];
        if (part->p_type == PT_LOAD)
            holds |= (uintptr_t)function - object->dlpi_addr - part->p_vaddr < part->p_memsz;
        if (part->p_type == PT_TLS)
            bytes = part->p_memsz;
    }
    if (holds && object->dlpi_tls_data)
        memset(object->dlpi_tls_data, GARBAGE, bytes);
    return holds;
}

static uint64_t volume(dim3 size) {
    return (uint64_t)size.x * size.y * size.z;
}

static uint3 coordinates(uint64_t index, dim3 size) {
    return (uint3){(uint32_t)(index % size.x), (uint32_t)(index / size.x % size.y),
                   (uint32_t)(index / size.x / size.y)};
}

static bool run_kernel(void *argument) {
    running = argument;
    uint32_t threads = (uint32_t)volume(running->block);
    while (fibre_count < threads)
        add_fibre();
    for (uint32_t i = 0; i < threads; i++)
        fibres[i].index = coordinates(i, running->block);
    harness_place = (HarnessPlace){.block_size = running->block, .grid_size = running->grid};
    expose_device_memory(true);
    dl_iterate_phdr(spoil_static_shared, (void *)running->function);
    Tour blocks = draw_tour(volume(running->grid));
    for (uint64_t i = 0; i < blocks.count; i++) {
        harness_place.block = coordinates(visit(blocks, i), running->grid);
        run_block(threads);
    }
    running->release(running->closure);
    return true;
}

cudaError_t harness_launch(const HarnessKernel *kernel, cudaStream_t stream) {
    enter("a launch");
    dim3 grid = kernel->grid, block = kernel->block;
    REQUIRE(volume(grid) > 0 && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535,
            "a grid of %u x %u x %u blocks", grid.x, grid.y, grid.z);
    REQUIRE(volume(block) > 0 && volume(block) <= MAX_THREADS && block.z <= 64,
            "a block of %u x %u x %u threads", block.x, block.y, block.z);
    harness_counts.stalls += host_has_waited;
    host_has_waited = false;
    enqueue(stream, run_kernel, memcpy(zeros(sizeof *kernel), kernel, sizeof *kernel));
    return cudaSuccess;
}

// Kernels are compiled with -fsanitize=alignment, which calls this.
typedef struct {
    const char *file;
    uint32_t line;
} SourcePlace;

void __ubsan_handle_type_mismatch_v1_abort(void *place, void *pointer);
void __ubsan_handle_type_mismatch_v1_abort(void *place, void *pointer) {
    const SourcePlace *source = place;
    harness_violation("%s:%u: a misaligned access at %p", source->file, source->line, pointer);
}
