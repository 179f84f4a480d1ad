// The CPU's loops over the bodies of the causal convolution. Workers divide the columns, so they
// share neither a filter's gradient nor a sequence's state.
#include "device/cpu/kernels/kernels.h"

#include "device/ops/convolution.h"

enum {
    STRIP = 512,      // columns whose taps stay in the nearest cache through all tokens
    GRAIN = 32,       // columns in a cache line of 16-bit elements
    AHEAD = 4,        // tokens; a strip's rows lie too far apart for the processor to foresee
    USUAL_WINDOW = 4, // gets loops of its own
};

static void load_taps(const OpLaunch *launch, Range strip, Tap *taps) {
    int window = launch->attributes.window;
    Row filters = row_of(launch->inputs[1], launch->type, launch->attributes.width * window, 0);
    for (int64_t i = strip.begin; i < strip.end; i += LANES, taps += window) {
        float weights[LANES * MAX_CONVOLUTION];
        for (int64_t first = 0; first < (int64_t)LANES * window; first += LANES)
            vector_put(weights + first, load(filters, i * window + first));
        for (int back = 0; back < window; back++) {
            taps[back] = (Tap){splat(0), splat(0), splat(0)};
            for (int lane = 0; lane < LANES; lane++)
                taps[back].weight[lane] = weights[filter_index(lane, window, back)];
        }
    }
}

static void store_dfilters(const OpLaunch *launch, Range strip, const Tap *taps) {
    int window = launch->attributes.window;
    float *dfilters = launch->outputs[1];
    for (int64_t i = 0; dfilters && i < range_size(strip); i++) {
        for (int back = 0; back < window; back++) {
            float *total = dfilters + filter_index(strip.begin + i, window, back);
            float sum = taps[i / LANES * window + back].dweight[i % LANES];
            *total = launch->accumulate[1] ? *total + sum : sum;
        }
    }
}

INLINE void prefetch_strip(Span span, const void *matrix, int64_t token) {
    if (token < 0 || token >= token_count(span.launch))
        return;
    Row row = row_of(matrix, span.type, span.launch->attributes.width, token);
    row_prefetch(row_part(row, span.columns.begin, range_size(span.columns)));
}

INLINE void sweep(const OpLaunch *launch, DataType type, int window, Range strip, Tap *taps) {
    const OpLaunch copy = *launch; // no store can change it, so its fields stay in registers
    Span span = {&copy, type, 0, strip};
    if (launch->kind == OP_CONVOLVE_BACKWARD) {
        for (span.token = token_count(launch) - 1; span.token >= 0; span.token--) {
            prefetch_strip(span, launch->inputs[0], span.token - window - AHEAD);
            prefetch_strip(span, launch->inputs[2], span.token - AHEAD);
            prefetch_strip(span, launch->outputs[0], span.token - AHEAD);
            convolve_backward(span, taps, window, true);
        }
    } else if (launch->attributes.sequences > 0) {
        for (; span.token < token_count(launch); span.token++) {
            convolve(span, taps, window, true);
            renew_history(span, window);
        }
    } else {
        for (; span.token < token_count(launch); span.token++) {
            prefetch_strip(span, launch->inputs[0], span.token + AHEAD);
            prefetch_strip(span, launch->outputs[0], span.token + AHEAD);
            convolve(span, taps, window, false);
        }
    }
}

void ISA(convolve)(const OpLaunch *launch, Worker *worker) {
    Tap taps[STRIP / LANES * MAX_CONVOLUTION];
    int window = launch->attributes.window;
    Range columns = own_part(worker, launch->attributes.width, GRAIN);
    for (int64_t first = columns.begin; first < columns.end; first += STRIP) {
        Range strip = {first, size_min(first + STRIP, columns.end)};
        load_taps(launch, strip, taps);
        if (window == USUAL_WINDOW && launch->type == TYPE_FP32)
            sweep(launch, TYPE_FP32, USUAL_WINDOW, strip, taps);
        else if (window == USUAL_WINDOW && launch->type == TYPE_BF16)
            sweep(launch, TYPE_BF16, USUAL_WINDOW, strip, taps);
        else
            sweep(launch, launch->type, window, strip, taps);
        if (launch->kind == OP_CONVOLVE_BACKWARD)
            store_dfilters(launch, strip, taps);
    }
}
