// A driver that takes the kernels that cuDNN compiles, and refuses all else.
#include <cuda.h>

CUresult refuse(void);

CUresult refuse(void) {
    return CUDA_ERROR_STUB_LIBRARY;
}

static char handle;

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jitOptions,
                           void **jitOptionsValues, unsigned int numJitOptions,
                           CUlibraryOption *libraryOptions, void **libraryOptionValues,
                           unsigned int numLibraryOptions) {
    (void)jitOptions, (void)jitOptionsValues, (void)numJitOptions;
    (void)libraryOptions, (void)libraryOptionValues, (void)numLibraryOptions;
    *library = (CUlibrary)&handle;
    return code ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLibraryGetKernel(CUkernel *pKernel, CUlibrary library, const char *name) {
    (void)name;
    *pKernel = (CUkernel)library;
    return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary library) {
    (void)library;
    return CUDA_SUCCESS;
}
