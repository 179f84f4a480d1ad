// What the devices share of the ops that make a loss: how the head's three ops become one kernel,
// and the whole of OP_PAIR_LOSS.
#pragma once

#include "device/device.h"
#include "graph/pairs.h"

enum { HEAD_DVALUES = OP_MAX_INPUTS - 1 };

// Gives a head's launch with its operands where OP_HEAD_LOSS has them, and any dvalues last.
static inline OpLaunch head_launch(const OpLaunch *launch) {
    OpLaunch moved = *launch;
    if (launch->kind != OP_HEAD_VALUES_BACKWARD)
        return moved;
    for (int slot = 0; slot < OP_MAX_INPUTS; slot++)
        moved.inputs[slot] = launch->inputs[(slot + 1) % OP_MAX_INPUTS];
    for (int slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
        moved.outputs[slot] = slot > 0 ? launch->outputs[slot - 1] : NULL;
        moved.accumulate[slot] = slot > 0 && launch->accumulate[slot - 1];
    }
    return moved;
}

// The next two take such a launch.
HOST_DEVICE static inline bool head_trains(const OpLaunch *launch) {
    return launch->outputs[1] || launch->outputs[2] || launch->outputs[3];
}

// The gradient of the loss by a target's value.
HOST_DEVICE static inline float head_dvalue(const OpLaunch *launch, int64_t token) {
    return launch->kind == OP_HEAD_VALUES_BACKWARD
               ? ((const float *)launch->inputs[HEAD_DVALUES])[token]
               : -launch->settings->gradient_scale * launch->slots[token].weight;
}

// What a target or a pair adds to each LossSum.
typedef struct {
    float terms[LOSS_SUM_COUNT];
} LossTerms;

// Does the work of the pair that begins at `token`, if one does.
HOST_DEVICE static inline LossTerms pair_loss(const OpLaunch *launch, int64_t token) {
    const Slot *slots = launch->slots;
    LossTerms result = {{0, 0, 0}};
    if (!pair_begins(slots, token))
        return result;
    Pair pair = pair_at(slots, (const float *)launch->inputs[0], token_count(launch), token);
    double beta = launch->attributes.scale, z = beta * (pair.margin - slots[token].reference);
    float dmargin = (float)(-launch->settings->gradient_scale * beta / (1 + exp(z)));
    for (int64_t at = token; launch->outputs[1] && at < pair.end; at++)
        ((float *)launch->outputs[1])[at] =
            slots[at].target == NO_TARGET ? 0 : dmargin * slots[at].weight;
    if (!pair.is_real)
        return result;
    float loss = (float)(fmax(-z, 0.0) + log1p(exp(-fabs(z))));
    result.terms[LOSS_TOTAL] = result.terms[LOSS_CROSS_ENTROPY] = loss;
    result.terms[LOSS_CORRECT] = z > 0;
    return result;
}
