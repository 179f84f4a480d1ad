// A GPU's streams, events and host functions. The host waits only by polling, because a blocking
// wait would never return from a collective whose other side has died.
#include "device/cuda/gpu.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <time.h>

static const double SPIN_SECONDS = 200e-6;
static const double SLEEP_FRACTION = 0.01;
static const double LONGEST_SLEEP_SECONDS = 1e-3;
static const double LONGEST_COUNTED_SECONDS = 0.1;
static const double GRACE_SECONDS = 5; // for queued work to end after a failure

static Status create_events(Device *device, int32_t count, Error *error) {
    Gpu *gpu = gpu_select(device);
    while (gpu->events.count < count) {
        cudaEvent_t event;
        TRY(cuda_status(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                        "create an event on the GPU", error));
        if (!ARRAY_PUSH(&gpu->pool, &gpu->events, event)) {
            cudaEventDestroy(event);
            return FAIL_NO_MEMORY(error);
        }
    }
    return STATUS_OK;
}

static void record(Device *device, Stream stream, int32_t event) {
    Gpu *gpu = gpu_select(device);
    if (gpu_works(gpu))
        cuda_check(&gpu->context, cudaEventRecord(gpu->events.items[event], gpu->streams[stream]),
                   "record an event on the GPU");
}

static void wait_for_event(Device *device, Stream stream, int32_t event) {
    Gpu *gpu = gpu_select(device);
    if (gpu_works(gpu))
        cuda_check(&gpu->context,
                   cudaStreamWaitEvent(gpu->streams[stream], gpu->events.items[event], 0),
                   "wait for an event on the GPU");
}

typedef struct {
    Gpu *gpu;
    Stream stream;
    HostFunction function;
    _Alignas(max_align_t) char argument[HOST_ARGUMENT_BYTES];
} Call;

static void *run_call(void *pointer) {
    Call *call = pointer;
    Error error;
    Status status = gpu_works(call->gpu) ? call->function(call->argument, &error) : STATUS_OK;
    if (status != STATUS_OK)
        cuda_fail(&call->gpu->context, status, &error);
    return NULL;
}

// This is the driver's thread, on which CUDA must not be called. An MPI that is built for CUDA asks
// the driver about every buffer, so communication gets a thread of its own.
static void CUDART_CB answer_call(void *pointer) {
    Call *call = pointer;
    pthread_t thread;
    if (call->stream != STREAM_COMMUNICATE)
        run_call(call);
    else if (pthread_create(&thread, NULL, run_call, call) == 0)
        pthread_join(thread, NULL);
    else
        cuda_fail(&call->gpu->context, STATUS_FAILED, &(Error){"cannot start a thread"});
    atomic_fetch_add(&call->gpu->calls_done[call->stream], 1);
}

static void queue_call(Device *device, Stream stream, HostFunction function, const void *argument,
                       size_t size) {
    Gpu *gpu = gpu_select(device);
    if (!gpu_works(gpu))
        return;
    Call *call = POOL_NEW(&gpu->calls, Call, 1);
    if (!call) {
        cuda_fail(&gpu->context, STATUS_NO_MEMORY, &(Error){"out of memory"});
        return;
    }
    *call = (Call){.gpu = gpu, .stream = stream, .function = function};
    if (size > 0)
        memcpy(call->argument, argument, size);
    gpu->calls_queued[stream] +=
        cuda_check(&gpu->context, cudaLaunchHostFunc(gpu->streams[stream], answer_call, call),
                   "queue a host function on the GPU");
}

double gpu_pause(double seconds_waited) {
    double start = clock_seconds();
    double seconds = fmin(seconds_waited * SLEEP_FRACTION, LONGEST_SLEEP_SECONDS);
    if (seconds_waited < SPIN_SECONDS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
    return fmin(clock_seconds() - start, LONGEST_COUNTED_SECONDS);
}

// After a fault on the GPU, host functions that have not begun never will, but one may be running.
static bool is_idle(Gpu *gpu, Stream stream) {
    cudaError_t result = cudaStreamQuery(gpu->streams[stream]);
    if (result == cudaErrorNotReady) {
        cudaGetLastError();
        return false;
    }
    cuda_check(&gpu->context, result, "finish the GPU's work");
    return atomic_load(&gpu->calls_done[stream]) == gpu->calls_queued[stream];
}

static int64_t calls_done(const Gpu *gpu) {
    int64_t done = 0;
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        done += atomic_load(&gpu->calls_done[stream]);
    return done;
}

// A host function that ends is a sign of life, so a step on a slow disk is not taken for a hang.
bool gpu_drain(Gpu *gpu, Stream stream) {
    double quiet = 0;
    int64_t done = calls_done(gpu);
    bool worked = true;
    while (!gpu->stuck && !is_idle(gpu, stream)) {
        gpu_watch_nccl(gpu);
        if (done != calls_done(gpu) || worked != gpu_works(gpu)) {
            quiet = 0;
            done = calls_done(gpu);
            worked = gpu_works(gpu);
        }
        if (worked && quiet > gpu->timeout_seconds) {
            Error error;
            error_write(&error,
                        "the GPU's work has not ended after %g seconds; another rank has probably "
                        "stopped, or cannot be reached",
                        gpu->timeout_seconds);
            cuda_fail(&gpu->context, STATUS_FAILED, &error);
        }
        gpu->stuck = !worked && quiet > fmin(GRACE_SECONDS, gpu->timeout_seconds);
        quiet += gpu_pause(quiet);
    }
    gpu_watch_nccl(gpu);
    return gpu_works(gpu);
}

static Status finish(Device *device, Error *error) {
    Gpu *gpu = gpu_select(device);
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        gpu_drain(gpu, stream);
    if (!gpu->stuck) {
        pool_free(&gpu->calls);
        gpu->ring_used = 0;
    }
    return cuda_failure(&gpu->context, error);
}

// A collective's blocks must get onto the GPU between those of long matmuls, or every other rank
// waits for them; hence the priority.
Status gpu_open_streams(Gpu *gpu, Error *error) {
    const char *action = "create a stream on the GPU";
    int lowest = 0, highest = 0;
    TRY(cuda_status(cudaDeviceGetStreamPriorityRange(&lowest, &highest), action, error));
    for (Stream stream = 0; stream < STREAM_COUNT; stream++) {
        int priority = stream == STREAM_COMMUNICATE ? highest : lowest;
        cudaStream_t made;
        TRY(cuda_status(cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, priority),
                        action, error));
        gpu->streams[stream] = made;
    }
    gpu->context.stream = gpu->streams[STREAM_COMPUTE];
    gpu->device.create_events = create_events;
    gpu->device.record = record;
    gpu->device.wait = wait_for_event;
    gpu->device.call = queue_call;
    gpu->device.finish = finish;
    return STATUS_OK;
}

void gpu_close_streams(Gpu *gpu) {
    for (int32_t i = 0; i < gpu->events.count; i++)
        cudaEventDestroy(gpu->events.items[i]);
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        if (gpu->streams[stream])
            cudaStreamDestroy(gpu->streams[stream]);
}
