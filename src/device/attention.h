// Finds the operands of attention and of its backward op. Kernels see queries, keys and values as
// three matrices with strides, whether they are three tensors or the columns of one.
#pragma once

#include "device/device.h"

typedef enum { PART_QUERIES, PART_KEYS, PART_VALUES, PART_COUNT } AttentionPart;

// A matrix with a row for each token, in the launch's type. Its heads lie side by side.
typedef struct {
    char *data;
    int64_t stride; // elements from one token to the next
} HeadMatrix;

// The forward op writes y and log_sums, and its gradients are NULL. The backward op reads them.
typedef struct {
    HeadMatrix parts[PART_COUNT], gradients[PART_COUNT];
    HeadMatrix y, dy;
    float *log_sums;
    const void *sinks; // or NULL
} AttentionOperands;

static inline int64_t attention_part_heads(const OpAttributes *attributes, int32_t part) {
    return part == PART_QUERIES ? attributes->heads : attributes->kv_heads;
}

static inline int64_t attention_part_stride(const OpAttributes *attributes, int32_t part) {
    return attributes->separate_qkv ? attention_part_heads(attributes, part) * attributes->head_size
                                    : op_qkv_width(attributes);
}

// The cache is [sequences, keys or values, kv_heads, positions, head_size]. This gives the element
// at which one head's keys or values begin.
HOST_DEVICE static inline int64_t cache_offset(const OpAttributes *attributes, int64_t sequence,
                                               AttentionPart part, int64_t kv_head) {
    int64_t matrix = (2 * sequence + (part == PART_VALUES)) * attributes->kv_heads + kv_head;
    return matrix * attributes->positions * attributes->head_size;
}

// Gives the first position that a query sees.
HOST_DEVICE static inline int64_t first_visible_key(const OpAttributes *attributes,
                                                    int64_t position) {
    return attributes->window && position >= attributes->window ? position - attributes->window + 1
                                                                : 0;
}

static inline AttentionOperands attention_operands(const OpLaunch *launch) {
    const OpAttributes *attributes = &launch->attributes;
    bool backward = launch->kind == OP_ATTENTION_BACKWARD;
    int64_t y_stride = (int64_t)attributes->heads * attributes->head_size;
    AttentionOperands operands = {
        .parts = {{NULL, 0}},
        .gradients = {{NULL, 0}},
        .y = {(char *)(backward ? launch->inputs[4] : launch->outputs[0]), y_stride},
        .dy = {(char *)(backward ? launch->inputs[0] : NULL), y_stride},
        .log_sums = (float *)(backward ? launch->inputs[5] : launch->outputs[1]),
        .sinks = launch->inputs[backward ? 6 : 3]};
    if (launch->kind == OP_CACHED_ATTENTION)
        operands.log_sums = NULL;
    int64_t skipped = 0; // the bytes of a fused row that lie before the part
    for (int32_t part = 0; part < PART_COUNT; part++) {
        int32_t slot = attributes->separate_qkv ? part : 0;
        int64_t stride = attention_part_stride(attributes, part);
        operands.parts[part] =
            (HeadMatrix){(char *)launch->inputs[backward + slot] + skipped, stride};
        if (backward)
            operands.gradients[part] =
                (HeadMatrix){(char *)launch->outputs[slot] + skipped, stride};
        if (!attributes->separate_qkv)
            skipped += attention_part_heads(attributes, part) * attributes->head_size *
                       type_size(launch->type);
    }
    return operands;
}
