// The cost model's view of each instruction, for plots of a plan.
#pragma once

#include "plan/plan.h"

typedef struct {
    double start, end; // estimated seconds from the start of its program
    // This is what a rank holds meanwhile. It adds up to the plan's total, the rest being
    // MEMORY_UNUSED.
    int64_t memory[MEMORY_KIND_COUNT];
} InstructionForecast;

typedef struct {
    int32_t runs;                      // in a step; if 0, the rest is zero too
    double seconds;                    // of one run
    InstructionForecast *instructions; // in the program's order
} ProgramForecast;

// What an instruction has to do in a full micro-batch.
typedef struct {
    double flops;
    double bytes; // its operands', or for a collective or a copy those of the buffer that it moves
} InstructionWork;

InstructionWork instruction_work(const Plan *plan, ProgramKind kind,
                                 const Instruction *instruction);

// A step runs its programs in the order of their kinds.
Status plan_forecast(const Plan *plan, Pool *pool, ProgramForecast forecasts[PROGRAM_KIND_COUNT],
                     Error *error);
