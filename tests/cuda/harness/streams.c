// Streams and events. Nothing runs until the host waits, and then no more than it must. Streams are
// ranked, and one runs only while all above it are held up, so that whatever can overtake does.
#include "internal.h"

#include <unistd.h>

enum { MAX_STREAMS = 16 };

typedef struct Task Task;
struct Task {
    Task *next;
    Work work;
    void *argument;
};

struct CUstream_st {
    bool open;
    int gpu;
    Task *first, *last;
    int64_t queued, done; // these go on counting when the slot is used again
};

// A place in a stream. An event that was never recorded has none, and counts as reached.
struct CUevent_st {
    cudaStream_t stream;
    int64_t position;
};

static struct CUstream_st streams[MAX_STREAMS];
static uint64_t ranking, dice;
static bool seeded;

void harness_seed(uint64_t seed) {
    ranking = dice = seed;
    seeded = true;
}

uint32_t draw(uint32_t bound) {
    if (!seeded)
        harness_seed((uint64_t)setting("HARNESS_SEED", 0));
    dice = dice * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((dice >> 32) * bound >> 32);
}

static cudaStream_t checked(cudaStream_t stream) {
    REQUIRE(stream >= streams && stream < streams + MAX_STREAMS && stream->open,
            "work for the default stream, or for one that was destroyed");
    REQUIRE(stream->gpu == current_gpu, "work for a stream of another GPU than the current one");
    return stream;
}

void enqueue(cudaStream_t stream, Work work, void *argument) {
    Task *task = zeros(sizeof *task);
    *task = (Task){NULL, work, argument};
    *(checked(stream)->first ? &stream->last->next : &stream->first) = task;
    stream->last = task;
    stream->queued++;
}

static bool advance(cudaStream_t stream) {
    Task *task = stream->first;
    if (!task || !task->work(task->argument))
        return false;
    stream->first = task->next;
    stream->done++;
    free(task->argument);
    free(task);
    return true;
}

// Reads `ranking` as the number of a permutation.
static bool advance_any(void) {
    cudaStream_t left[MAX_STREAMS];
    uint64_t count = 0;
    for (cudaStream_t stream = streams; stream < streams + MAX_STREAMS; stream++)
        if (stream->open || stream->first)
            left[count++] = stream;
    for (uint64_t rest = ranking; count > 0; rest /= count--) {
        if (advance(left[rest % count]))
            return true;
        left[rest % count] = left[count - 1];
    }
    return false;
}

static bool reached(void *event) {
    cudaEvent_t mark = event;
    return !mark->stream || mark->stream->done >= mark->position;
}

static struct CUevent_st end_of(cudaStream_t stream) {
    return (struct CUevent_st){stream, stream->queued};
}

// A poll stops early now and then, and whenever only another process can help.
static cudaError_t run_until(struct CUevent_st mark, bool polling) {
    host_has_waited |= !reached(&mark);
    int64_t allowance = polling && draw(4) == 0 ? draw(8) : INT64_MAX;
    while (!reached(&mark) && allowance-- > 0) {
        if (advance_any())
            continue;
        if (polling)
            break;
        usleep(50);
    }
    expose_device_memory(false);
    return reached(&mark) ? cudaSuccess : cudaErrorNotReady;
}

void wait_for_all_streams(void) {
    for (cudaStream_t stream = streams; stream < streams + MAX_STREAMS; stream++)
        run_until(end_of(stream), false);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned int flags, int priority) {
    ENTER();
    (void)priority; // only a hint
    REQUIRE(flags == cudaStreamNonBlocking, "streams tied to the default one are not modelled");
    draw(1); // reads the seed
    cudaStream_t stream = streams;
    while (stream->open || stream->first)
        REQUIRE(++stream < streams + MAX_STREAMS, "too many streams");
    stream->open = true;
    stream->gpu = current_gpu;
    *pStream = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned int flags) {
    return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    ENTER();
    if (leastPriority)
        *leastPriority = 0;
    if (greatestPriority)
        *greatestPriority = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    ENTER();
    checked(stream)->open = false;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ENTER();
    return run_until(end_of(checked(stream)), false);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    ENTER();
    return run_until(end_of(checked(stream)), true);
}

cudaError_t cudaDeviceSynchronize(void) {
    ENTER();
    wait_for_all_streams();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned int flags) {
    ENTER();
    (void)flags;
    *event = zeros(sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    ENTER();
    REQUIRE(event, "destroying no event");
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ENTER();
    *event = end_of(checked(stream));
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
    ENTER();
    REQUIRE(flags == 0, "graphs are not modelled");
    enqueue(stream, reached, memcpy(zeros(sizeof *event), event, sizeof *event));
    return cudaSuccess;
}

typedef struct {
    cudaHostFn_t function;
    void *argument;
} HostCall;

static bool run_host_call(void *argument) {
    const HostCall *call = argument;
    expose_device_memory(false);
    in_host_function = true;
    call->function(call->argument);
    in_host_function = false;
    return true;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData) {
    ENTER();
    HostCall *call = zeros(sizeof *call);
    *call = (HostCall){fn, userData};
    enqueue(stream, run_host_call, call);
    return cudaSuccess;
}
