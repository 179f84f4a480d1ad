// The cuDNN module that the CUDA module finds under the harness.
#include "stand_in_kernel.h"

#include <stdlib.h>

__attribute__((visibility("default"))) FusedKernelEntry shardline_fused_kernel_3;

static void destroy(FusedKernel *kernel) {
    free(kernel);
}

Status shardline_fused_kernel_3(FusedKernel **kernel, Error *error) {
    StandIn *stand_in = malloc(sizeof *stand_in);
    if (!stand_in)
        return FAIL_NO_MEMORY(error);
    *stand_in = stand_in_kernel();
    stand_in->kernel.destroy = destroy;
    *kernel = &stand_in->kernel;
    return STATUS_OK;
}
