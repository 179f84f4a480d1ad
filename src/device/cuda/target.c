// A GPU as the planner sees it. The rates are round guesses from an A100's data sheet, not
// measurements. Only their ratios matter to the planner's choices.
#include "device/cuda/target.h"

#include "device/cuda/fused_workspace.h"
#include "device/cuda/scratch.h"
#include "device/ops/orthogonalise.h"

static int64_t workspace_bytes(OpKind kind, const OpAttributes *attributes, DataType type,
                               int64_t rows, int64_t length, bool deterministic) {
    int64_t bytes = cuda_scratch_bytes(kind, attributes, type, rows, length);
    if (kind != OP_ATTENTION && kind != OP_ATTENTION_BACKWARD)
        return bytes;
    return size_max(bytes, fused_attention_workspace_bytes(kind, attributes, type, rows, length,
                                                           deterministic));
}

static int64_t deterministic_bytes(const Target *target, OpKind kind,
                                   const OpAttributes *attributes, DataType type, int64_t rows,
                                   int64_t length) {
    (void)target;
    return workspace_bytes(kind, attributes, type, rows, length, true);
}

static int64_t nondeterministic_bytes(const Target *target, OpKind kind,
                                      const OpAttributes *attributes, DataType type, int64_t rows,
                                      int64_t length) {
    (void)target;
    return workspace_bytes(kind, attributes, type, rows, length, false);
}

static int64_t gpu_iteration_bytes(const Target *target, int64_t rows, int64_t columns,
                                   DataType type) {
    (void)target;
    return iteration_bytes(rows, columns, type);
}

Target cuda_target(bool deterministic) {
    return (Target){
        .threads = 1,
        // The GiB is for the context, the libraries' kernels and NCCL's buffers.
        .overhead_bytes = GIB + CUDA_MATMUL_WORKSPACE_BYTES,
        .slice_elements = 16 * MIB,
        .collective_scratch_bytes = 32 * MIB,
        .workspace_bytes = deterministic ? deterministic_bytes : nondeterministic_bytes,
        .iteration_bytes = gpu_iteration_bytes,
        .flops_per_second = {[TYPE_FP32] = 17e12, [TYPE_BF16] = 220e12, [TYPE_FP16] = 220e12},
        .memory_bytes_per_second = 1.6e12,
        .link_bytes_per_second = 100e9,
        .offload_bytes_per_second = 20e9,
        .instruction_seconds = 5e-6,
        .collective_seconds = 30e-6,
        .overlap = 0.9,
    };
}
