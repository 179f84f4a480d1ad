// Small models and plan options, drawn at random, for tests of the planner.
#pragma once

#include "graph/objective.h"
#include "plan/plan.h"
#include "support/check.h"

typedef struct {
    int32_t layers, width, hidden, vocabulary;
    int32_t heads, kv_heads, head_size, window;
    bool llama; // RMSNorm, RoPE and SwiGLU; otherwise GPT-2's parts
    bool tied, biases, qk_norm;
    bool adapter;     // a low-rank branch beside each qkv matmul, so that gradients fan in
    bool chosen_rows; // they stand in for some of the head's, and of the embedding's, which is
                      // frozen
    // 1 + w, scales, soft caps, a gate of GELU, partial RoPE of two lengths, a residual without a
    // norm, and where it can be, qkv by head
    bool exotic;
    int32_t experts, choices; // routed, beside the MLP; attention then has sinks
    bool hybrid;              // a delta net comes before attention, whose output is gated
    Objective objective;
    float beta; // of a loss of pairs
    float dropout;
    uint32_t wiring; // seeds a random DAG of these parts; 0 gives a plain decoder
    uint32_t frozen; // freezes parameter group i if bit i % 32 is set, but never the last
    bool quantized;  // the frozen matrices in blocks are NF4
} ToyShape;

enum { TOY_POSITIONS = 16, TOY_SHORT_LENGTH = 5 };

ToyShape toy_gpt2(void);             // four tied layers with dropout
ToyShape toy_draw_shape(Dice *dice); // three in four are random DAGs
Status toy_build(const ToyShape *shape, Graph *graph, Error *error);

// One unit a block, no recomputation, prefetch or offload, one row a micro-batch.
PlanOptions toy_options(int32_t ranks);

// Draws the options that may change rounding.
void toy_draw_arithmetic(Dice *dice, PlanOptions *options);

// Draws the options that may not change a bit.
void toy_draw_schedule(Dice *dice, PlanOptions *options);

// The CPU, with slices so small that toy models have several.
Target toy_target(int32_t threads);
