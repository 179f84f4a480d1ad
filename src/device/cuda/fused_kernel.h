// A library's fused causal attention for 16-bit types, as a table of functions. The cuDNN module
// exports one. This header is read as C and as C++.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "base/error.h"
#include "base/floats.h"

#include <stdbool.h>
#include <stdint.h>

// Every row is one example. Strides count elements from one token to the next.
typedef struct {
    DataType type;
    int32_t rows, length;
    int32_t heads, kv_heads, head_size;
    int32_t window; // below `length`; 0 for none
    float scale, dropout;
    bool deterministic;   // the backward pass must repeat to the bit
    int64_t query_stride; // of queries and their gradients
    int64_t kv_stride;    // of keys, values and their gradients
    int64_t y_stride;     // of y and dy
} FusedShape;

// In device memory, aligned to 16 bytes. The forward pass writes y and log_sums, and has no
// gradients; the backward pass reads them.
typedef struct {
    const void *queries, *keys, *values;
    void *y;
    float *log_sums; // [rows, heads, length]
    const void *dy;
    void *dqueries, *dkeys, *dvalues;
    const int64_t *seed, *offset; // with dropout: the same pair gives the same mask
    void *workspace;
} FusedOperands;

typedef enum { FUSED_FORWARD, FUSED_BACKWARD, FUSED_DIRECTION_COUNT } FusedDirection;

// Both directions, built for one shape.
typedef struct {
    void *graphs; // owned by the kernel
    int64_t workspace_bytes[FUSED_DIRECTION_COUNT];
} FusedPlan;

typedef struct FusedKernel FusedKernel;
struct FusedKernel {
    void (*destroy)(FusedKernel *kernel);
    Status (*prepare)(FusedKernel *kernel, const FusedShape *shape, FusedPlan *plan, Error *error);
    Status (*queue)(FusedKernel *kernel, const FusedPlan *plan, FusedDirection direction,
                    const FusedOperands *operands, void *stream, Error *error);
};

// The module's one export. Its name holds the version of this interface.
#define FUSED_KERNEL_ENTRY "shardline_fused_kernel_3"
typedef Status FusedKernelEntry(FusedKernel **kernel, Error *error);

#ifdef __cplusplus
}
#endif
