// Dynamic loss scaling as in PyTorch's GradScaler, and the judgement that a run has stopped
// recovering from steps that are not finite. Every rank sees the same steps, so all agree.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    SCALER_GROWTH_INTERVAL = 2000, // clean steps in a row that double the scale
    SCALER_PATIENCE = 10,          // skipped steps in a row that a lower scale cannot explain
};

typedef struct {
    bool dynamic;
    double scale; // 1 unless dynamic
    int64_t clean_steps;
    int64_t hopeless_steps;
} LossScaler;

LossScaler loss_scaler_start(double first_scale); // 0 for no scaling

void loss_scaler_record(LossScaler *scaler, bool skipped, bool loss_is_finite);

static inline bool loss_scaler_gave_up(const LossScaler *scaler) {
    return scaler->hopeless_steps >= SCALER_PATIENCE;
}
