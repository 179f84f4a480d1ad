// Device and pinned memory, and copies. Device memory is mapped twice: the program gets addresses
// that fault except while a kernel runs, and the harness works through the others.
#include "internal.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_ALLOCATIONS = 2048, ALIGNMENT = 256, FENCE_BYTES = 1 << 16 };

typedef struct {
    char *address, *view; // the same if pinned
    size_t bytes;
    char *pages; // of device memory: these end with the allocation, and a fence follows
    size_t page_bytes;
} Allocation;

static Allocation allocations[MAX_ALLOCATIONS];
static size_t device_bytes;
static bool is_exposed;
static struct sigaction earlier_handler;

static Allocation *find(const void *pointer, size_t bytes) {
    for (Allocation *each = allocations; each < allocations + harness_counts.allocations; each++) {
        size_t offset = (uintptr_t)pointer - (uintptr_t)each->address;
        if (offset <= each->bytes && bytes <= each->bytes - offset)
            return each;
    }
    return NULL;
}

char *device_view(const void *pointer, size_t bytes, const char *what) {
    const Allocation *found = find(pointer, bytes);
    REQUIRE(found, "%s is not within device or pinned memory", what);
    return found->view + ((const char *)pointer - found->address);
}

void harness_check_argument(const void *pointer) {
    if (pointer)
        device_view(pointer, 0, "a kernel's argument");
}

void expose_device_memory(bool exposed) {
    if (exposed == is_exposed)
        return;
    is_exposed = exposed;
    for (Allocation *each = allocations; each < allocations + harness_counts.allocations; each++) {
        if (each->pages)
            mprotect(each->pages, each->page_bytes, exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
    }
}

static void explain_fault(int number, siginfo_t *fault, void *context) {
    (void)context;
    REQUIRE(!is_exposed, "a kernel touched %p, outside its memory", fault->si_addr);
    REQUIRE(!find(fault->si_addr, 1), "host code touched device memory");
    sigaction(number, &earlier_handler, NULL); // the fault will now recur
}

static void watch_for_faults(void) {
    struct sigaction ours = {.sa_sigaction = explain_fault, .sa_flags = SA_SIGINFO}, theirs;
    sigaction(SIGSEGV, &ours, &theirs);
    if (theirs.sa_sigaction != explain_fault)
        earlier_handler = theirs;
}

static void *keep(Allocation allocation) {
    REQUIRE(harness_counts.allocations < MAX_ALLOCATIONS, "too many allocations");
    memset(allocation.view, GARBAGE, allocation.bytes);
    allocations[harness_counts.allocations++] = allocation;
    return allocation.address;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    ENTER();
    *total = (size_t)(setting("HARNESS_MEMORY_MIB", 4096) * MIB);
    *free = *total - device_bytes - (size_t)(setting("HARNESS_TAKEN_MIB", 0) * MIB);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    ENTER();
    size_t available, total;
    cudaMemGetInfo(&available, &total);
    if (size > available)
        return cudaErrorMemoryAllocation;
    watch_for_faults();
    size_t page_bytes = (size_t)round_up((int64_t)size + 1, FENCE_BYTES);
    size_t offset = page_bytes - (size_t)round_up((int64_t)size, ALIGNMENT);
    int file = memfd_create("device", MFD_CLOEXEC);
    REQUIRE(file >= 0 && ftruncate(file, (off_t)page_bytes) == 0, "cannot make device memory");
    char *pages = mmap(NULL, page_bytes + FENCE_BYTES, PROT_NONE, MAP_SHARED, file, 0);
    char *view = mmap(NULL, page_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(pages != MAP_FAILED && view != MAP_FAILED, "cannot map device memory");
    close(file);
    device_bytes += size;
    *devPtr = keep((Allocation){pages + offset, view + offset, size, pages, page_bytes});
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned int flags) {
    ENTER();
    (void)flags;
    char *memory = aligned_alloc(ALIGNMENT, (size_t)round_up((int64_t)size + 1, ALIGNMENT));
    if (!memory)
        return cudaErrorMemoryAllocation;
    *pHost = keep((Allocation){.address = memory, .view = memory, .bytes = size});
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    return cudaHostAlloc(ptr, size, cudaHostAllocDefault);
}

static cudaError_t release(void *pointer, bool on_device) {
    if (!pointer)
        return cudaSuccess;
    Allocation *found = find(pointer, 0);
    REQUIRE(found && found->address == pointer && (found->pages != NULL) == on_device,
            "freeing what was not allocated that way");
    wait_for_all_streams();
    if (on_device) {
        munmap(found->view - (found->address - found->pages), found->page_bytes);
        munmap(found->pages, found->page_bytes + FENCE_BYTES);
        device_bytes -= found->bytes;
    } else {
        free(pointer);
    }
    *found = allocations[--harness_counts.allocations];
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr) {
    ENTER();
    return release(devPtr, true);
}

cudaError_t cudaFreeHost(void *ptr) {
    ENTER();
    return release(ptr, false);
}

typedef struct {
    char *to;
    const char *from; // NULL to fill with `byte`
    size_t bytes;
    int byte;
} Copy;

static bool run_copy(void *argument) {
    const Copy *copy = argument;
    if (copy->from)
        memcpy(copy->to, copy->from, copy->bytes);
    else
        memset(copy->to, copy->byte, copy->bytes);
    return true;
}

static cudaError_t queue_copy(Copy copy, cudaStream_t stream) {
    enqueue(stream, run_copy, memcpy(zeros(sizeof copy), &copy, sizeof copy));
    return cudaSuccess;
}

// Pageable memory is refused because the real call would then make the host wait.
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    ENTER();
    if (count == 0)
        return cudaSuccess;
    char *to = device_view(dst, count, "an asynchronous copy's destination");
    const char *from = device_view(src, count, "an asynchronous copy's source");
    enum cudaMemcpyKind actual =
        from == src ? (to == dst ? cudaMemcpyHostToHost : cudaMemcpyHostToDevice)
                    : (to == dst ? cudaMemcpyDeviceToHost : cudaMemcpyDeviceToDevice);
    REQUIRE(kind == actual || kind == cudaMemcpyDefault, "a copy's direction is misstated");
    REQUIRE(!overlap(dst, count, src, count), "a copy's two sides overlap");
    return queue_copy((Copy){to, from, count, 0}, stream);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    ENTER();
    if (count == 0)
        return cudaSuccess;
    return queue_copy((Copy){device_view(devPtr, count, "a fill"), NULL, count, value}, stream);
}
