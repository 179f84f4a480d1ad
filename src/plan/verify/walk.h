// What the verifier's parts share: the state of a walk through the programs, and checked accesses.
#pragma once

#include "plan/verify/memory.h"

typedef struct {
    const Plan *plan;
    int32_t shard;      // the walk is that of the rank with this place in its shard group
    bool claims_shards; // also checks the other ranks' shards; see shards.c
    Memory memory;
    Pool pool;
    Error *error;
    // In a guest, so many bytes of each space are its lender's state.
    int64_t read_only[SPACE_COUNT];

    // These come from the graph. A gradient's terms are numbered in the order of the ops that make
    // them.
    int32_t *term_counts;    // by parameter group, in one micro-batch
    int32_t *term_numbers;   // by op and output slot
    int64_t *squares_before; // by unit, and one more: the trainable shard elements in earlier units

    int32_t step, updates;
    int32_t micro_batch, micro_batches; // within the step
    int32_t micro_batch_number;         // over the whole walk

    ProgramKind program;
    int32_t at;   // the instruction in hand, or NONE between programs
    int64_t base; // instruction `at` has the number base + at + 1
    Stream stream;
    Clock known; // what is sure to have run before it, itself included
} Walk;

static inline const Graph *walk_graph(const Walk *walk) {
    return walk->plan->programs[walk->program].graph;
}

// Gives the value of an activation, an input or an output in the present micro-batch, or that of
// state once this micro-batch has changed it.
static inline Value walk_tensor(const Walk *walk, int32_t tensor) {
    return (Value){.kind = VALUE_TENSOR, .id = tensor, .version = walk->micro_batch_number};
}

// Says where the walk stands, and what is wrong there.
Status walk_refuse(const Walk *walk, const char *format, ...) PRINTF_LIKE(2);

// Gives the bytes of an operand that is present and in bounds.
Place walk_locate(const Walk *walk, Operand operand);

// Says whether a place runs past the end of a lender's arena, where a guest's own memory begins.
static inline bool walk_is_split(const Walk *walk, Place place) {
    int64_t lent = plan_lent_bytes(walk->plan);
    return place.space == SPACE_DEVICE && place.bytes.begin < lent && place.bytes.end > lent;
}

Value walk_peek(const Walk *walk, Place place); // what its first byte holds

// Each of these refuses if another stream may still be at work on the bytes.
Status walk_read(Walk *walk, Place place, Value expected);
Status walk_write(Walk *walk, Place place, Value value);
Status walk_copy(Walk *walk, Place from, Place to);

typedef Status Access(Walk *walk, Place place, Value value); // walk_read or walk_write

// Refuses an operand of another size, and locates one that is present.
Status locate_sized(const Walk *walk, Operand operand, int64_t bytes, const char *what,
                    Place *place);

Status read_settings(Walk *walk);

// Gives `value` as it lies at `place`, which begins `skipped_bytes` after its first element.
static inline Value value_at(Value value, Place place, int64_t skipped_bytes) {
    value.origin = place.bytes.begin - skipped_bytes;
    return value;
}

// Gives a unit's current state. Master weights of the run's precision are its weights.
Value walk_state(const Walk *walk, int32_t unit, StateKind kind);

// Gives a unit's direction in the present step of Muon.
Value walk_direction(const Walk *walk, int32_t unit, bool orthogonal);

// The part of walk_instruction that gives a gradient a term, or reduces, rounds or widens one.
Status add_term(Walk *walk, int32_t parameter_group, int32_t number, Place place, bool accumulate);
Status check_reduce(Walk *walk, const Instruction *instruction, const Unit *unit);
Status check_reduce_replicas(Walk *walk, const Instruction *instruction, const Unit *unit);
Status check_conversion(Walk *walk, const Instruction *instruction, const Unit *unit);

// Reads the instruction's slice of the gradient that a step has left, in the type of its home.
Status read_step_gradient(Walk *walk, const Instruction *instruction);

// Checks that each of Muon's matrices has one owner, and a place there. Once this passes, the
// rounds' indices may be followed.
Status check_round_tables(Walk *walk);

// The part of walk_instruction for an exchange or an iteration of Muon's.
Status check_round(Walk *walk, const Instruction *instruction);

// Checks an instruction by itself: its stream, waits, bounds and overlaps. Once this passes, its
// operands may be located and its indices followed.
Status check_form(const Walk *walk, const Instruction *instruction);

// Checks the instruction in hand against its opcode's rule, and carries it out.
Status walk_instruction(Walk *walk, const Instruction *instruction);

// Does the same, and checks the ranks between a shard group's first and last, which are not walked.
Status walk_instruction_on_all_shards(Walk *walk, const Instruction *instruction);
