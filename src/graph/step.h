// What every op of a step may read: its batch and a few numbers. Both live in device memory.
#pragma once

#include <stdint.h>

enum { NO_TARGET = -1 };

// A slot is one input position. A micro-batch is rows × length of these. An example is a run of
// slots whose positions count up from 0; it never crosses a row, and attends only to itself.
// Padding is all zeros, but for its target.
typedef struct {
    int32_t token;
    int32_t target;   // the token to predict here, or NO_TARGET
    int32_t position; // within the example
    int32_t example;  // its place in the step's global batch, which keys its dropout masks
    float weight;     // of its target in the loss
    // In a pair's first slot, the margin that the pair's own is compared with. In generation, how
    // many tokens its sequence has so far.
    float reference;
} Slot;

typedef struct {
    int32_t rows, length; // both at least 1
    const Slot *slots;    // in host memory
} Batch;

static inline int64_t count_targets(const Slot *slots, int64_t count) {
    int64_t targets = 0;
    for (const Slot *slot = slots; slot < slots + count; slot++)
        targets += slot->target != NO_TARGET;
    return targets;
}

// The host sets these before each step.
typedef struct {
    uint64_t dropout_key;     // random_key(seed, RANDOM_DROPOUT, step)
    uint64_t rounding_key;    // likewise, of RANDOM_ROUNDING
    float gradient_scale;     // loss scale / what the step's loss is divided by
    float inverse_loss_scale; // 1 without loss scaling
    float clip;               // greatest gradient norm; 0 for none
    float z_loss;             // the weight of each target's squared log-sum-exp in the loss
    float balance_scale;      // loss scale / the step's targets; 0 for no auxiliary loss
    float learning_rate;
    float decay_factor; // 1 - learning_rate · weight_decay
    float beta1, beta2;
    float one_minus_beta1, one_minus_beta2; // rounded from double, as PyTorch does
    float epsilon;
    float step_size;        // learning_rate / (1 - beta1^t)
    float correction2_root; // sqrt(1 - beta2^t)
    float muon_epsilon;     // the least norm that a direction is divided by
} StepSettings;

// The device computes these between the last micro-batch and the update.
typedef struct {
    double gradient_norm; // unscaled, before clipping
    float factor;         // inverse_loss_scale · min(1, clip / (gradient_norm + 1e-6))
    int32_t skip;         // the norm or the loss is not finite: change nothing
} Clipping;
