// The decision to clip or skip a step, which every device follows.
#pragma once

#include "base/portable.h"
#include "graph/step.h"

#include <math.h>

// `squares` is the sum of the unscaled gradient's squares.
HOST_DEVICE static inline Clipping clipping_decide(double squares, double loss,
                                                   const StepSettings *settings) {
    double norm = sqrt(squares);
    double fraction = settings->clip > 0 ? fmin(1.0, settings->clip / (norm + 1e-6)) : 1;
    return (Clipping){.gradient_norm = norm,
                      .factor = (float)(settings->inverse_loss_scale * fraction),
                      .skip = !isfinite(norm) || !isfinite(loss)};
}
