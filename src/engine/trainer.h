// A model in training on this rank: a plan, what runs it, and the optimizer's counters. It knows
// nothing of where batches and learning rates come from. Opening and steps are collective.
#pragma once

#include "engine/hardware.h"
#include "engine/health.h"
#include "engine/loss_scaler.h"
#include "options/options.h"
#include "runtime/runtime.h"

// With the runtime's state, all that a later step depends on.
typedef struct {
    int64_t steps;   // taken, skipped ones included
    int64_t updates; // applied: Adam's t, and the place in a schedule
    LossScaler scaler;
    double first_loss; // 0 until a step has had one
    bool diverged;     // see health.h
} TrainerState;

// The frozen weights as they came, before they were rounded to the run's precision.
typedef struct {
    DataType type; // holds them exactly
    // For elements in this rank's share. NULL if the runtime's copies are exact.
    Status (*read)(void *context, int32_t parameter, Range elements, float *out, Error *error);
    void *context;
} Originals;

struct Trainer {
    const World *world; // these three are borrowed
    const Options *options;
    const Plan *plan;
    Device *device;
    Communicator *communicator;
    Runtime *runtime;
    TrainerState state;
    Originals originals; // for the caller to set, if it freezes any
    Health health;
};

// The weights start as zeros. All ranks get the same status; call trainer_close whatever it is.
// An empty `offload_folder` stands for a GPU's host memory.
Status trainer_open(Trainer *trainer, const World *world, const Options *options, const Plan *plan,
                    const Hardware *hardware, const char *offload_folder, Error *error);
void trainer_close(Trainer *trainer); // also of a zeroed one

// A step's rows, a pass at a time. The counts are the same on every rank.
typedef struct {
    int32_t micro_batches;
    int64_t targets; // over all ranks
    Status (*fill)(void *context, int32_t micro_batch, Batch *batch, Error *error);
    void *context;
    // Collective, and may be NULL. It comes between the last pass and the update, and its failure
    // leaves the state as it was before the step.
    Status (*approve)(void *context, Error *error);
} MicroBatches;

typedef struct {
    double loss, gradient_norm; // before clipping and the update; NaN without targets
    double loss_scale;          // that this step used
    bool skipped;               // nothing changed: it was not finite, or had no targets
} StepOutcome;

// A failure may be this rank's alone, and leaves the others waiting.
Status trainer_step(Trainer *trainer, const MicroBatches *micro_batches, double learning_rate,
                    StepOutcome *outcome, Error *error);

// What the device needs to know for the step that follows `state`.
StepSettings trainer_settings(const Options *options, const TrainerState *state, int64_t targets,
                              double learning_rate);

// Some elements of a weight, within this rank's share. STATE_MASTER of a frozen one is its
// original.
Status trainer_read_state(const Trainer *trainer, StateKind kind, int32_t parameter, Range elements,
                          float *out, Error *error);
