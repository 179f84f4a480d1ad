// Finds the pairs among a micro-batch's slots. A pair is a chosen example, whose slots have the
// weight 1, and right after it a rejected one, whose slots have -1.
#pragma once

#include "base/portable.h"
#include "graph/step.h"

#include <stdbool.h>

// The slots fall into runs, each of which is a pair or one slot of padding.
HOST_DEVICE static inline bool pair_begins(const Slot *slots, int64_t at) {
    return at == 0 || (slots[at].position == 0 && slots[at].weight >= 0);
}

typedef struct {
    int64_t end;  // of its slots
    bool is_real; // it has a target, unlike padding
    float margin; // the sum of the chosen targets' values, less that of the rejected ones'
} Pair;

// Reads the run that begins at `first`, given a value for each of `count` slots.
HOST_DEVICE static inline Pair pair_at(const Slot *slots, const float *values, int64_t count,
                                       int64_t first) {
    Pair pair = {first, false, 0};
    double margin = 0;
    do {
        if (slots[pair.end].target != NO_TARGET) {
            margin += (double)slots[pair.end].weight * values[pair.end];
            pair.is_real = true;
        }
    } while (++pair.end < count && !pair_begins(slots, pair.end));
    pair.margin = (float)margin;
    return pair;
}
