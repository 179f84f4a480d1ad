// A GPU's memory, pinned host memory, and copies between them.
#include "base/text.h"
#include "device/cuda/gpu.h"

// An upload waits here until the GPU has taken it. A step's batches fit if they have under a
// million tokens; beyond that, the host waits once for each million.
enum { RING_BYTES = 16 << 20 };

static Status refuse_allocation(int64_t bytes, Error *error) {
    cudaGetLastError();
    size_t unused = 0, total = 0;
    cudaMemGetInfo(&unused, &total);
    return FAIL(error, STATUS_NO_MEMORY,
                "out of memory: cannot allocate %s on the GPU, which has %s free of %s; end what "
                "else uses it, or give a lower --memory-limit",
                text_bytes(bytes).text, text_bytes((int64_t)unused).text,
                text_bytes((int64_t)total).text);
}

static void fill(Device *device, void *memory, uint8_t byte, int64_t bytes) {
    Gpu *gpu = gpu_select(device);
    if (bytes > 0 && gpu_works(gpu))
        cuda_check(&gpu->context, cudaMemsetAsync(memory, byte, (size_t)bytes, gpu->context.stream),
                   "fill the GPU's memory");
}

static Status allocate(Device *device, int64_t bytes, void **memory, Error *error) {
    Gpu *gpu = gpu_select(device);
    cudaError_t result = cudaMalloc(memory, (size_t)size_max(bytes, 1));
    if (result == cudaErrorMemoryAllocation)
        return refuse_allocation(bytes, error);
    TRY(cuda_status(result, "allocate memory on the GPU", error));
    if (!ARRAY_PUSH(&gpu->pool, &gpu->allocations, *memory)) {
        cudaFree(*memory);
        return FAIL_NO_MEMORY(error);
    }
    fill(device, *memory, 0, bytes);
    gpu_drain(gpu, STREAM_COMPUTE); // any stream may be the first to use it
    return cuda_failure(&gpu->context, error);
}

static void release(Device *device, void *memory) {
    Gpu *gpu = gpu_select(device);
    int32_t at = 0;
    while (gpu->allocations.items[at] != memory)
        at++;
    gpu->allocations.items[at] = gpu->allocations.items[--gpu->allocations.count];
    cudaFree(memory);
}

static Status allocate_pinned(Device *device, int64_t bytes, void **memory, Error *error) {
    Gpu *gpu = gpu_select(device);
    cudaError_t result = cudaHostAlloc(memory, (size_t)size_max(bytes, 1), cudaHostAllocDefault);
    Status status = cuda_status(result, "pin host memory", error);
    if (status != STATUS_OK) {
        error_prefix(error, "a buffer of %s", text_bytes(bytes).text);
        return status;
    }
    if (!ARRAY_PUSH(&gpu->pool, &gpu->pinned, *memory)) {
        cudaFreeHost(*memory);
        return FAIL_NO_MEMORY(error);
    }
    memset(*memory, 0, (size_t)bytes);
    return STATUS_OK;
}

static void copy(Gpu *gpu, Stream stream, void *to, const void *from, int64_t bytes,
                 enum cudaMemcpyKind kind) {
    if (bytes > 0 && gpu_works(gpu))
        cuda_check(&gpu->context,
                   cudaMemcpyAsync(to, from, (size_t)bytes, kind, gpu->streams[stream]),
                   "copy between the host and the GPU");
}

static void copy_in(Device *device, Stream stream, void *memory, const void *pinned,
                    int64_t bytes) {
    copy(gpu_select(device), stream, memory, pinned, bytes, cudaMemcpyHostToDevice);
}

static void copy_out(Device *device, Stream stream, void *pinned, const void *memory,
                     int64_t bytes) {
    copy(gpu_select(device), stream, pinned, memory, bytes, cudaMemcpyDeviceToHost);
}

// Returns a part of the ring that no queued copy uses, or NULL after a failure.
static char *take_from_ring(Gpu *gpu, int64_t bytes) {
    if (gpu->ring_used + bytes > RING_BYTES && gpu_drain(gpu, STREAM_COMPUTE))
        gpu->ring_used = 0;
    if (!gpu_works(gpu))
        return NULL;
    char *part = gpu->ring + gpu->ring_used;
    gpu->ring_used += round_up(bytes, BUFFER_ALIGNMENT);
    return part;
}

static void upload(Device *device, void *memory, const void *host, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += RING_BYTES) {
        int64_t size = size_min(bytes - done, RING_BYTES);
        char *part = take_from_ring(gpu_select(device), size);
        if (!part)
            return;
        memcpy(part, (const char *)host + done, (size_t)size);
        copy_in(device, STREAM_COMPUTE, (char *)memory + done, part, size);
    }
}

static void download(Device *device, void *host, const void *memory, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += RING_BYTES) {
        int64_t size = size_min(bytes - done, RING_BYTES);
        char *part = take_from_ring(gpu_select(device), size);
        if (!part)
            return;
        copy_out(device, STREAM_COMPUTE, part, (const char *)memory + done, size);
        if (gpu_drain(gpu_select(device), STREAM_COMPUTE))
            memcpy((char *)host + done, part, (size_t)size);
    }
}

Status gpu_open_memory(Gpu *gpu, Error *error) {
    gpu->device.allocate = allocate;
    gpu->device.release = release;
    gpu->device.allocate_pinned = allocate_pinned;
    gpu->device.copy_in = copy_in;
    gpu->device.copy_out = copy_out;
    gpu->device.upload = upload;
    gpu->device.download = download;
    gpu->device.fill = fill;
    void *ring = NULL;
    TRY(allocate_pinned(&gpu->device, RING_BYTES, &ring, error));
    gpu->ring = ring;
    return STATUS_OK;
}

void gpu_close_memory(Gpu *gpu) {
    for (int32_t i = 0; i < gpu->allocations.count; i++)
        cudaFree(gpu->allocations.items[i]);
    for (int32_t i = 0; i < gpu->pinned.count; i++)
        cudaFreeHost(gpu->pinned.items[i]);
}
