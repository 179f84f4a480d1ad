// The CUDA module's entry: finds GPUs, and puts a device together.
#include "device/cuda/gpu.h"

#include <stdio.h>
#include <stdlib.h>

enum { OLDEST_ARCHITECTURE = 80 };

static Status count_gpus(int32_t *count, Error *error) {
    int found = 0;
    cudaError_t result = cudaGetDeviceCount(&found);
    *count = found;
    if (result == cudaSuccess && found > 0)
        return STATUS_OK;
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (result == cudaErrorStubLibrary || (result == cudaErrorInsufficientDriver && driver == 0))
        return FAIL(error, STATUS_BAD_INPUT,
                    "the NVIDIA driver is missing: libcuda.so.1 is not installed, or is only the "
                    "toolkit's stub; install a driver for CUDA %d",
                    CUDART_VERSION / 1000);
    if (result == cudaErrorInsufficientDriver)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the NVIDIA driver is too old: it runs CUDA %d.%d, and the module was built "
                    "with CUDA %d; update the driver, or build with an older toolkit",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (result == cudaSuccess || result == cudaErrorNoDevice)
        return FAIL(error, STATUS_BAD_INPUT,
                    "a GPU is missing: the NVIDIA driver shows this process none; check nvidia-smi "
                    "and CUDA_VISIBLE_DEVICES");
    return cuda_status(result, "start the NVIDIA driver", error);
}

static Status read_properties(int32_t index, struct cudaDeviceProp *properties, Error *error) {
    TRY(cuda_status(cudaGetDeviceProperties(properties, index), "examine the GPU", error));
    if (properties->major * 10 + properties->minor >= OLDEST_ARCHITECTURE)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "GPU %d, %s, is too old: it has compute capability %d.%d, and 8.0 is the least; "
                "choose another with CUDA_VISIBLE_DEVICES",
                index, properties->name, properties->major, properties->minor);
}

static Status describe_gpu(int32_t index, GpuFacts *facts, Error *error) {
    struct cudaDeviceProp properties;
    TRY(read_properties(index, &properties, error));
    *facts = (GpuFacts){.memory_bytes = (int64_t)properties.totalGlobalMem};
    snprintf(facts->name, sizeof facts->name, "%s", properties.name);
    memcpy(facts->identity, properties.uuid.bytes, sizeof facts->identity);
    return STATUS_OK;
}

static Status measure_free(int32_t index, int64_t *bytes, Error *error) {
    size_t unused = 0, total = 0;
    TRY(cuda_status(cudaSetDevice(index), "start using the GPU", error));
    TRY(cuda_status(cudaMemGetInfo(&unused, &total), "measure the GPU's free memory", error));
    *bytes = (int64_t)unused;
    return STATUS_OK;
}

static void destroy(Device *device) {
    Gpu *gpu = gpu_select(device);
    Error ignored;
    if (device->finish)
        device->finish(device, &ignored);
    if (gpu->stuck)
        return;
    gpu_close_nccl(gpu);
    gpu_close_ops(gpu);
    gpu_close_memory(gpu);
    gpu_close_streams(gpu);
    pool_free(&gpu->pool);
    free(gpu);
}

static Status open_gpu(Gpu *gpu, const GpuSetup *setup, Error *error) {
    struct cudaDeviceProp properties;
    TRY(read_properties(setup->index, &properties, error));
    TRY(cuda_status(cudaSetDevice(setup->index), "start using the GPU", error));
    TRY(gpu_open_streams(gpu, error));
    TRY(gpu_open_memory(gpu, error));
    return gpu_open_ops(gpu, setup, error);
}

static Status create_device(const GpuSetup *setup, Device **device, Error *error) {
    Gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return FAIL_NO_MEMORY(error);
    gpu->device.destroy = destroy;
    gpu->index = setup->index;
    gpu->timeout_seconds = setup->timeout_seconds;
    Status status = open_gpu(gpu, setup, error);
    if (status == STATUS_OK)
        *device = &gpu->device;
    else
        destroy(&gpu->device);
    return status;
}

const CudaModule *shardline_cuda_module(void) {
    static const CudaModule module = {.abi = CUDA_MODULE_ABI,
                                      .version = SHARDLINE_VERSION,
                                      .count_gpus = count_gpus,
                                      .describe_gpu = describe_gpu,
                                      .measure_free = measure_free,
                                      .create_device = create_device,
                                      .nccl = &gpu_nccl_functions};
    return &module;
}
