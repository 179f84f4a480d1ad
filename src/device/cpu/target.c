// The CPU as the planner sees it. The rates are those of a server core of about 2020.
#include "device/cpu/cpu.h"
#include "device/cpu/workspace.h"

static int64_t workspace_bytes(const Target *target, OpKind kind, const OpAttributes *attributes,
                               DataType type, int64_t rows, int64_t length) {
    Workspace sizes = workspace_of(kind, attributes, type, rows, length);
    return sizes.shared_bytes + target->threads * sizes.scratch_bytes;
}

static int64_t team_iteration_bytes(const Target *target, int64_t rows, int64_t columns,
                                    DataType type) {
    Workspace sizes = workspace_of_iteration(rows, columns, type);
    return sizes.shared_bytes + target->threads * sizes.scratch_bytes;
}

// For each of a matmul's rows and columns, up to these counts, oneDNN packs a block of the depth.
enum { PACKED_ROWS = 384, PACKED_COLUMNS = 10000, PACKED_DEPTH_BYTES = 1536 };

// In 16 bits, a thread hands the library a panel at a time.
static int64_t packed_bytes(int32_t threads, DataType type, int64_t rows, int64_t columns) {
    int32_t height = grid_height(rows, columns, threads);
    int64_t lines = size_min(divide_up(rows, height), PACKED_ROWS) +
                    size_min(divide_up(columns, threads / height),
                             type == TYPE_FP32 ? PACKED_COLUMNS : PANEL_COLUMNS);
    return threads * lines * PACKED_DEPTH_BYTES;
}

// The most bytes that are packed for any of a layer's three matmuls.
static int64_t packed_by_layer(int32_t threads, DataType type, int64_t tokens, int64_t width,
                               int64_t out_width) {
    return size_max(size_max(packed_bytes(threads, type, tokens, out_width),
                             packed_bytes(threads, type, tokens, width)),
                    size_max(packed_bytes(threads, type, width, out_width),
                             packed_bytes(threads, type, out_width, width)));
}

static int64_t library_bytes(const Target *target, OpKind kind, const OpAttributes *attributes,
                             DataType type, int64_t tokens) {
    int64_t packed = 0;
    if (kind == OP_LINEAR && attributes->experts) // each thread may have an expert to itself
        packed = target->threads *
                 packed_by_layer(1, type, tokens, attributes->width, attributes->out_width);
    else if (kind == OP_LINEAR)
        packed = packed_by_layer(target->threads, type, tokens, attributes->width,
                                 attributes->out_width);
    else if (kind == OP_HEAD_LOGITS && op_logit_rows(attributes) > FEW_ROWS)
        packed =
            packed_bytes(target->threads, type, op_logit_rows(attributes), attributes->vocabulary);
    else if (op_is_chunked_head(kind))
        packed = packed_by_layer(target->threads, type, head_chunk_tokens(attributes, tokens),
                                 attributes->width, attributes->vocabulary);
    // Each thread has a stack and a heap. In fp32 its packed blocks have many sizes, and leave
    // gaps.
    int64_t gaps = type == TYPE_FP32 ? size_min(2 * packed, 6 * MIB * target->threads) : 0;
    int64_t bytes = target->threads * MIB + packed + gaps;
    return size_max(0, bytes - 16 * MIB); // overhead_bytes has room for that much
}

Target cpu_target(int32_t threads) {
    double flops = 85e9 * threads;
    return (Target){
        .threads = threads,
        .overhead_bytes = 64 * MIB,
        .slice_elements = 4 * MIB,
        .workspace_bytes = workspace_bytes,
        .iteration_bytes = team_iteration_bytes,
        .library_bytes = library_bytes,
        .all_reduce_gathers_fp32 = true,
        .flops_per_second = {[TYPE_FP32] = flops, [TYPE_BF16] = flops, [TYPE_FP16] = flops},
        .memory_bytes_per_second = 15e9 * (double)size_min(threads, 6), // a few cores fill the bus
        .link_bytes_per_second = 4e9,
        .offload_bytes_per_second = 2e9,
        .instruction_seconds = 2e-6,
        .collective_seconds = 50e-6,
        .overlap = 0, // the other streams take their time from the same cores
    };
}
