// All that the planner knows of a device: a plain description, available without the hardware.
#pragma once

#include "graph/op.h"

// Each stream runs its work in order. Only waits order one stream against another.
typedef enum { STREAM_COMPUTE, STREAM_COMMUNICATE, STREAM_COPY, STREAM_COUNT } Stream;

enum { BUFFER_ALIGNMENT = 256 }; // bytes; holds for every tensor and workspace

typedef struct Target Target;
struct Target {
    int32_t threads;
    int64_t overhead_bytes; // a rank's memory outside the arena: code, libraries, file buffers
    int64_t slice_elements; // least offloaded state to update at a time; a multiple of 128
    int64_t collective_scratch_bytes; // what collectives can use; plans give at least 4 MiB

    // Gives the scratch memory for one op, enough for any micro-batch of at most this many rows and
    // this length.
    int64_t (*workspace_bytes)(const Target *target, OpKind kind, const OpAttributes *attributes,
                               DataType type, int64_t rows, int64_t length);
    // Gives the scratch memory for Muon's iteration on one matrix.
    int64_t (*iteration_bytes)(const Target *target, int64_t rows, int64_t columns, DataType type);
    // Gives what libraries allocate for one op and its gradients, outside the arena. It stays with
    // the process, so the most of any op adds to the overhead. The function may be NULL.
    int64_t (*library_bytes)(const Target *target, OpKind kind, const OpAttributes *attributes,
                             DataType type, int64_t tokens);
    bool all_reduce_gathers_fp32; // the all-gather half sends fp32, whatever the reduce dtype

    // The cost model uses these typical speeds. They are constants, so that planning is repeatable.
    double flops_per_second[3]; // by DataType
    double memory_bytes_per_second;
    double link_bytes_per_second;    // between ranks
    double offload_bytes_per_second; // to and from host memory or files
    double instruction_seconds;      // least cost of a kernel
    double collective_seconds;       // least cost of a collective
    double overlap; // the fraction of communication and copying that can hide behind computation
};
