// The limits between a spike and divergence.
#include "train/health.h"

#include "train/trainer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// Near 0, a loss doubles from one batch to the next by chance.
static const double LEAST_RISE = 3;

static bool is_far_above_start(const TrainerState *state, double loss) {
    return !(loss <= fmax(2 * state->first_loss, state->first_loss + LEAST_RISE));
}

static double loss_of_guessing(const Graph *graph) {
    int64_t vocabulary = 1;
    for (int32_t index = 0; index < graph->ops.count; index++)
        vocabulary = size_max(vocabulary, graph->ops.items[index].attributes.vocabulary);
    return log((double)vocabulary);
}

Status health_open(Health *health, int64_t slots, Error *error) {
    Slot *both = malloc(2 * (size_t)slots * sizeof *both);
    *health = (Health){.first.slots = both, .latest.slots = both ? both + slots : NULL};
    health_forget_steps(health);
    return both ? STATUS_OK : FAIL_NO_MEMORY(error);
}

void health_close(Health *health) {
    free(health->first.slots);
    *health = (Health){0};
}

void health_forget_steps(Health *health) {
    *health = (Health){health->first, health->latest, .judged = true};
}

static void copy_batch(KeptBatch *sample, const Batch *batch) {
    memcpy(sample->slots, batch->slots, (size_t)batch->rows * (size_t)batch->length * sizeof(Slot));
    *sample = (KeptBatch){sample->slots, batch->rows, batch->length};
}

void health_keep_sample(Health *health, const Batch *batch) {
    if (health->first.rows == 0)
        copy_batch(&health->first, batch);
    copy_batch(&health->latest, batch);
}

void health_record_step(Trainer *trainer, double loss) {
    if (trainer->state.first_loss == 0 && isfinite(loss))
        trainer->state.first_loss = fmax(0, loss);
    trainer->health.last_loss = loss;
    trainer->health.judged = false;
}

void health_record_evaluation(Trainer *trainer, double loss) {
    if (isfinite(loss))
        return;
    trainer->health.loss = loss;
    trainer->health.judged = true;
    trainer->state.diverged = true;
}

bool health_step_was_bad(const Trainer *trainer) {
    return trainer->state.scaler.hopeless_steps > 0 ||
           is_far_above_start(&trainer->state, trainer->health.last_loss);
}

// The latest step's loss if the sample has no target.
static Status try_sample(Trainer *trainer, const KeptBatch *sample, double *loss, Error *error) {
    int64_t targets = 0;
    for (int64_t slot = 0; slot < (int64_t)sample->rows * sample->length; slot++)
        targets += sample->slots[slot].target != NO_TARGET;
    TRY(world_combine(trainer->world, COMBINE_SUM, &targets, 1, error));
    *loss = trainer->health.last_loss;
    if (targets == 0)
        return STATUS_OK;
    Batch batch = {sample->rows, sample->length, sample->slots};
    TRY(runtime_evaluate(trainer->runtime, &batch, loss, error));
    *loss /= (double)targets;
    return STATUS_OK;
}

// The latest rows may just be hard, and the first forgotten in favour of later ones. So both must
// have a high loss, and that counts only if the latest step had one too, or guessing would do
// better.
Status health_judge(Trainer *trainer, Error *error) {
    Health *health = &trainer->health;
    TrainerState *state = &trainer->state;
    if (health->judged)
        return STATUS_OK;
    TRY(try_sample(trainer, &health->latest, &health->loss, error));
    if (isfinite(health->loss) && is_far_above_start(state, health->loss)) {
        double first = 0;
        TRY(try_sample(trainer, &health->first, &first, error));
        health->loss = fmin(health->loss, first);
    }
    bool confirmed = health_step_was_bad(trainer) ||
                     !(health->loss <= loss_of_guessing(&trainer->plan->evaluation));
    state->diverged = loss_scaler_gave_up(&state->scaler) ||
                      (is_far_above_start(state, health->loss) && confirmed);
    health->judged = true;
    return STATUS_OK;
}

Status health_fail(const Trainer *trainer, const char *sequel, Error *error) {
    const TrainerState *state = &trainer->state;
    const Health *health = &trainer->health;
    if (state->scaler.hopeless_steps > 0)
        error_write(error, "%" PRId64 " steps in a row were skipped as not finite, %s",
                    state->scaler.hopeless_steps, sequel);
    else if (!isfinite(health->loss))
        error_write(error, "the loss is not finite, %s", sequel);
    else if (health->loss > 0)
        error_write(error, "the loss has risen from %.4g to %.4g, %s", state->first_loss,
                    health->loss, sequel);
    else
        error_write(error, "the loss was far above the first step's, %s", sequel);
    error_prefix(error, "training diverged by step %" PRId64, state->steps);
    return STATUS_FAILED;
}
