// The CPU's loops over the bodies of the light ops and of RoPE. Workers divide the tokens.
#include "device/cpu/kernels/kernels.h"
#include "device/rope.h"

#include "device/ops/heads.h"
#include "device/ops/light.h"

void ISA(light)(const OpLaunch *launch, Worker *worker) {
    Range tokens = own_part(worker, row_count(launch), 1);
    Span span = {launch, result_type(launch), tokens.begin, {0, light_op_columns(launch)}};
#define RUN(op, body)                                                                              \
    if (launch->kind == (op))                                                                      \
        for (; span.token < tokens.end; span.token++)                                              \
            body(span);
    LIGHT_OPS(RUN)
}

// All of a token's heads use the same sines and cosines.
void ISA(rope)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    const Rope *rope = &attributes->rope;
    int32_t pairs = op_rope_pairs(attributes), heads = rope_head_count(launch);
    float *rest = worker->scratch;
    float *cosines = carve(&rest, padded(pairs)), *sines = carve(&rest, padded(pairs));
    float *tables = rest; // [short or long, pairs]
    for (int32_t i = 0; i < (rope->kind == ROPE_LONG ? 2 : 1) * pairs; i++)
        tables[i] = rope_frequency(attributes, i % pairs, i >= pairs);
    bool copies = rope->unrotated > 0 && launch->outputs[0] != launch->inputs[0];
    const OpLaunch copy = *launch; // no store can change it, so its fields stay in registers
    Range tokens = own_tokens(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        int32_t position = launch->slots[t].position;
        const float *frequencies = rope_is_long(launch, t) ? tables + pairs : tables;
        for (int32_t pair = 0; pair < pairs; pair++) {
            sincosf((float)position * frequencies[pair], &sines[pair], &cosines[pair]);
            sines[pair] *= rope_amplitude(rope);
            cosines[pair] *= rope_amplitude(rope);
        }
        Rotation rotation = {float_row(cosines, pairs), float_row(sines, pairs), 0,
                             rope_query_factor(rope, position)};
        for (int32_t head = 0; head < heads; head++)
            rope_head((Span){&copy, launch->type, t, {0, pairs}}, head, rotation);
        for (int32_t head = 0; copies && head < heads; head++)
            rope_copy_unrotated((Span){&copy, launch->type, t, {0, rope->unrotated}}, head);
    }
}
