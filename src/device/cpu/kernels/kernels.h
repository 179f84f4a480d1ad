// The kernels of the instruction set being compiled, and how they divide work within a team.
#pragma once

#include "device/cpu/gemm.h"
#include "device/cpu/kernel_set.h"
#include "device/cpu/kernels/row.h"
#include "device/cpu/workspace.h"

Kernel ISA(embed), ISA(embed_backward);
Kernel ISA(linear), ISA(linear_backward), ISA(linear_weight_backward);
Kernel ISA(norm), ISA(norm_backward), ISA(qk_norm), ISA(qk_norm_backward), ISA(dropout);
Kernel ISA(activation), ISA(activation_backward), ISA(swiglu), ISA(swiglu_backward);
Kernel ISA(rope), ISA(attention), ISA(attention_backward), ISA(head_loss), ISA(head_logits),
    ISA(add), ISA(scale);

void ISA(add_squares)(const float *gradient, int64_t count, float scale, ExactSum *sum,
                      const Worker *worker);
void ISA(update)(const UpdateLaunch *launch, const Worker *worker);

// This worker's share of a product, using its scratch. a and c each have b's type or are fp32.
// `bias`, which may be absent, is added to each row of a product that does not accumulate.
void ISA(multiply)(Matmul matmul, Row bias, Worker *worker);

// All of a product whose c is fp32, without the library.
void ISA(multiply_blocked)(Matmul matmul, Row bias, float *scratch);

// This worker's share of `count` things, which are dealt out `grain` at a time.
static inline Range share_of(const Worker *worker, int64_t count, int64_t grain) {
    int64_t grains = divide_up(count, grain);
    return (Range){size_min(count, grains * worker->index / worker->count * grain),
                   size_min(count, grains * (worker->index + 1) / worker->count * grain)};
}

static inline int64_t token_count(const OpLaunch *launch) {
    return (int64_t)launch->rows * launch->length;
}

static inline Range token_share(const OpLaunch *launch, const Worker *worker) {
    return share_of(worker, token_count(launch), 1);
}

static inline void await_team(void) {
#pragma omp barrier
}

static inline void join_from_worker(ExactSum *sum, const ExactSum *own) {
#pragma omp critical(shardline_exact_sum)
    exact_sum_join(sum, own);
}

// Takes the next piece of a workspace.
static inline float *carve(float **rest, int64_t floats) {
    float *piece = *rest;
    *rest += floats;
    return piece;
}
