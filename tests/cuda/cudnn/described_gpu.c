// Answers, through the linker's --wrap, the calls by which cuDNN's frontend would learn of a real
// GPU. The module gets no handle, and each query of cuDNN's heuristics gets the description.
#include "described_gpu.h"

#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <stdio.h>

// The SXM forms with 80 GB.
static const struct {
    const char *name;
    int major, multiprocessors, shared_kib, cache_mib, clock_mhz, memory_clock_mhz;
} gpus[] = {
    [DESCRIBED_H100] = {"NVIDIA H100", 9, 132, 227, 50, 1980, 2619},
    [DESCRIBED_A100] = {"NVIDIA A100", 8, 108, 163, 40, 1410, 1593},
};

static DescribedGpu chosen;
static cudnnBackendDescriptor_t description;

bool describe_gpu(DescribedGpu gpu) {
    chosen = gpu;
    char json[1024];
    int length = snprintf(
        json, sizeof json,
        "{\"deviceName\": \"%s\", \"deviceVer\": %d, \"driverVer\": %d, \"isTccDriver\": 0,"
        " \"cudaDeviceId\": 0, \"pciDeviceId\": 0, \"supportCoopLaunch\": 1,"
        " \"multiProcessorCount\": %d, \"maxSharedMemoryPerBlockOptin\": %d,"
        " \"maxSharedMemoryPerBlock\": 49152, \"reservedSharedMemoryPerBlock\": 1024,"
        " \"l2CacheSize\": %d, \"totalGlobalMem\": %lld,"
        " \"smClockRateKHz\": %d, \"memClockRateKHz\": %d,"
        " \"warpSize\": 32, \"maxThreadsPerBlock\": 1024, \"maxThreadsPerSM\": 2048,"
        " \"maxCtasPerSM\": 32, \"regsPerBlock\": 65536, \"maxRegistersPerSM\": 65536,"
        " \"maxBlockSize\": [1024, 1024, 64], \"maxGridSize\": [2147483647, 65535, 65535]}",
        gpus[gpu].name, 100 * gpus[gpu].major, CUDART_VERSION, gpus[gpu].multiprocessors,
        gpus[gpu].shared_kib << 10, gpus[gpu].cache_mib << 20, 80LL << 30,
        1000 * gpus[gpu].clock_mhz, 1000 * gpus[gpu].memory_clock_mhz);
    if (description)
        cudnnBackendDestroyDescriptor(description);
    // cuDNN reads up to the NUL, which must be counted.
    return !cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &description) &&
           !cudnnBackendSetAttribute(description, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                     CUDNN_TYPE_CHAR, length + 1, json) &&
           !cudnnBackendFinalize(description);
}

// The headers of CUDA 12 give one function another name, which this follows.
#define NAME_OF(function) #function
#define LINKED_AS(prefix, function) __asm__(prefix NAME_OF(function))

__typeof__(cudaGetDevice) get_device LINKED_AS("__wrap_", cudaGetDevice);
__typeof__(cudaGetDeviceProperties) get_properties LINKED_AS("__wrap_", cudaGetDeviceProperties);
__typeof__(cudnnCreate) create_handle LINKED_AS("__wrap_", cudnnCreate);
__typeof__(cudnnDestroy) destroy_handle LINKED_AS("__wrap_", cudnnDestroy);
__typeof__(cudnnBackendCreateDescriptor) create_descriptor LINKED_AS("__wrap_",
                                                                     cudnnBackendCreateDescriptor);
__typeof__(cudnnBackendCreateDescriptor) really_create LINKED_AS("__real_",
                                                                 cudnnBackendCreateDescriptor);

cudaError_t get_device(int *device) {
    *device = 0;
    return cudaSuccess;
}

cudaError_t get_properties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){.major = gpus[chosen].major};
    return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

cudnnStatus_t create_handle(cudnnHandle_t *handle) {
    *handle = NULL;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t destroy_handle(cudnnHandle_t handle) {
    return handle ? CUDNN_STATUS_BAD_PARAM : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t create_descriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *made) {
    cudnnStatus_t status = really_create(type, made);
    if (status != CUDNN_STATUS_SUCCESS || type != CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
        return status;
    return cudnnBackendSetAttribute(*made, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP,
                                    CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, (const void *)&description);
}
