// Rotary position embeddings. The backward op is the same rotation the other way round.
#include "device/rope.h"

#include "device/cpu/kernels/kernels.h"

void ISA(rope)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    int32_t pairs = attributes->head_size / 2;
    int64_t width = op_qkv_width(attributes);
    int64_t rotated = (int64_t)(attributes->heads + attributes->kv_heads) * attributes->head_size;
    float direction = launch->kind == OP_ROPE ? 1 : -1;
    float *rest = worker->scratch;
    float *frequencies = carve(&rest, padded(pairs));
    float *cosines = carve(&rest, padded(pairs)), *sines = carve(&rest, padded(pairs));
    for (int32_t pair = 0; pair < pairs; pair++)
        frequencies[pair] = rope_frequency(&attributes->rope, attributes->head_size, pair);
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        for (int32_t pair = 0; pair < pairs; pair++)
            sincosf((float)launch->slots[t].position * frequencies[pair], &sines[pair],
                    &cosines[pair]);
        Row x = row_of(launch->inputs[0], launch->type, width, t);
        Row y = row_of(launch->outputs[0], launch->type, width, t);
        for (int64_t head = 0; head < rotated; head += attributes->head_size) {
            for (int64_t i = 0; i < pairs; i += LANES) {
                Vector cosine = load(float_row(cosines, pairs), i);
                Vector sine = load(float_row(sines, pairs), i) * direction;
                Vector a = load(row_part(x, head, pairs), i);
                Vector b = load(row_part(x, head + pairs, pairs), i);
                store(row_part(y, head, pairs), i, a * cosine - b * sine);
                store(row_part(y, head + pairs, pairs), i, b * cosine + a * sine);
            }
        }
        if (y.data != x.data)
            row_copy(row_part(y, rotated, width - rotated), row_part(x, rotated, width - rotated));
    }
}
