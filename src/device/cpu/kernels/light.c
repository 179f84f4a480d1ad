// The CPU's loops over the bodies of the light ops and of RoPE. Workers divide the tokens.
#include "device/cpu/kernels/kernels.h"
#include "device/rope.h"

#include "device/ops/heads.h"
#include "device/ops/light.h"

void ISA(light)(const OpLaunch *launch, Worker *worker) {
    Range tokens = own_tokens(launch, worker);
    Span span = {launch, light_op_type(launch), tokens.begin, {0, light_op_columns(launch)}};
#define RUN(op, body)                                                                              \
    if (launch->kind == (op))                                                                      \
        for (; span.token < tokens.end; span.token++)                                              \
            body(span);
    LIGHT_OPS(RUN)
}

// All of a token's heads use the same sines and cosines.
void ISA(rope)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    int32_t pairs = attributes->head_size / 2;
    int32_t heads = rope_head_count(launch);
    float *rest = worker->scratch;
    float *frequencies = carve(&rest, padded(pairs));
    float *cosines = carve(&rest, padded(pairs)), *sines = carve(&rest, padded(pairs));
    for (int32_t pair = 0; pair < pairs; pair++)
        frequencies[pair] = rope_frequency(&attributes->rope, attributes->head_size, pair);
    const OpLaunch copy = *launch; // no store can change it, so its fields stay in registers
    Range tokens = own_tokens(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        for (int32_t pair = 0; pair < pairs; pair++)
            sincosf((float)launch->slots[t].position * frequencies[pair], &sines[pair],
                    &cosines[pair]);
        Span span = {&copy, launch->type, t, {0, pairs}};
        for (int32_t head = 0; head < heads; head++)
            rope_head(span, head, float_row(cosines, pairs), float_row(sines, pairs), 0);
    }
}
