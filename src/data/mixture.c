// Chooses sources by Tijdeman's rule for the chairman assignment problem, in whole numbers, so that
// every machine chooses alike. Checkpoints depend on the choices.
#include "data/mixture.h"

#include "base/size.h"

#include <math.h>
#include <xxhash.h>

Mixture mixture_of(Dataset *dataset) {
    return (Mixture){.count = 1, .sources = {{.dataset = dataset, .weight = 1}}};
}

void mixture_set_weights(Mixture *mixture, const double *weights) {
    double largest = 0, sum = 0;
    for (int32_t i = 0; i < mixture->count; i++)
        largest = fmax(largest, weights[i]);
    for (int32_t i = 0; i < mixture->count; i++)
        sum += weights[i] / largest;
    for (int32_t i = 0; i < mixture->count; i++)
        mixture->sources[i].weight =
            size_max(weights[i] > 0, llround(weights[i] / largest / sum * (double)MIXTURE_WEIGHT));
    mixture->weighted = true;
}

// With k sources, let d be 1 / (2k - 2). Of the sources that are at least d rows behind, it takes
// the one that would soonest be 1 - d behind. No source is then ever further than that either way.
int32_t mixture_choose(const Mixture *mixture, const DataPlace *place) {
    __int128 parts = size_max(2, 2 * (int64_t)mixture->count - 2); // 1 / d
    __int128 rows = 1, weights = 0;
    for (int32_t i = 0; i < mixture->count; i++) {
        rows += place->sources[i].rows;
        weights += mixture->sources[i].weight;
    }
    int32_t chosen = 0;
    __int128 soonest = 1, soonest_weight = 0; // a fraction, which starts as infinity
    for (int32_t i = 0; i < mixture->count; i++) {
        __int128 weight = mixture->sources[i].weight, taken = place->sources[i].rows;
        bool behind = (weight * rows - taken * weights) * parts >= weights;
        __int128 due = (taken + 1) * parts - 1;
        if (behind && due * soonest_weight < soonest * weight) {
            chosen = i;
            soonest = due;
            soonest_weight = weight;
        }
    }
    return chosen;
}

DatasetFacts mixture_facts(const Mixture *mixture) {
    if (mixture->count == 1 && !mixture->weighted)
        return dataset_facts(mixture->sources[0].dataset);
    DatasetFacts all = {0};
    for (int32_t i = 0; i < mixture->count; i++) {
        const MixedSource *source = &mixture->sources[i];
        DatasetFacts facts = dataset_facts(source->dataset);
        uint64_t parts[] = {facts.fingerprint, (uint64_t)source->weight};
        all.fingerprint = XXH3_64bits_withSeed(parts, sizeof parts, all.fingerprint);
        all.rows += source->weight > 0 ? facts.rows : 0;
        all.targets += source->weight > 0 ? facts.targets : 0;
        all.longest_row = (int32_t)size_max(all.longest_row, facts.longest_row);
        all.objective = facts.objective;
        all.examples |= facts.examples;
        all.origins.date = (int32_t)size_max(all.origins.date, facts.origins.date);
    }
    return all;
}

double mixture_row_tokens(const Mixture *mixture) {
    double tokens = 0, weights = 0;
    for (int32_t i = 0; i < mixture->count; i++) {
        DatasetFacts facts = dataset_facts(mixture->sources[i].dataset);
        double weight = (double)mixture->sources[i].weight;
        tokens += weight *
                  (facts.examples ? (double)facts.targets / (double)facts.rows : facts.longest_row);
        weights += weight;
    }
    return tokens / weights;
}
