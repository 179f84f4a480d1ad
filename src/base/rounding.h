// Rounds trained weights to a 16-bit type without losing what was learnt.
//
// Weights that began in 16 bits and moved less than half a step would all round back to where they
// began. So values that are bunched within their steps round stochastically, which keeps the update
// on average. Values that are spread evenly, as those of an fp32 model are, round to nearest: that
// is then unbiased too, and has half the squared error.
#pragma once

#include "base/floats.h"
#include "base/size.h"

// Rounds a range of the tensor `name`; the result depends on the arguments alone. A value that the
// type holds is kept, and none becomes infinite that would not by rounding to nearest.
void round_weights(uint16_t *stored, const float *values, DataType type, const char *name,
                   Range elements);
