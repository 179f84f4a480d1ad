// Chooses the next token from a row of logits.
#pragma once

#include <stdint.h>

// At temperature 0 the first of the likeliest; otherwise a draw from softmax(logits / temperature)
// that depends only on `seed` and `index`. Gives -1 if some logit is not finite.
int32_t sampling_choose(const float *logits, int32_t count, double temperature, uint64_t seed,
                        int64_t index);
