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

// The span's columns are pairs, and the two tables begin at `first_pair`. The backward op is the
// same rotation the other way round.
INLINE void rope_head(Span span, int64_t head, Row cosines, Row sines, int64_t first_pair) {
    Row x = head_of(span, span.launch->inputs[0], head);
    Row y = head_of(span, span.launch->outputs[0], head);
    int64_t pairs = span.launch->attributes.head_size / 2;
    bool rotates = !is_value_head(span, head);
    float direction = span.launch->kind == OP_ROPE ? 1 : -1;
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        Vector a = load(row_part(x, 0, pairs), i), b = load(row_part(x, pairs, pairs), i);
        if (rotates) {
            Vector cosine = load(cosines, i - first_pair);
            Vector sine = load(sines, i - first_pair) * direction;
            Vector turned = a * cosine - b * sine;
            b = b * cosine + a * sine;
            a = turned;
        }
        store(row_part(y, 0, pairs), i, a);
        store(row_part(y, pairs, pairs), i, b);
    }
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
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES)
        store(y, i, load(x, i) * rstd * load(weight, i));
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
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES)
        store(dx, i, (load(dy, i) * load(weight, i) - load(x, i) * rstd * mean) * rstd);
}
