// Dynamic loss scaling as in PyTorch's GradScaler, and the judgement that a run has stopped
// recovering from steps that are not finite. Every rank sees the same steps, so all agree.
#pragma once

#include "checkpoint/counters.h"

enum {
    SCALER_GROWTH_INTERVAL = 2000, // clean steps in a row that double the scale
    SCALER_PATIENCE = 10,          // skipped steps in a row that a lower scale cannot explain
};

LossScaler loss_scaler_start(double first_scale); // 0 for no scaling

void loss_scaler_record(LossScaler *scaler, bool skipped, bool loss_is_finite);

static inline bool loss_scaler_gave_up(const LossScaler *scaler) {
    return scaler->hopeless_steps >= SCALER_PATIENCE;
}
