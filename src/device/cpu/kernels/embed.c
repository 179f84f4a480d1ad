// Token and position embeddings.
#include "device/cpu/kernels/kernels.h"

void ISA(embed)(const OpLaunch *launch, Worker *worker) {
    int64_t width = launch->attributes.width;
    Range tokens = token_share(launch, worker);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        Row token = row_of(launch->inputs[0], launch->type, width, launch->slots[t].token);
        Row position = row_of(launch->inputs[1], launch->type, width, launch->slots[t].position);
        Row y = row_of(launch->outputs[0], launch->type, width, t);
        for (int64_t i = 0; i < width; i += LANES)
            store(y, i, load(token, i) + load(position, i));
    }
}

// A worker owns some of a table's rows, and adds to them in the order of the tokens.
void ISA(embed_backward)(const OpLaunch *launch, Worker *worker) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t width = attributes->width;
    for (int output = 0; output < 2; output++) {
        float *dtable = launch->outputs[output];
        if (!dtable)
            continue;
        Range own = share_of(worker, output ? attributes->positions : attributes->vocabulary, 1);
        if (!launch->accumulate[output])
            row_clear(float_row(dtable + own.begin * width, range_size(own) * width));
        for (int64_t t = 0; t < token_count(launch); t++) {
            int64_t index = output ? launch->slots[t].position : launch->slots[t].token;
            bool padding =
                !output && attributes->has_padding_token && index == attributes->padding_token;
            if (!padding && index >= own.begin && index < own.end)
                row_add(row_of(dtable, TYPE_FP32, width, index),
                        row_of(launch->inputs[0], launch->type, width, t));
        }
    }
}
