// A model that is ready to step: its files, graph, plan and runtime on this rank. It knows nothing
// of where batches and learning rates come from, or of when to save.
//
// Set-up is engine_open, engine_plan and engine_start, from the cheapest to the slowest, so that a
// caller can make checks of its own in between. Every function is collective unless it says
// otherwise, and all ranks get the same status unless `stranded` is set.
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/run_record.h"
#include "engine/expert_load.h"
#include "engine/frozen.h"
#include "engine/hardware.h"
#include "engine/health.h"
#include "engine/loss_scaler.h"
#include "engine/model_files.h"
#include "engine/trace.h"
#include "runtime/runtime.h"

typedef enum {
    PURPOSE_TRAIN,
    PURPOSE_EVALUATE,
    PURPOSE_GENERATE,
    // A plan for training that is never started, and may be meant for another machine. Its ranks
    // all share one host like this, or each has a GPU.
    PURPOSE_PLAN,
} Purpose;

enum { ROOM_BESIDE_OUTPUT, ROOM_IN_ALL, ROOM_COUNT };

// A verified plan, and the part of the machine that it was made for.
typedef struct {
    Plan plan;
    int64_t threads;      // of a rank
    int64_t memory_limit; // --memory-limit, or a rank's part of the machine or of its GPU
    int64_t host_memory;  // a rank's part of the machine
    int64_t copy_bytes;   // of host memory, for a checkpoint that is written while training goes on
    int64_t unfit_copy_bytes;      // likewise, if such a copy was wanted and does not fit
    bool exceeds_limit;            // only for PURPOSE_PLAN, and only without --memory-limit
    char advice[768];              // then, any options that would fit
    bool offloads_to_memory;       // of the host, as to tmpfs or from a GPU
    int64_t rooms[ROOM_COUNT];     // what a rank's offload file may take
    char offload_folder[PATH_MAX]; // empty if there are no files to offload to
    char recomputed_blocks[16];    // the plan's choice, as --recompute-modules takes it
} Planning;

// A checkpoint, and what it says of the run that saved it.
typedef struct {
    Checkpoint checkpoint;
    RunRecord record;
} SavedRun;

// Set `purpose` and the three borrowed pointers, and zero the rest. An engine must not move.
struct Engine {
    Purpose purpose;
    const Options *options; // with --ranks set
    const World *world;
    const Progress *progress;

    Hardware hardware;
    ModelFiles model;
    SavedRun saved_model; // open if --model is a checkpoint, which is then not trained
    Planning planning;

    Device *device;
    Communicator *communicator;
    Runtime *runtime;
    Counters counters;
    Health health;
    ExpertSums expert_sums;
    float *values; // one for each slot of a micro-batch
    Trace trace;

    // With these, saving and exporting need none of the model's files.
    Snapshot description; // on rank 0
    DataType export_type;
    FrozenWeights frozen;
    LinkedFile carried; // on rank 0: the description's carried tensors in the latest checkpoint
    StartingPoint start;

    uint64_t id;   // the run's, in the stamps of what it writes
    Stamps stamps; // the run's earlier ones, whose files it may replace
    Pool pool;

    bool broken;   // a program failed, so the state cannot be saved
    bool stranded; // this rank failed while the others may be waiting for it: end the whole job
};

static inline bool engine_on_gpu(const Engine *engine) {
    return engine->hardware.device == DEVICE_CUDA;
}

// The precision that the engine has with these options. Not collective.
static inline DataType engine_precision(const Engine *engine, const Options *options) {
    return (DataType)(options->precision != AUTO ? options->precision
                      : engine_on_gpu(engine)    ? TYPE_BF16
                                                 : options->state_precision);
}

// Whether the planner may choose to offload. Not collective.
static inline bool engine_may_offload(const Engine *engine) {
    return engine->options->memory_limit != AUTO || engine_on_gpu(engine);
}

// Checks the options, chooses the device, and builds the graph. `stand_in` may be NULL. To evaluate
// or generate, --model may be a checkpoint. Call engine_close whatever the status.
Status engine_open(Engine *engine, const StandIn *stand_in, Error *error);

// Makes a verified plan, in place of any earlier one, for rows of `length`, which may be AUTO. To
// generate, that is the room in the KV cache; a Generator then takes over the plan's memory.
Status engine_plan(Engine *engine, int64_t length, Error *error);

// Adds a copy for checkpoints to the plan's memory, if it fits and pays. It never changes the plan.
// Not collective, but all ranks decide alike.
void engine_plan_copy(Engine *engine);

// A rank's peak memory on its device, and on its host, with any such copy. Not collective.
int64_t engine_memory_bytes(const Engine *engine);
int64_t engine_host_memory_bytes(const Engine *engine);

// Reserves the memory, and loads the weights: those of a checked checkpoint, or with NULL the
// model's own.
Status engine_start(Engine *engine, const SavedRun *saved, Error *error);

// For a generator: the most tokens that it reads at a time, and how the engine's runtime was set
// up.
int32_t engine_chunk_tokens(const Engine *engine);
RuntimeSetup engine_runtime_setup(const Engine *engine);

// Gives the device's memory back, after which the engine cannot run or save. Not collective.
void engine_stop(Engine *engine);
void engine_close(Engine *engine); // not collective

// For reports and records: a planned engine's options, with every choice made so far in place of
// its AUTO. The result borrows its texts, so it is not freed. Not collective.
Options engine_chosen_options(const Engine *engine);

// Passes on the status of work after which the ranks do not compare statuses. A failure breaks the
// engine, and strands any other ranks. Not collective.
Status engine_alone(Engine *engine, Status status, Error *error);

ShardedState engine_state(Engine *engine); // the trained weights and their moments

// The rows of a step or of an evaluation. The counts are the same on every rank.
typedef struct {
    int32_t count;
    int64_t targets; // over all ranks
    int64_t terms;   // of which the loss is the mean: those targets, or pairs or examples
    bool weighted;   // the loss is the caller's own, a sum in which each target has a weight
    Batch (*fill)(void *context, int32_t index);
    // Collective, and may be NULL. It comes before a step's update, and before each micro-batch is
    // evaluated. Its failure leaves the engine as it was.
    Status (*approve)(void *context, Error *error);
    void *context;
} MicroBatches;

typedef struct {
    double loss, gradient_norm; // before clipping and the update; NaN without targets
    double accuracy;            // the share of the terms that are right, as LOSS_CORRECT counts
    double loss_scale;          // that this step used
    bool skipped;               // nothing changed: it was not finite, or had no targets
    ExpertLoad experts;
} StepOutcome;

Status engine_step(Engine *engine, const MicroBatches *rows, double learning_rate,
                   StepOutcome *outcome, Error *error);

// What the device needs to know for the step that follows `counters`. Not collective.
StepSettings step_settings(const Options *options, const Counters *counters, int64_t terms,
                           double learning_rate);

typedef struct {
    double loss_sum, correct;
    int64_t targets, terms;
} Evaluation;

// Both are means over the terms, and NaN without any.
double evaluation_loss(const Evaluation *evaluation);
double evaluation_accuracy(const Evaluation *evaluation);

// Adds the rows to `evaluation`.
Status engine_evaluate(Engine *engine, const MicroBatches *rows, Evaluation *evaluation,
                       Error *error);

// Receives a micro-batch with the value of each slot: its target's log-probability, or 0.
typedef void TakeValues(void *context, const Batch *batch, const float *values);

// For PURPOSE_TRAIN. `take` gets the rows' context. With `dropout`, the masks are those that the
// next step would have on these rows.
Status engine_give_values(Engine *engine, const MicroBatches *rows, bool dropout, TakeValues *take,
                          Error *error);
