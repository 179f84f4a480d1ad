// Runs a plan on one rank's device and communicator. Steps and evaluation are collective.
#pragma once

#include "base/pulse.h"
#include "comm/communicator.h"
#include "plan/plan.h"

typedef struct Runtime Runtime;

typedef struct {
    const Plan *plan; // these three must outlive the runtime
    Device *device;
    Communicator *communicator; // made for groups of plan->shards; NULL on one rank
    int32_t rank;
    const char *offload_folder; // must exist if the plan offloads; NULL for a GPU's host memory
    bool paranoid;              // fill released memory with NaN, and delay streams at random
    bool traced;                // time every instruction, for runtime_trace
    Activity *activity;         // is told the instruction that is run or waited for; may be NULL
    const Runtime *lender;      // that runs PlanOptions.lender, and outlives this one; or NULL
} RuntimeSetup;

// Reserves all the memory that the plan will ever use. State starts as zeros.
Status runtime_create(const RuntimeSetup *setup, Runtime **runtime, Error *error);
void runtime_destroy(Runtime *runtime); // NULL is allowed

// A step is runtime_begin_step, then each micro-batch from 0 up, then runtime_end_step. All ranks
// run the same number of micro-batches, at most plan->micro_batches. A rank that has no rows for
// one gives a single slot of padding.
void runtime_begin_step(Runtime *runtime, const StepSettings *settings);
Status runtime_micro_batch(Runtime *runtime, int32_t micro_batch, int32_t micro_batches,
                           const Batch *batch, Error *error);

typedef struct {
    double sums[LOSS_SUM_COUNT]; // over all ranks
    double gradient_norm;
    bool skipped;
} StepResult;

Status runtime_end_step(Runtime *runtime, StepResult *result, Error *error);

// Runs one forward pass without dropout or z-loss, between steps. The sums are over all ranks.
Status runtime_evaluate(Runtime *runtime, const Batch *batch, double sums[LOSS_SUM_COUNT],
                        Error *error);

// Runs one forward pass between steps, and gives this rank's value of PlanOptions.prediction. It
// has the dropout masks of the step with these settings, or with NULL no dropout.
Status runtime_predict(Runtime *runtime, const Batch *batch, const StepSettings *step, void *output,
                       Error *error);

// Runs a plan that generates, on one row. It gives the logits of each slot that has a target, in
// their order. A slot's `example` is its sequence, all of whose earlier positions must be in the
// cache or in the row. It is collective only if the program gathers weights.
Status runtime_generate(Runtime *runtime, const Batch *batch, float *logits, Error *error);

// Says whether a guest's lender has run or changed since runtime_refresh, or there has been none.
bool runtime_is_stale(const Runtime *guest);

// Makes a stale guest ready to run: gathers any copies of the weights. The KV cache is lost.
Status runtime_refresh(Runtime *guest, Error *error);

const Plan *runtime_plan(const Runtime *runtime);

// Sets one of the graph's declared inputs for the micro-batches that follow, which have at most
// `tokens` slots. The functions that take a Batch set the batch themselves.
Status runtime_write_input(Runtime *runtime, int32_t tensor, const void *values, int64_t tokens,
                           Error *error);

// Gives a report of the latest micro-batch: an output of fixed size. It is not collective.
void runtime_read_report(Runtime *runtime, int32_t tensor, void *values);

// The next four reach a parameter group's state between steps, as fp32. They are not collective.

// Gives the elements in a shard, from 0 to plan->shards - 1. Rank r holds shard r % plan->shards.
Range runtime_shard_range(const Runtime *runtime, int32_t parameter_group, int32_t shard);

// Gives the elements that this rank must be given: its shard, or all where weights are not sharded.
Range runtime_held_range(const Runtime *runtime, int32_t parameter_group);

// Reads elements within this rank's shard. STATE_MASTER of a frozen parameter gives its weights.
Status runtime_read_state(Runtime *runtime, StateKind kind, int32_t parameter_group, Range elements,
                          float *values, Error *error);

// Writes elements within this rank's shard. STATE_MASTER sets the working weights too, and may fill
// all the held range. If it fills only the shard, call runtime_spread_weights afterwards.
Status runtime_write_state(Runtime *runtime, StateKind kind, int32_t parameter_group,
                           Range elements, const float *values, Error *error);

// Writes some of the held range of a group in NF4, whose elements are those that
// plan_parameter_group_size counts. `stored` has their bytes.
Status runtime_write_quantized(Runtime *runtime, int32_t parameter_group, Range elements,
                               const void *stored, Error *error);

// Where every rank holds whole weights, fills them in from the ranks' shards. It is collective.
Status runtime_spread_weights(Runtime *runtime, Error *error);

// A span says when one instruction ran, in clock_seconds.
typedef struct {
    ProgramKind program;
    int32_t instruction;
    double begin, end;
} TraceSpan;

// Gives the spans of the latest step or evaluation, which are valid until the next begins.
const TraceSpan *runtime_trace(const Runtime *runtime, int64_t *count);
