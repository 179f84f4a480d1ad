// The planner's passes, and the few tools that they share.
//
// A failed allocation leaves the plan incomplete but safe to touch. It is noted in its pool, which
// is checked after every pass.
#pragma once

#include "plan/plan.h"

// These run once for a plan.
Status derive_graphs(Plan *plan, Error *error);
Status form_units(Plan *plan, Error *error);
Status form_rounds(Plan *plan, Error *error);
Status house_state(Plan *plan, Error *error);

// A guest's part of form_units and of house_state.
Status borrow_units(Plan *plan, Error *error);
void borrow_weights(Plan *plan);

// Appends the backward ops of the gradient of the graph's loss. The graph's arrays are the pool's.
Status add_backward_pass(Pool *pool, Graph *graph, Error *error);

typedef struct {
    int32_t position, priority;
    Instruction instruction;
} Insertion;

// This is one pass at work on one program.
typedef struct {
    Plan *plan;
    ProgramKind kind;
    Program *program;
    Pool pool; // is freed when the pass ends
    ARRAY(Insertion) insertions;
} Pass;

typedef Status PassFunction(Pass *pass, Error *error);

// These run for each program.
Status order_ops(Pass *pass, Error *error);
Status bind_activations(Pass *pass, Error *error);
Status offload_activations(Pass *pass, Error *error);
Status run_in_place(Pass *pass, Error *error);
Status gather_weights_and_reduce_gradients(Pass *pass, Error *error);
Status schedule_update(Pass *pass, Error *error);
Status schedule_copies(Pass *pass, Error *error);
Status release_buffers(Pass *pass, Error *error);
Status add_waits(Pass *pass, Error *error);
Status add_costs(Pass *pass, Error *error);
Status place_buffers(Pass *pass, Error *error);

Status run_pass(PassFunction *function, Plan *plan, ProgramKind kind, Error *error);

// Completes the totals. Without placement, memory is that of an arena without gaps.
void finish_totals(Plan *plan);

// Gives the totals of a plan, without the work of placing and verifying it.
Status plan_estimate(const Graph *graph, const PlanOptions *options, const Target *target,
                     PlanTotals *totals, Error *error);

static inline int64_t rows_per_rank(const PlanOptions *options) {
    return divide_up(options->batch_rows, options->ranks);
}

// Gives the first offset from `least` on where so many bytes lie on one side of the end of any
// lender's arena, since the two sides are apart in memory.
int64_t unsplit_offset(const Plan *plan, Space space, int64_t least, int64_t bytes);

Operand add_buffer(Plan *plan, Buffer buffer); // gives all of it, or an absent operand
Operand operand_part(Operand whole, Range elements, int64_t element_size);
Operand operand_own_shard(const Plan *plan, Operand whole);
bool operand_is_offloaded(const Plan *plan, Operand operand);

// Gives this rank's shard of a unit's state, in its home.
Operand state_shard(const Plan *plan, const Unit *unit, StateKind kind);

Instruction new_instruction(Opcode opcode, int32_t unit);
Instruction new_move(Opcode opcode, int32_t unit, Operand from, Operand to); // one read, one write
Instruction new_join(Operand sum, RankGroup rank_group);

// When the pass ends, the instruction goes in before the one that has the index `position` now. At
// one position, lower priorities come first, and equal ones keep their order.
void insert_later(Pass *pass, int32_t position, int32_t priority, Instruction instruction);

// Inserts what fills `whole` with a unit's weights, from the shards, which may be offloaded.
void insert_gather(Pass *pass, int32_t position, int32_t priority, int32_t unit, Operand shard,
                   Operand whole);

// The first and the last instruction that touch a buffer, or NONE.
typedef struct {
    int32_t first, last;
} Lifetime;

// Gives each buffer's lifetime, or NULL on failure.
Lifetime *find_lifetimes(const Plan *plan, const Program *program, Pool *pool);

// Marks the outermost modules whose names match. Refuses a glob that matches none.
Status select_modules(const Graph *graph, const char *option, const char *glob, bool *selected,
                      Error *error);

// Counts the forward ops in the largest block. Copies run that far ahead of and behind their users.
int32_t block_op_count(const Graph *graph);
