// Short ways to write the cases of the op tests, whose state is a Rigs.
#pragma once

#include "support/op_check.h"
#include "support/rigs.h"

// A forward op, then the backward ops of its rule.
static inline void check_both_ways(void **state, OpCase op, uint32_t variants) {
    Rigs *all = *state;
    const BackwardRule *rules = op_describe(op.kind)->backward;
    for (int rule = -1; rule < OP_MAX_BACKWARD; rule++) {
        if (rule >= 0 && rules[rule].output_count == 0)
            continue;
        op.kind = rule < 0 ? op.kind : rules[rule].kind;
        for (op.variant = 0; op.variant < variants; op.variant++)
            check_op(all->rigs, all->count, op);
    }
}

static inline OpCase packed(OpKind kind, int32_t rows, int32_t length, OpAttributes attributes) {
    return (OpCase){kind, attributes, rows, length, .layout = LAYOUT_PACKED};
}

static inline OpCase whole(OpKind kind, int32_t rows, int32_t length, OpAttributes attributes) {
    return (OpCase){kind, attributes, rows, length, .layout = LAYOUT_WHOLE};
}

static inline OpCase continued(OpKind kind, int32_t sequences, int32_t length,
                               OpAttributes attributes) {
    attributes.sequences = sequences;
    return (OpCase){kind, attributes, 1, length, .layout = LAYOUT_CONTINUED};
}
