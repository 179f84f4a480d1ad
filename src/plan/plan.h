// A compiled training step: a few straight-line programs over buffers at fixed offsets. Every rank
// runs the same plan.
#pragma once

#include "base/size.h"
#include "graph/graph.h"
#include "graph/muon.h"
#include "graph/rank_group.h"
#include "graph/target.h"
#include "plan/options.h"

typedef enum { SPACE_DEVICE, SPACE_OFFLOAD, SPACE_COUNT } Space;

typedef enum {
    MEMORY_WEIGHTS, // as the kernels read them, between steps
    MEMORY_MASTER,  // the weights' originals, where those have another type
    MEMORY_GRADIENTS,
    MEMORY_OPTIMIZER,
    MEMORY_GATHERED,  // whole units' weights, while ops need them
    MEMORY_UNREDUCED, // whole units' gradients, until they are reduced
    MEMORY_ACTIVATIONS,
    MEMORY_WORKSPACE,
    MEMORY_UNUSED,    // gaps in the arena at its fullest
    MEMORY_OFFLOADED, // only with PlanOptions.offload_takes_memory
    MEMORY_OVERHEAD,  // Target.overhead_bytes
    MEMORY_KIND_COUNT
} MemoryKind;

typedef struct {
    const char *name; // of its tensor or unit
    MemoryKind kind;
    Space space;
    bool persistent; // otherwise it lives within one program
    int64_t bytes;
    int64_t offset;
} Buffer;

// An operand is some bytes of a buffer. It is absent when `bytes` is 0.
typedef struct {
    int32_t buffer;
    bool in_own_shard; // the offset counts from this rank's shard of the buffer, not from its start
    int64_t offset, bytes;
} Operand;

typedef enum {
    STATE_WEIGHTS, // in the run's precision
    STATE_MASTER,  // unless plan_has_master, the rank's shard of STATE_WEIGHTS itself
    STATE_GRADIENT,
    STATE_FIRST_MOMENT,
    STATE_SECOND_MOMENT,
    STATE_KIND_COUNT
} StateKind;

enum { UNIT_ALIGNMENT = 128 }; // elements

// A unit holds the parameter groups that are gathered and reduced together, end to end in one flat
// buffer.
typedef struct {
    const char *name;
    int32_t module;
    bool frozen;
    bool muon;        // Muon trains all of it, so it has no second moment
    int64_t elements; // padded to a multiple of UNIT_ALIGNMENT × the number of shards
    int64_t shard_elements;
    ARRAY(int32_t) parameter_groups;
    // A home is where one kind of state stays between programs: all of the unit, or this rank's
    // shard.
    Operand homes[STATE_KIND_COUNT];
    bool whole[STATE_KIND_COUNT];
    Operand source; // the lender's home of the weights, if a guest's own is a copy
    // With `muon`: its round, and the element of that round's directions where its shard begins.
    int32_t round;
    int64_t direction_offset;
} Unit;

// A parameter that one rank of each shard group orthogonalises whole, a stack matrix by matrix.
typedef struct {
    int32_t parameter;
    int32_t owner;  // that rank's place in the group
    int64_t offset; // in elements, within the owner's matrices
    double flops;
} OwnedMatrix;

// Muon updates a few units at a time. In a round, a rank's *directions* are its shards of those
// units, end to end, and its *matrices* are those that it owns. Without sharding the two are one.
typedef struct {
    ARRAY(OwnedMatrix) matrices;
    int64_t direction_elements;
    int64_t matrix_elements; // the most on any rank
    double flops;            // likewise
} Round;

typedef struct {
    int32_t unit;
    int64_t offset; // in elements
} ParameterGroupPlace;

// Each opcode's comment lists what it reads → what it writes.
typedef enum {
    DO_OP,              // the op's inputs → its outputs
    DO_RELEASE,         // → a buffer whose life ends; only --paranoid really writes it
    DO_GATHER,          // shard → whole
    DO_REDUCE,          // → shard, whole (summed into the shard, and then overwritten)
    DO_REDUCE_REPLICAS, // → shard
    DO_LOAD,            // offloaded → on the device
    DO_STORE,           // on the device → offloaded
    DO_ADD_SQUARES,     // gradient → squares
    DO_JOIN_SUMS,       // → loss or squares
    DO_DECIDE_CLIPPING, // squares, loss → clipping
    DO_UPDATE,          // gradient or Muon's direction, clipping → master, moments, its copy
    DO_MOMENTUM,        // gradient, clipping → direction, first moment
    DO_TO_OWNERS,       // a round's directions → its matrices
    DO_ORTHOGONALISE,   // → a round's matrices
    DO_FROM_OWNERS,     // a round's matrices → its directions
    DO_ROUND, // a gradient in fp32, whole or the rank's shard → the same in bf16, at random
    DO_WIDEN, // such a gradient in bf16 → the same in fp32
    OPCODE_COUNT
} Opcode;

enum { UPDATE_MASTER, UPDATE_FIRST_MOMENT, UPDATE_SECOND_MOMENT, UPDATE_WEIGHTS }; // its writes
enum { MOMENTUM_DIRECTION, MOMENTUM_FIRST_MOMENT };

// An instruction's operands are its reads, then its writes, then its workspace.
enum { FIRST_WRITE = OP_MAX_INPUTS, WORKSPACE = FIRST_WRITE + OP_MAX_OUTPUTS, OPERAND_COUNT };

typedef struct {
    Opcode opcode;
    Stream stream;
    int32_t waits[STREAM_COUNT]; // an earlier instruction on each other stream, or NONE
    int32_t op;                  // DO_OP: its index in the program's graph
    uint32_t dropout_site;
    bool replay;
    bool accumulate[OP_MAX_OUTPUTS]; // adds to this write's old value
    int32_t unit;                    // or NONE
    int32_t round;                   // or NONE
    Range slice; // squares, momentum and update: elements within the rank's shard
    RankGroup rank_group;
    union {
        Operand operands[OPERAND_COUNT];
        struct {
            Operand reads[OP_MAX_INPUTS], writes[OP_MAX_OUTPUTS], workspace;
        };
    };

    // One planner pass leaves these for another. Neither the verifier nor the executor reads them.
    int32_t phase;  // 0 forward; 1 backward with its replays; above, one replay of an outer region
    int32_t linger; // compute instructions to let by before this one's buffers are released
} Instruction;

typedef enum {
    PROGRAM_ONLY, // for a step of one micro-batch
    PROGRAM_FIRST,
    PROGRAM_MIDDLE,
    PROGRAM_LAST,
    PROGRAM_UPDATE,   // a guest's brings its copies of the weights up to date
    PROGRAM_EVALUATE, // this and those after it are forward passes alone
    PROGRAM_PREDICT,
    PROGRAM_REHEARSE, // predicts with a step's dropout, where the model has any
    PROGRAM_KIND_COUNT
} ProgramKind;

// All streams are joined between programs. A program that the plan cannot need is empty.
typedef struct {
    const Graph *graph; // the one that its instructions' ops and tensors belong to
    int32_t runs;       // in a full step
    Instruction *items;
    int32_t count, capacity;
} Program;

typedef struct {
    int64_t memory_bytes;              // a rank's total on its device
    int64_t memory[MEMORY_KIND_COUNT]; // adds up to that
    int64_t offload_bytes;             // a rank's, in its file or in the host's memory
    int64_t gathered_bytes;            // by one rank in a step: whole buffers, and Muon's exchanges
    int64_t reduced_bytes;             // by one rank in a step, with both halves of an all-reduce
    int64_t copied_bytes;              // to and from offload
    double flops;                      // of all ranks in a step's ops, recomputation included
    double seconds;                    // of a step, by the cost model
} PlanTotals;

struct Plan {
    Pool pool;
    PlanOptions options;
    Target target;
    int32_t shards;        // how many ways state is divided: the shard group, or 1 without sharding
    int32_t micro_batches; // most in a step

    // The graph as it was given, borrowed. Each program's graph is derived from it, and keeps the
    // numbers of its parameters, modules and tensors.
    Graph model;

    ARRAY(Unit) units;
    ParameterGroupPlace *places; // by parameter group
    ARRAY(Round) rounds;
    ARRAY(Buffer) buffers;
    Operand *ports;     // by the model's tensor: where an input or an output lies; otherwise absent
    int32_t prediction; // the tensor that the options name, or NONE
    // Ops read `batch` (Slots), and they and the update `settings` (StepSettings), without listing
    // them. `loss` has an ExactSum for each LossSum, `squares` is one, and `scratch` is the
    // collectives'.
    Operand batch, settings, loss, squares, clipping, scratch;
    Program programs[PROGRAM_KIND_COUNT];

    int64_t persistent_bytes[SPACE_COUNT]; // these come first in each space
    int64_t space_bytes[SPACE_COUNT];
    // A guest's spaces begin with its lender's. It may only read the device's first `kept_bytes`
    // of those, and the rest of the lender's arena is idle between the lender's programs.
    int64_t kept_bytes;
    PlanTotals totals;
};

// Compiles and verifies exactly these options, none of them AUTO. The graph must outlive the plan.
Status plan_compile(const Graph *graph, const PlanOptions *options, const Target *target,
                    Plan *plan, Error *error);

// Fills in each AUTO for the fastest plan within `memory_limit` and options->offload_limit, and
// compiles that. If none fits, the status is STATUS_BAD_INPUT, and the message gives the least
// memory that would and what would help. An AUTO `offload` is searched only if `may_offload`.
Status plan_search(const Graph *graph, const PlanOptions *options, const Target *target,
                   int64_t memory_limit, bool may_offload, Plan *plan, Error *error);

// Gives the options of a plan that generates with another's weights, between that one's programs.
// The caller sets `length`, `sequences`, `positions` and `copies_weights`.
PlanOptions plan_as_guest(const Plan *lender);

// Gives how much of a plan's arena is its lender's, which may be more than it uses.
static inline int64_t plan_lent_bytes(const Plan *plan) {
    return plan->options.lender ? plan->options.lender->space_bytes[SPACE_DEVICE] : 0;
}

static inline int64_t plan_own_arena_bytes(const Plan *plan) {
    return size_max(0, plan->space_bytes[SPACE_DEVICE] - plan_lent_bytes(plan));
}

int64_t plan_guest_bytes(const Plan *guest); // what it adds to a rank's memory

void plan_free(Plan *plan); // a zeroed plan is allowed

// The hash is equal for plans that run alike.
uint64_t plan_hash(const Plan *plan);

// Gives the program for one of a step's micro-batches, which are counted from 0.
ProgramKind plan_micro_batch_program(int32_t micro_batch, int32_t micro_batches);

// Says whether the plan has one of the programs that are forward passes alone.
bool plan_has_forward_program(const Plan *plan, ProgramKind kind);

// Gives where an operand begins in its space, on the ranks that hold this shard.
static inline int64_t plan_operand_offset(const Plan *plan, Operand operand, int32_t shard) {
    const Buffer *buffer = &plan->buffers.items[operand.buffer];
    int64_t skipped = operand.in_own_shard ? shard * (buffer->bytes / plan->shards) : 0;
    return buffer->offset + skipped + operand.offset;
}

static inline const Op *program_op(const Program *program, const Instruction *instruction) {
    return &program->graph->ops.items[instruction->op];
}

// The other collectives only move data.
static inline bool instruction_reduces(const Instruction *instruction) {
    return instruction->opcode == DO_REDUCE || instruction->opcode == DO_REDUCE_REPLICAS ||
           instruction->opcode == DO_JOIN_SUMS;
}

static inline int64_t plan_tokens(const Plan *plan) { // the most in a micro-batch
    return (int64_t)plan->options.micro_batch * plan->options.length;
}

static inline int64_t plan_tensor_bytes(const Plan *plan, const Tensor *tensor) {
    return tensor_bytes(tensor->shape, plan->options.precision, plan_tokens(plan));
}

// Gives the elements that a parameter group takes in its unit. Blocks of NF4 are only bytes to the
// plan, and count as the weights of the run's precision that they make room for.
static inline int64_t plan_parameter_group_size(const Plan *plan, int32_t parameter_group) {
    int32_t tensor = plan->model.parameter_groups.items[parameter_group].tensor;
    return plan_tensor_bytes(plan, &plan->model.tensors.items[tensor]) /
           type_size(plan->options.precision);
}

// Gives a parameter group's elements within its unit.
static inline Range plan_parameter_group_range(const Plan *plan, int32_t parameter_group) {
    int64_t offset = plan->places[parameter_group].offset;
    return (Range){offset, offset + plan_parameter_group_size(plan, parameter_group)};
}

static inline const Unit *plan_unit_of(const Plan *plan, const Parameter *parameter) {
    return &plan->units.items[plan->places[parameter->parameter_group].unit];
}

// Gives the elements of a parameter that is not quantised, within its unit.
static inline Range plan_parameter_range(const Plan *plan, const Parameter *parameter) {
    return range_shift((Range){0, parameter_elements(parameter)},
                       plan->places[parameter->parameter_group].offset + parameter->offset);
}

// Says whether AdamW trains a unit.
static inline bool plan_uses_adamw(const Plan *plan, const Unit *unit) {
    return plan->options.optimizer != OPTIMIZER_SGD && !unit->frozen && !unit->muon;
}

// Gives the bytes in one element of Muon's directions.
static inline int64_t plan_direction_size(const Plan *plan) {
    return type_size(muon_type(plan->options.precision));
}

// Weights that the kernels read in fp32, or in the state's own type, need no master copy.
static inline bool plan_has_master(const Plan *plan) {
    DataType precision = plan->options.precision;
    return precision != TYPE_FP32 && precision != plan->options.state_precision;
}

// Gives the type in a home. Ops write gradients in fp32, and ranks reduce them so, in any plan.
static inline DataType plan_state_type(const Plan *plan, StateKind kind) {
    bool is_weights = kind == STATE_WEIGHTS || (kind == STATE_MASTER && !plan_has_master(plan));
    return is_weights ? plan->options.precision : plan->options.state_precision;
}

// Gives the bytes in one element of state.
static inline int64_t plan_state_size(const Plan *plan, StateKind kind) {
    return type_size(plan_state_type(plan, kind));
}
