// Greedy choice, and sampling by the inverse of the cumulative distribution.
#include "engine/sampling.h"

#include "base/random.h"

#include <math.h>

static double odds(float logit, float greatest, double temperature) {
    return exp(((double)logit - greatest) / temperature);
}

int32_t sampling_choose(const float *logits, int32_t count, double temperature, uint64_t seed,
                        int64_t index) {
    int32_t best = 0;
    for (int32_t id = 0; id < count; id++) {
        if (!isfinite(logits[id]))
            return -1;
        best = logits[id] > logits[best] ? id : best;
    }
    if (temperature == 0)
        return best;
    double total = 0;
    for (int32_t id = 0; id < count; id++)
        total += odds(logits[id], logits[best], temperature);
    double uniform = (double)(random_key(seed, RANDOM_SAMPLE, (uint64_t)index) >> 11) * 0x1p-53;
    double passed = 0;
    for (int32_t id = 0; id < count; id++) {
        passed += odds(logits[id], logits[best], temperature);
        if (uniform * total < passed)
            return id;
    }
    return best;
}
