// The limits between a spike and divergence.
#include "engine/health.h"

#include "engine/engine.h"
#include "graph/pairs.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double LEAST_RISE = 3; // near 0, a loss doubles from one batch to the next by chance

// As fractions of the loss of uniform guessing.
static const double HAS_LEARNT = 0.75, KNOWS_NOTHING = 0.95, FAR_WORSE = 1.25;

static bool learns_pairs(const Engine *engine) {
    return objective_sides(engine->model.tuning.objective) == 2;
}

Status health_open(Engine *engine, int64_t slots, Error *error) {
    const ModelFiles *model = &engine->model;
    Health *health = &engine->health;
    int64_t choices = learns_pairs(engine)                            ? 2
                      : model->tuning.objective == OBJECTIVE_CLASSIFY ? model->tuning.classes
                                                                      : model->facts.vocabulary;
    Slot *both = malloc(2 * (size_t)slots * sizeof *both);
    *health = (Health){.guessing = log((double)choices),
                       .best_slots = both,
                       .latest_slots = both ? both + slots : NULL};
    health_restart(health, false);
    return both ? STATUS_OK : FAIL_NO_MEMORY(error);
}

void health_close(Health *health) {
    free(health->best_slots);
    *health = (Health){0};
}

void health_restart(Health *health, bool diverged) {
    *health = (Health){.guessing = health->guessing,
                       .best_slots = health->best_slots,
                       .latest_slots = health->latest_slots,
                       .best_loss = INFINITY,
                       .began_diverged = diverged,
                       .judged = true};
}

static Batch copy_batch(const Batch *batch, Slot *room) {
    memcpy(room, batch->slots, (size_t)batch->rows * (size_t)batch->length * sizeof *room);
    return (Batch){batch->rows, batch->length, room};
}

void health_keep_batch(Health *health, const Batch *batch) {
    health->latest = copy_batch(batch, health->latest_slots);
}

// A checkpoint without a first loss may itself have diverged.
void health_record_step(Engine *engine, double loss, bool weighted) {
    Counters *counters = &engine->counters;
    Health *health = &engine->health;
    if (counters->first_loss == 0 && isfinite(loss) && !weighted)
        counters->first_loss =
            fmax(0, counters->updates == 0 ? loss : fmin(loss, health->guessing));
    if (loss < health->best_loss && !weighted) {
        health->best = copy_batch(&health->latest, health->best_slots);
        health->best_loss = loss;
    }
    health->weighted = weighted;
    health->last_loss = loss;
    health->judged = false;
}

void health_record_evaluation(Engine *engine, double loss) {
    if (isfinite(loss))
        return;
    engine->health.loss = loss;
    engine->health.judged = true;
    engine->counters.diverged = true;
}

// Activations that overflow in an RMS norm become zeros, and so do all the logits.
static bool is_uniform(const Health *health, double loss) {
    return fabs(loss - health->guessing) <= 1e-6 * health->guessing;
}

// A run that was resumed healthy may since have had only harder rows than its first.
static double usual_loss(const Engine *engine) {
    const Health *health = &engine->health;
    double own = health->began_diverged ? 0 : fmin(health->best_loss, health->guessing);
    return fmax(engine->counters.first_loss, own);
}

static bool predicts_tokens(const Engine *engine) {
    return engine->model.tuning.objective == OBJECTIVE_NEXT_TOKEN;
}

// A few pairs or classes often do no better than guessing in a healthy run. Weights may be meant to
// raise the cross entropy.
static bool is_bad(const Engine *engine, double loss) {
    const Health *health = &engine->health;
    double usual = usual_loss(engine);
    if (health->weighted)
        return !isfinite(loss);
    if (!predicts_tokens(engine))
        return !(loss <= 2 * fmax(usual, health->guessing) + LEAST_RISE);
    double limit =
        fmin(fmax(2 * usual, usual + LEAST_RISE), FAR_WORSE * fmax(usual, health->guessing));
    bool had_learnt = health->began_diverged || health->best_loss < HAS_LEARNT * health->guessing;
    return !(loss <= limit) || (had_learnt && loss >= KNOWS_NOTHING * health->guessing) ||
           (is_uniform(health, loss) && !is_uniform(health, engine->counters.first_loss));
}

bool health_step_was_bad(const Engine *engine) {
    return engine->counters.scaler.hopeless_steps > 0 || is_bad(engine, engine->health.last_loss);
}

// Measures the weights' loss on a kept batch. If that has no target, it gives the latest step's.
static Status try_batch(Engine *engine, const Batch *kept, double *loss, Error *error) {
    int64_t terms = 0;
    for (int64_t at = 0; at < (int64_t)kept->rows * kept->length; at++)
        terms += learns_pairs(engine) ? pair_begins(kept->slots, at) && kept->slots[at].weight > 0
                                      : kept->slots[at].target != NO_TARGET;
    TRY(world_combine(engine->world, COMBINE_SUM, &terms, 1, error));
    *loss = engine->health.last_loss;
    if (terms == 0)
        return STATUS_OK;
    double sums[LOSS_SUM_COUNT];
    TRY(runtime_evaluate(engine->runtime, kept, sums, error));
    *loss = sums[LOSS_CROSS_ENTROPY] / (double)terms;
    return STATUS_OK;
}

// The latest rows may just be hard, and the best forgotten in favour of later ones, so both must
// have a bad loss. Each is only part of a step, so a loss that beats guessing needs the latest
// step's to confirm it.
static Status judge(Engine *engine, Error *error) {
    Health *health = &engine->health;
    TRY(try_batch(engine, &health->latest, &health->loss, error));
    bool bad = is_bad(engine, health->loss);
    if (bad && isfinite(health->loss)) {
        double on_best = 0;
        TRY(try_batch(engine, &health->best, &on_best, error));
        bad = is_bad(engine, on_best) &&
              (health_step_was_bad(engine) ||
               (predicts_tokens(engine) &&
                fmin(health->loss, on_best) >= KNOWS_NOTHING * health->guessing));
    }
    engine->counters.diverged = bad || loss_scaler_gave_up(&engine->counters.scaler);
    health->judged = true;
    return STATUS_OK;
}

Status health_judge(Engine *engine, Error *error) {
    return engine->health.judged ? STATUS_OK : engine_alone(engine, judge(engine, error), error);
}

Status health_fail(const Engine *engine, const char *sequel, Error *error) {
    const Counters *counters = &engine->counters;
    const Health *health = &engine->health;
    if (counters->scaler.hopeless_steps > 0)
        error_write(error, "%" PRId64 " steps in a row were skipped as not finite, %s",
                    counters->scaler.hopeless_steps, sequel);
    else if (!isfinite(health->loss))
        error_write(error, "the loss is not finite, %s", sequel);
    else if (health->loss > 0)
        error_write(error, "the loss began at %.4g and is %.4g, where guessing gives %.4g, %s",
                    counters->first_loss, health->loss, health->guessing, sequel);
    else
        error_write(error, "its checkpoint says so, %s", sequel);
    error_prefix(error, "training diverged by step %" PRId64, counters->steps);
    return STATUS_FAILED;
}

// Trained weights without a first loss are from a checkpoint that was never judged.
bool health_is_good(const Engine *engine) {
    const Counters *counters = &engine->counters;
    return !counters->diverged && counters->scaler.hopeless_steps == 0 &&
           (counters->first_loss > 0 || counters->updates == 0 || engine->health.latest.rows > 0);
}
