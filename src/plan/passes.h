// The planner's passes, and the few tools that they share.
//
// A failed allocation leaves the plan incomplete but safe to touch. It is noted in the plan's pool,
// which is checked after every pass.
#pragma once

#include "plan/plan.h"

// These run once for a plan.
Status derive_graphs(Plan *plan, Error *error);
Status form_units(Plan *plan, Error *error);
Status house_state(Plan *plan, Error *error);

// Appends the backward ops of the gradient of the graph's loss. The graph's arrays are the pool's.
Status add_backward_pass(Pool *pool, Graph *graph, Error *error);

// These run for each program.
Status order_ops(Plan *plan, ProgramKind kind, Error *error);
Status bind_activations(Plan *plan, ProgramKind kind, Error *error);
Status offload_activations(Plan *plan, ProgramKind kind, Error *error);
Status run_in_place(Plan *plan, ProgramKind kind, Error *error);
Status gather_weights_and_reduce_gradients(Plan *plan, ProgramKind kind, Error *error);
Status schedule_update(Plan *plan, ProgramKind kind, Error *error);
Status release_buffers(Plan *plan, ProgramKind kind, Error *error);
Status add_waits(Plan *plan, ProgramKind kind, Error *error);
Status place_buffers(Plan *plan, ProgramKind kind, Error *error);

// Fills in the totals. Before placement, memory is that of an arena without gaps.
Status add_up_totals(Plan *plan, Error *error);

// Gives the totals of a plan, without the work of placing and verifying it.
Status plan_estimate(const Graph *graph, const PlanOptions *options, const Target *target,
                     PlanTotals *totals, Error *error);

static inline int64_t rows_per_rank(const PlanOptions *options) {
    return divide_up(options->batch_rows, options->ranks);
}

Operand add_buffer(Plan *plan, Buffer buffer); // gives all of it, or an absent operand
Operand operand_part(Operand whole, Range elements, int64_t element_size);
Operand operand_own_shard(const Plan *plan, Operand whole);
bool operand_is_offloaded(const Plan *plan, Operand operand);

// Gives this rank's shard of a unit's state, in its home.
Operand state_shard(const Plan *plan, const Unit *unit, StateKind kind);

Instruction new_instruction(Opcode opcode, int32_t unit);
Instruction new_move(Opcode opcode, int32_t unit, Operand from, Operand to); // gather, load, store
Instruction new_join(Operand sum, RankGroup rank_group);

// An instruction's operands are its reads, then its writes, then its workspace.
enum { OPERAND_COUNT = OP_MAX_INPUTS + OP_MAX_OUTPUTS + 1 };
Operand *operand_at(Instruction *instruction, int32_t index);

// An instruction to insert into a program. At one position, lower priorities come first, and equal
// ones keep their order.
typedef struct {
    int32_t position; // before the instruction that has this index now
    int32_t priority;
    Instruction instruction;
} Insertion;

typedef ARRAY(Insertion) Insertions;

void insert_later(Plan *plan, Insertions *insertions, int32_t position, int32_t priority,
                  Instruction instruction);
void insert_all(Plan *plan, Program *program, Insertions *insertions); // and frees them

// The first and the last instruction that touch a buffer, or NONE.
typedef struct {
    int32_t first, last;
} Lifetime;

Lifetime *find_lifetimes(Plan *plan, const Program *program); // by buffer; NULL on failure

// Marks the outermost modules whose names match. Refuses a glob that matches none.
Status select_modules(const Graph *graph, const char *option, const char *glob, bool *selected,
                      Error *error);

// Counts the forward ops in the largest block. Copies run that far ahead of and behind their users.
int32_t block_op_count(const Graph *graph);
