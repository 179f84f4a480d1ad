// Whether training has diverged: the weights' loss is not finite, is far above the first step's, or
// for next tokens is back at that of guessing. A loss of the caller's own need only be finite.
// A step's loss says nothing of its own update, so the weights are tried on rows that were kept.
#pragma once

#include "base/error.h"
#include "graph/step.h"

#include <stdbool.h>

typedef struct Engine Engine;

// Empty when zeroed.
typedef struct {
    double guessing;                 // the loss of a uniform guess
    Slot *latest_slots, *best_slots; // hold the copies of two micro-batches, in one allocation

    // The next members cover the steps since this process began, or loaded a checkpoint. A batch
    // has no rows until a step has had one.
    Batch latest, best; // from the latest step, and from that with the lowest loss
    double best_loss;
    bool began_diverged;

    bool weighted;    // the latest step's loss was the caller's own
    double last_loss; // of the latest step with targets
    bool judged;      // Counters.diverged is that of the weights as they are
    double loss;      // that the verdict rests on
} Health;

// For micro-batches of up to `slots`. Call health_close whatever the status.
Status health_open(Engine *engine, int64_t slots, Error *error);
void health_close(Health *health);

void health_restart(Health *health, bool diverged); // when a checkpoint brings its own verdict

// engine_step calls these with each step's first micro-batch, and with its cross entropy.
void health_keep_batch(Health *health, const Batch *batch);
void health_record_step(Engine *engine, double loss, bool weighted);

// An eval loss that is not finite is a verdict too. One that is only high may be overfitting.
void health_record_evaluation(Engine *engine, double loss);

// Whether the latest step alone looks like divergence, as a spike also does.
bool health_step_was_bad(const Engine *engine);

// Sets the counters' `diverged`, mostly for the price of one micro-batch's forward pass.
// Collective.
Status health_judge(Engine *engine, Error *error);

bool health_is_good(const Engine *engine); // as last judged

// A failure that says how training has diverged, with `sequel` after it.
Status health_fail(const Engine *engine, const char *sequel, Error *error);
