// The bodies of the ops on query and key heads. Each works on a span of one head's columns. A
// device's kernel supplies what it shares among threads in its own way: a token's sines and
// cosines, or the sums over a head. Like all bodies, they need the definitions that span.h lists.
#pragma once

#include "device/ops/cast.h"

// Heads are numbered through the queries, the keys and the values.
INLINE Row head_of(Span span, const void *qkv, int64_t head) {
    int64_t size = span.launch->attributes.head_size;
    Row row = row_of(qkv, span.type, op_qkv_width(&span.launch->attributes), span.token);
    return row_part(row, head * size, size);
}

INLINE bool is_value_head(Span span, int64_t head) {
    return head >= span.launch->attributes.heads + span.launch->attributes.kv_heads;
}

// What all of a token's heads turn by. The two tables begin at `first_pair`.
typedef struct {
    Row cosines, sines;
    int64_t first_pair;
    float query_factor;
} Rotation;

// The span's columns are pairs. The backward op is the same rotation the other way round.
INLINE void rope_head(Span span, int64_t head, Rotation rotation) {
    const OpAttributes *attributes = &span.launch->attributes;
    int64_t pairs = op_rope_pairs(attributes);
    bool rotates = !is_value_head(span, head), interleaved = attributes->rope.interleaved;
    int64_t second = interleaved ? 0 : pairs, width = interleaved ? 2 * pairs : pairs;
    Row x = head_of(span, span.launch->inputs[0], head);
    Row y = head_of(span, span.launch->outputs[0], head);
    float factor = head < attributes->heads ? rotation.query_factor : 1;
    float direction = span.launch->kind == OP_ROPE ? factor : -factor;
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        int64_t of_a = interleaved ? 2 * i : i, of_b = interleaved ? of_a + LANES : i;
        Vector a = load(row_part(x, 0, width), of_a), b = load(row_part(x, second, width), of_b);
        if (rotates) {
            Vector cosine = load(rotation.cosines, i - rotation.first_pair) * factor;
            Vector sine = load(rotation.sines, i - rotation.first_pair) * direction;
            if (interleaved)
                unzip(&a, &b);
            Vector turned = a * cosine - b * sine;
            b = b * cosine + a * sine;
            a = turned;
            if (interleaved)
                zip(&a, &b);
        }
        store(row_part(y, 0, width), of_a, a);
        store(row_part(y, second, width), of_b, b);
    }
}

// Copies the elements that RoPE passes over, which are the span's columns.
INLINE void rope_copy_unrotated(Span span, int64_t head) {
    int64_t count = span.launch->attributes.rope.unrotated;
    int64_t first = span.launch->attributes.head_size - count;
    copy_columns(row_part(head_of(span, span.launch->outputs[0], head), first, count),
                 row_part(head_of(span, span.launch->inputs[0], head), first, count), span.columns);
}

// The queries' norm weight is the input at `slot`, and the keys' is the next.
INLINE Row norm_weight_of(Span span, int slot, int64_t head) {
    const OpLaunch *launch = span.launch;
    bool is_query = head < launch->attributes.heads;
    return row_of(is_query ? launch->inputs[slot] : launch->inputs[slot + 1], span.type,
                  launch->attributes.head_size, 0);
}

// `rstd` is the reciprocal of the head's root mean square. Values are only copied.
INLINE void qk_norm_head(Span span, int64_t head, float rstd) {
    Row x = head_of(span, span.launch->inputs[0], head), weight = norm_weight_of(span, 1, head);
    Row y = head_of(span, span.launch->outputs[0], head);
    if (is_value_head(span, head)) {
        copy_columns(y, x, span.columns);
        return;
    }
    float offset = op_weight_offset(&span.launch->attributes, weight.data);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES)
        store(y, i, load(x, i) * rstd * (load(weight, i) + offset));
}

// This makes dx alone. `mean` is the head's mean of dy·weight·x·rstd.
INLINE void qk_norm_backward_head(Span span, int64_t head, float rstd, float mean) {
    Row dy = head_of(span, span.launch->inputs[0], head);
    Row x = head_of(span, span.launch->inputs[1], head), weight = norm_weight_of(span, 2, head);
    Row dx = head_of(span, span.launch->outputs[0], head);
    if (is_value_head(span, head)) {
        copy_columns(dx, dy, span.columns);
        return;
    }
    float offset = op_weight_offset(&span.launch->attributes, weight.data);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES)
        store(dx, i, (load(dy, i) * (load(weight, i) + offset) - load(x, i) * rstd * mean) * rstd);
}
