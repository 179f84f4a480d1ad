// Loads the cuDNN module from the folder of the module that holds this code.
#include "device/cuda/fused_attention.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const char MODULE[] = "libshardline_cudnn.so";

// The module is never unloaded, since cuDNN's libraries run code at exit.
static Status load(FusedKernel **kernel, Error *error) {
    Dl_info self;
    if (!dladdr(MODULE, &self))
        return FAIL(error, STATUS_FAILED, "cannot find the CUDA module's folder");
    const char *slash = strrchr(self.dli_fname, '/');
    int folder = slash ? (int)(slash + 1 - self.dli_fname) : 0;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", folder, self.dli_fname, MODULE);
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *symbol = module ? dlsym(module, FUSED_KERNEL_ENTRY) : NULL;
    if (!symbol)
        return FAIL(error, STATUS_FAILED, "%s", dlerror());
    FusedKernelEntry *entry = NULL;
    memcpy((void *)&entry, (const void *)&symbol, sizeof entry);
    return entry(kernel, error);
}

Status fused_attention_open(const GpuSetup *setup, FusedAttention **fused, Error *error) {
    *fused = NULL;
    const char *choice = getenv("SHARDLINE_CUDNN");
    if (choice && strcmp(choice, "off") == 0)
        return STATUS_OK;
    FusedKernel *kernel = NULL;
    bool loaded = load(&kernel, error) == STATUS_OK;
    return fused_attention_create(loaded ? kernel : NULL, setup, fused, error);
}
