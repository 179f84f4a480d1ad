// The runtime's state, shared by its files.
#pragma once

#include "runtime/offload.h"
#include "runtime/runtime.h"

enum { STAGING_ELEMENTS = 1 << 16 };
enum { NAN_BYTE = 0xff }; // makes a NaN in every type

struct Runtime {
    Pool pool;
    RuntimeSetup setup;
    int32_t shard;        // this rank's place in its shard group
    char *arena;          // a guest's begins where its lender's ends
    OffloadStore offload; // a guest's is its lender's
    int64_t uses;         // counts the programs that have run, and the writes of state
    int64_t lender_uses;  // a guest's lender's, at the latest runtime_refresh
    int32_t event_count;

    int32_t *events[PROGRAM_KIND_COUNT]; // by instruction: the event that marks its end, or NONE
    uint32_t delays_drawn;
    uint64_t rounding_key;      // the step's
    int32_t micro_batches_left; // after the one in hand
    TraceSpan *spans;
    int64_t span_count;
    float staging[STAGING_ELEMENTS]; // for state on its way in or out
};

// Gives where an operand begins within its space.
static inline int64_t runtime_offset(const Runtime *runtime, Operand operand) {
    return plan_operand_offset(runtime->setup.plan, operand, runtime->shard);
}

// Gives the address of an operand on the device, or NULL if it is absent.
static inline void *runtime_address(const Runtime *runtime, Operand operand) {
    if (!operand.bytes)
        return NULL;
    int64_t offset = runtime_offset(runtime, operand), lent = plan_lent_bytes(runtime->setup.plan);
    return offset < lent ? runtime->setup.lender->arena + offset : runtime->arena + (offset - lent);
}

// Numbers the events that programs need, and has the device make them.
Status executor_prepare(Runtime *runtime, Error *error);

// Queues a program. `batch` gives the shape of its micro-batch, and is empty for the update.
void executor_run(Runtime *runtime, ProgramKind kind, const Batch *batch);

// Queues a DO_ADD_SQUARES, DO_MOMENTUM, DO_UPDATE, DO_ROUND or DO_WIDEN.
void optimizer_launch(Runtime *runtime, const Instruction *instruction);

// These queue a DO_TO_OWNERS or a DO_FROM_OWNERS, and a DO_ORTHOGONALISE.
void rounds_exchange(Runtime *runtime, const Instruction *instruction);
void rounds_orthogonalise(Runtime *runtime, const Instruction *instruction);
