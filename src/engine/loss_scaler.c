// The loss scale's rise and fall.
#include "engine/loss_scaler.h"

#include <math.h>

// The scale and its inverse both stay well within fp32.
static const double least_scale = 0x1p-100;
static const double greatest_scale = 0x1p100;

LossScaler loss_scaler_start(double first_scale) {
    return (LossScaler){.dynamic = first_scale > 0, .scale = first_scale > 0 ? first_scale : 1};
}

void loss_scaler_record(LossScaler *scaler, bool skipped, bool loss_is_finite) {
    if (skipped) {
        // The scale touches only the backward pass, so it cannot be why a loss is not finite.
        bool scale_too_high = scaler->dynamic && scaler->scale > 1 && loss_is_finite;
        scaler->hopeless_steps += !scale_too_high;
        scaler->clean_steps = 0;
        if (scaler->dynamic)
            scaler->scale = fmax(scaler->scale / 2, least_scale);
        return;
    }
    scaler->hopeless_steps = 0;
    if (scaler->dynamic && ++scaler->clean_steps == SCALER_GROWTH_INTERVAL) {
        scaler->scale = fmin(scaler->scale * 2, greatest_scale);
        scaler->clean_steps = 0;
    }
}
