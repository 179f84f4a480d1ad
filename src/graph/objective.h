// What a model is trained for. That decides the rows' fields, the head and the loss.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    OBJECTIVE_NEXT_TOKEN,
    OBJECTIVE_DPO,
    OBJECTIVE_REWARD,
    OBJECTIVE_CLASSIFY,
} Objective;

// The examples in a row of the data. A pair's are the chosen one, and then the rejected one.
static inline int32_t objective_sides(Objective objective) {
    return objective == OBJECTIVE_DPO || objective == OBJECTIVE_REWARD ? 2 : 1;
}

// Says whether a head that scores whole examples takes the place of the one that predicts tokens.
static inline bool objective_scores(Objective objective) {
    return objective == OBJECTIVE_REWARD || objective == OBJECTIVE_CLASSIFY;
}
