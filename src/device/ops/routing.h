// The router's arithmetic, for one token or one expert at a time. Each device loops over these.
#pragma once

#include "device/device.h"

#include <math.h>

// An example of one slot without a target adds nothing to any loss, so it counts as padding.
HOST_DEVICE static inline bool is_padding(const OpLaunch *launch, int64_t token) {
    return launch->slots[token].target == NO_TARGET && is_alone(launch, token);
}

// NaN ranks first, so that choices stay distinct and valid, and the NaN reaches their weights.
HOST_DEVICE static inline float standing(float logit) {
    return isnan(logit) ? INFINITY : logit;
}

// Gives the best expert after `previous`, which may be -1. Of equal ones the first is better.
HOST_DEVICE static inline int32_t next_expert(const float *logits, int32_t experts,
                                              int32_t previous) {
    float bound = previous < 0 ? INFINITY : standing(logits[previous]), greatest = 0;
    int32_t best = -1;
    for (int32_t expert = 0; expert < experts; expert++) {
        float own = standing(logits[expert]);
        bool is_left = own < bound || (own == bound && expert > previous);
        if (is_left && (best < 0 || own > greatest)) {
            best = expert;
            greatest = own;
        }
    }
    return best;
}

// An expert's probability is e^(logit - greatest) / total.
typedef struct {
    float greatest, total;
} Odds;

// They are over these routes' experts, or without routes over all.
HOST_DEVICE static inline Odds odds_of(const float *logits, const Route *routes, int32_t count) {
    Odds odds = {-INFINITY, 0};
    for (int32_t i = 0; i < count; i++)
        odds.greatest = fmaxf(odds.greatest, logits[routes ? routes[i].expert : i]);
    for (int32_t i = 0; i < count; i++)
        odds.total += expf(logits[routes ? routes[i].expert : i] - odds.greatest);
    return odds;
}

HOST_DEVICE static inline float probability_of(Odds odds, float logit) {
    return expf(logit - odds.greatest) / odds.total;
}

HOST_DEVICE static inline Odds routing_odds(const OpAttributes *attributes, const float *logits,
                                            const Route *routes) {
    return attributes->renormalises ? odds_of(logits, routes, attributes->choices)
                                    : odds_of(logits, NULL, attributes->experts);
}

// Gives a token its weights and its experts. The device then sorts the choices into rows.
HOST_DEVICE static inline void route_token(const OpLaunch *launch, int64_t token) {
    int32_t experts = launch->attributes.experts, choices = launch->attributes.choices;
    const float *logits = (const float *)launch->inputs[0] + token * experts;
    float *weights = (float *)launch->outputs[0] + token * choices;
    Route *routes = (Route *)launch->outputs[1] + token * choices;
    for (int32_t i = 0; i < choices; i++)
        routes[i].expert = next_expert(logits, experts, i > 0 ? routes[i - 1].expert : -1);
    Odds odds = routing_odds(&launch->attributes, logits, routes);
    for (int32_t i = 0; i < choices; i++)
        weights[i] = probability_of(odds, logits[routes[i].expert]);
}

HOST_DEVICE static inline void route_token_backward(const OpLaunch *launch, int64_t token) {
    int32_t experts = launch->attributes.experts, choices = launch->attributes.choices;
    const float *dweights = (const float *)launch->inputs[0] + token * choices;
    const float *logits = (const float *)launch->inputs[1] + token * experts;
    const Route *routes = (const Route *)launch->inputs[2] + token * choices;
    float *dlogits = (float *)launch->outputs[0] + token * experts;
    Odds odds = routing_odds(&launch->attributes, logits, routes);
    float mean = 0;
    for (int32_t i = 0; i < choices; i++)
        mean += probability_of(odds, logits[routes[i].expert]) * dweights[i];
    for (int32_t expert = 0; expert < experts; expert++)
        dlogits[expert] =
            launch->attributes.renormalises ? 0 : -mean * probability_of(odds, logits[expert]);
    for (int32_t i = 0; i < choices; i++)
        dlogits[routes[i].expert] =
            probability_of(odds, logits[routes[i].expert]) * (dweights[i] - mean);
}

// OP_TALLY first puts every token's odds into its workspace, and then sums for each expert.
HOST_DEVICE static inline void tally_token(const OpLaunch *launch, int64_t token) {
    int32_t experts = launch->attributes.experts;
    ((Odds *)launch->workspace)[token] =
        odds_of((const float *)launch->inputs[0] + token * experts, NULL, experts);
}

HOST_DEVICE static inline void tally_expert(const OpLaunch *launch, int64_t expert) {
    int32_t experts = launch->attributes.experts;
    const float *logits = (const float *)launch->inputs[0] + expert;
    const float *earlier = (const float *)launch->inputs[2];
    const Odds *odds = (const Odds *)launch->workspace;
    float *tally = (float *)launch->outputs[0];
    double sum = earlier ? earlier[experts + expert] : 0;
    for (int64_t token = 0; token < token_count(launch); token++)
        sum += is_padding(launch, token) ? 0 : probability_of(odds[token], logits[token * experts]);
    tally[expert] =
        (earlier ? earlier[expert] : 0) + (float)((const int32_t *)launch->inputs[1])[expert];
    tally[experts + expert] = (float)sum;
}

HOST_DEVICE static inline void tally_token_backward(const OpLaunch *launch, int64_t token) {
    int32_t experts = launch->attributes.experts;
    const float *dsums = (const float *)launch->inputs[0] + experts;
    const float *logits = (const float *)launch->inputs[1] + token * experts;
    float *dlogits = (float *)launch->outputs[0] + token * experts;
    Odds odds = odds_of(logits, NULL, experts);
    float mean = 0;
    for (int32_t expert = 0; expert < experts; expert++)
        mean += probability_of(odds, logits[expert]) * dsums[expert];
    bool counts = !is_padding(launch, token);
    for (int32_t expert = 0; expert < experts; expert++)
        dlogits[expert] =
            counts ? probability_of(odds, logits[expert]) * (dsums[expert] - mean) : 0;
}

// All of OP_BALANCE. The means are over every layer's tokens together.
HOST_DEVICE static inline void balance(const OpLaunch *launch, int64_t targets) {
    int32_t experts = launch->attributes.experts;
    const float *loads = (const float *)launch->inputs[0], *sums = loads + experts;
    float *dtally = (float *)launch->outputs[1];
    double rows = 0, products = 0;
    for (int32_t expert = 0; expert < experts; expert++) {
        rows += (double)loads[expert] / launch->attributes.choices;
        products += (double)loads[expert] * sums[expert];
    }
    double factor = rows == 0 ? 0 : experts / (rows * rows);
    *(float *)launch->outputs[0] = (float)(factor * products);
    factor *= (double)targets * launch->attributes.scale * launch->settings->balance_scale;
    for (int32_t expert = 0; dtally && expert < experts; expert++) {
        dtally[expert] = 0;
        dtally[experts + expert] = (float)(factor * loads[expert]);
    }
}
