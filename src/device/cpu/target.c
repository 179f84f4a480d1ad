// The CPU as the planner sees it. The rates are those of a server core of about 2020.
#include "device/cpu/cpu.h"
#include "device/cpu/workspace.h"

static int64_t workspace_bytes(const Target *target, OpKind kind, const OpAttributes *attributes,
                               DataType type, int64_t rows, int64_t length) {
    Workspace sizes = workspace_of(kind, attributes, type, rows, length);
    return sizes.shared_bytes + target->threads * sizes.scratch_bytes;
}

Target cpu_target(int32_t threads) {
    double flops = 85e9 * threads;
    return (Target){
        .name = "cpu",
        .threads = threads,
        .overhead_bytes = 64 * MIB,
        .slice_elements = 4 * MIB,
        .workspace_bytes = workspace_bytes,
        .flops_per_second = {[TYPE_FP32] = flops, [TYPE_BF16] = flops, [TYPE_FP16] = flops},
        .memory_bytes_per_second = 15e9 * (double)size_min(threads, 6), // a few cores fill the bus
        .link_bytes_per_second = 4e9,
        .offload_bytes_per_second = 2e9,
        .instruction_seconds = 2e-6,
        .collective_seconds = 50e-6,
        .overlap = 0, // the other streams take their time from the same cores
    };
}
