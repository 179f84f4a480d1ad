// The decoder's other branches: routed experts in place of an MLP, and the gated delta net in place
// of attention. Each is built into the current module.
#pragma once

#include "model/layers.h"

#define ROUTER_LOGITS_FIELD "output_router_logits" // of a config; it turns the auxiliary loss on

typedef struct {
    int32_t count, choices;
    int32_t inner_width;
    int32_t shared_width; // of the expert that every token goes through; 0 for none
    ActivationKind activation;
    bool renormalises; // as in OpAttributes
    Linear linear;     // the router's and the experts' layers
    const char *router;
    const char *const *gate_up_parts, *const *down_parts; // as in Parameter
    float aux_weight;                                     // of the auxiliary loss; 0 for none
} Experts;

// The shared expert's output and its gate, which are both NONE without one.
typedef struct {
    int32_t y, gate;
} SharedExpert;

// `tally` is that of the earlier layers or NONE, and is brought up to date for experts_balance.
int32_t experts_build(Builder *builder, const Experts *experts, int32_t x, SharedExpert shared,
                      int32_t *tally);
void experts_balance(Builder *builder, const Experts *experts, int32_t tally);

typedef struct {
    int32_t key_heads, value_heads, key_size, value_size;
    int32_t window; // of the convolution
} DeltaNet;

int32_t delta_net_build(Builder *builder, const DeltaNet *net, int32_t x, float epsilon,
                        Linear linear);
