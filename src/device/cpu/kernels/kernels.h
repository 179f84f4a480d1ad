// The kernels of the instruction set being compiled, and how they divide work within a team.
#pragma once

#include "device/attention.h"
#include "device/cpu/kernel_set.h"
#include "device/cpu/kernels/functions.h"
#include "device/cpu/kernels/masks.h"
#include "device/cpu/kernels/row.h"
#include "device/cpu/workspace.h"
#include "device/ops/quantized.h"

Kernel ISA(light), ISA(rope), ISA(embed), ISA(linear);
Kernel ISA(head), ISA(head_logits), ISA(pair_loss);
Kernel ISA(norm), ISA(norm_backward), ISA(qk_norm), ISA(qk_norm_backward);
Kernel ISA(attention), ISA(attention_backward), ISA(cached_attention);
Kernel ISA(routing), ISA(combine_backward);
Kernel ISA(convolve), ISA(delta_rule); // and their backward ops

void ISA(add_squares)(const void *gradient, DataType type, int64_t count, float scale,
                      ExactSum *sum, const Worker *worker);
void ISA(update)(const UpdateLaunch *launch, const Worker *worker);
void ISA(convert)(const ConvertLaunch *launch, const Worker *worker);
void ISA(orthogonalise)(const OrthogonaliseLaunch *launch, Worker *worker);

// The CPU's `multiply`: it does this worker's part of a matmul, in the worker's scratch. Each of a
// and c has b's type or is fp32. A matmul that accumulates has no bias.
void ISA(multiply)(Matmul matmul, Worker *worker);

// Does all of a matmul whose c is fp32, without the library.
void ISA(multiply_blocked)(Matmul matmul, float *scratch);

// As `multiply`, but with a kernel of its own for up to FEW_ROWS rows, which rounds differently.
void ISA(multiply_for_generation)(Matmul matmul, Worker *worker);

// That kernel, for some of c's columns. a is not transposed, and `scratch` has few_rows_floats.
void ISA(multiply_few)(const Matmul *matmul, Range columns, float *scratch, bool pairs_bf16);

// Does this worker's rows.
void ISA(widen_nf4)(const Widening *widening, const Worker *worker);

// Attends to the cache by tiles, for one query head of a run of one sequence's slots.
void ISA(attend_to_cache)(const OpLaunch *launch, const Worker *worker, int64_t head, Range tokens);

// This worker's part of `count` things, which are dealt out `grain` at a time.
static inline Range own_part(const Worker *worker, int64_t count, int64_t grain) {
    int64_t grains = divide_up(count, grain);
    return (Range){size_min(count, grains * worker->index / worker->count * grain),
                   size_min(count, grains * (worker->index + 1) / worker->count * grain)};
}

static inline Range own_tokens(const OpLaunch *launch, const Worker *worker) {
    return own_part(worker, token_count(launch), 1);
}

// Says whether the next task is this worker's. All workers must go through the same tasks in the
// same order, and the first to reach one gets it, so a slow core holds up no other.
static inline bool claim_task(Worker *worker) {
    int64_t task = worker->tasks_seen++;
    return atomic_compare_exchange_strong(worker->claimed, &task, task + 1);
}

static inline void await_team(void) {
#pragma omp barrier
}

static inline void join_from_worker(ExactSum *sum, const ExactSum *own) {
#pragma omp critical(shardline_exact_sum)
    exact_sum_join(sum, own);
}

static inline Row stored_row(Matrix matrix, int64_t index, int64_t width) {
    return row_part(row_of(matrix.data, matrix.type, matrix.stride, index), 0, width);
}

// Gives one head's keys or values in the cache, [positions, head_size].
static inline Matrix cached_head(const OpLaunch *launch, int64_t sequence, AttentionPart part,
                                 int64_t kv_head) {
    int64_t offset = cache_offset(&launch->attributes, sequence, part, kv_head);
    return matrix_from(matrix_of(launch->outputs[1], launch->type, launch->attributes.head_size), 0,
                       offset);
}

// Gives a head's sink, or -∞ without sinks.
static inline float sink_of(const OpLaunch *launch, const AttentionOperands *operands,
                            int64_t head) {
    return operands->sinks ? first_element(row_of(operands->sinks, launch->type, 1, head))
                           : -INFINITY;
}

// Takes the next piece of a workspace.
static inline float *carve(float **rest, int64_t floats) {
    float *piece = *rest;
    *rest += floats;
    return piece;
}
