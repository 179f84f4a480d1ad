// The pretend machine's GPUs and driver, and the runtime's errors.
#include "internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

HarnessCounts harness_counts;
bool in_host_function, host_has_waited;
_Thread_local int current_gpu;

void harness_violation(const char *format, ...) {
    char rule[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rule, sizeof rule, format, arguments);
    va_end(arguments);
    fprintf(stderr, "CUDA harness: %s\n", rule);
    _exit(HARNESS_VIOLATION);
}

int64_t setting(const char *name, int64_t otherwise) {
    const char *text = getenv(name);
    return text ? strtoll(text, NULL, 10) : otherwise;
}

void *zeros(size_t bytes) {
    void *memory = calloc(1, bytes + 1);
    REQUIRE(memory, "the host is out of memory");
    return memory;
}

// One thread at a time uses the harness. Another takes over by counting, examining or choosing
// GPUs.
static _Thread_local char this_thread;
static const char *user;

void enter(const char *function) {
    user = user ? user : &this_thread;
    REQUIRE(user == &this_thread, "%s on a thread that has chosen no GPU", function);
    REQUIRE(!in_host_function, "%s inside a host function", function);
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    *driverVersion = (int)setting("HARNESS_DRIVER", CUDART_VERSION);
    return cudaSuccess;
}

// A driver serves every runtime of its major version.
cudaError_t cudaGetDeviceCount(int *count) {
    user = &this_thread;
    ENTER();
    if (setting("HARNESS_DRIVER", CUDART_VERSION) / 1000 < CUDART_VERSION / 1000)
        return cudaErrorInsufficientDriver;
    *count = (int)setting("HARNESS_GPUS", 2);
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

static cudaError_t find_gpu(int device) {
    int count;
    cudaError_t result = cudaGetDeviceCount(&count);
    return result ? result : device >= 0 && device < count ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaSetDevice(int device) {
    cudaError_t result = find_gpu(device);
    current_gpu = result ? current_gpu : device;
    return result;
}

// Few multiprocessors, so that grids sized by their number must loop even over small inputs.
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    int capability = (int)setting("HARNESS_CAPABILITY", 90);
    *prop = (struct cudaDeviceProp){
        .name = "Pretend GPU",
        .uuid = {{'G', (char)device}},
        .totalGlobalMem = (size_t)(setting("HARNESS_MEMORY_MIB", 4096) * MIB),
        .major = capability / 10,
        .minor = capability % 10,
        .multiProcessorCount = 2,
    };
    return find_gpu(device);
}

// No failure lingers: a launch either succeeds or is a violation.
cudaError_t cudaGetLastError(void) {
    ENTER();
    return cudaSuccess;
}

const char *cudaGetErrorName(cudaError_t error) {
    return error == cudaErrorMemoryAllocation     ? "cudaErrorMemoryAllocation"
           : error == cudaErrorInsufficientDriver ? "cudaErrorInsufficientDriver"
           : error == cudaErrorNoDevice           ? "cudaErrorNoDevice"
                                                  : "cudaErrorUnknown";
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "a pretend failure";
}
