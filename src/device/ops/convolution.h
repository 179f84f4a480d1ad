// The bodies of the causal convolution. A device takes the same columns through a run of tokens,
// and keeps their taps meanwhile. Like all bodies, they need the definitions that span.h lists.
//
// A GPU keeps the taps in registers only if their indices are constants. So loops over taps have a
// fixed length whatever the window, and loops over columns count from 0.
#pragma once

#include "device/ops/light.h"

#ifdef __CUDACC__
#define UNROLL_TAPS _Pragma("unroll")
#else
#define UNROLL_TAPS _Pragma("GCC unroll 8")
#endif

// A vector of columns has `window` taps. Tap `back` is for the input so many tokens earlier.
typedef struct {
    Vector weight, dweight;
    Vector dx; // what later tokens have given to that input's gradient
} Tap;

INLINE int64_t filter_index(int64_t column, int window, int back) {
    return column * window + window - 1 - back;
}

INLINE Row state_row(Span span, int window, int back) {
    const OpLaunch *launch = span.launch;
    int64_t index = (int64_t)launch->slots[span.token].example * window + window - 1 - back;
    return row_of(launch->outputs[1], TYPE_FP32, launch->attributes.width, index);
}

// The input `back` tokens earlier, which is absent before the example's start.
INLINE Row earlier_input(Span span, int window, int back, bool generates) {
    const OpLaunch *launch = span.launch;
    const Slot *slot = launch->slots + span.token;
    bool exists = back < window && back <= slot->position;
    if (generates && exists) {
        int here = 0; // earlier slots of the same sequence
        while (here < back && here < span.token && slot[-here - 1].example == slot->example)
            here++;
        if (here < back)
            return state_row(span, window, back - here - 1);
    }
    return row_of(exists ? launch->inputs[0] : NULL, span.type, launch->attributes.width,
                  span.token - back);
}

INLINE void find_inputs(Row *inputs, Span span, int window, bool generates) {
    UNROLL_TAPS
    for (int back = 0; back < MAX_CONVOLUTION; back++)
        inputs[back] = earlier_input(span, window, back, generates);
}

INLINE Vector filter_inputs(const Row *inputs, int64_t column, const Tap *taps, int window) {
    Vector sum = splat(0);
    UNROLL_TAPS
    for (int back = 0; back < MAX_CONVOLUTION; back++)
        if (back < window)
            sum = multiply_add(taps[back].weight, load(inputs[back], column), sum);
    return sum;
}

// `taps` is [the span's vectors, window].
INLINE void convolve(Span span, const Tap *taps, int window, bool generates) {
    Row inputs[MAX_CONVOLUTION], y = output_row(span, 0, span.launch->attributes.width);
    find_inputs(inputs, span, window, generates);
    int64_t count = span.columns.end - span.columns.begin;
    for (int64_t done = 0; done < count; done += LANES, taps += window) {
        int64_t i = span.columns.begin + done;
        Vector sum = filter_inputs(inputs, i, taps, window);
        store(y, i, sum * sigmoid(sum));
    }
}

// Tokens must come last first. One that is not `owned` belongs to a later run, and only gives its
// terms to the dx of earlier ones.
INLINE void convolve_backward(Span span, Tap *taps, int window, bool owned) {
    int64_t width = span.launch->attributes.width;
    Row inputs[MAX_CONVOLUTION], dy = input_row(span, 2, width), dx = output_row(span, 0, width);
    find_inputs(inputs, span, window, false);
    int64_t count = span.columns.end - span.columns.begin;
    for (int64_t done = 0; done < count; done += LANES, taps += window) {
        int64_t i = span.columns.begin + done;
        Vector gradient = load(dy, i), sum = filter_inputs(inputs, i, taps, window);
        Vector dsum = gradient * derivative(sum, gate_of(sum, ACTIVATION_SILU));
        UNROLL_TAPS
        for (int back = 0; back < MAX_CONVOLUTION; back++) {
            if (back >= window)
                continue;
            Tap *tap = &taps[back];
            if (owned)
                tap->dweight = multiply_add(dsum, load(inputs[back], i), tap->dweight);
            Vector later = back + 1 < window ? tap->dx : splat(0);
            Vector total = inputs[back].data ? multiply_add(dsum, tap->weight, later) : splat(0);
            if (back > 0)
                taps[back - 1].dx = total; // the next token is one nearer to it
            else if (owned)
                store(dx, i, total);
        }
    }
}

// A sequence's last slot renews its state, once no other slot needs the old one. Rows move towards
// the oldest, so that is written first.
INLINE void renew_history(Span span, int window) {
    const Slot *slot = span.launch->slots + span.token;
    if (span.token + 1 < token_count(span.launch) && slot[1].example == slot->example)
        return;
    for (int back = window - 1; back >= 0; back--) {
        Row state = state_row(span, window, back), input = earlier_input(span, window, back, true);
        for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES)
            store(state, i, load(input, i));
    }
}
