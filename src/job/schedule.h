// The run's length, the steps between evaluations and between saves, and the learning rate at each
// update, as in transformers' schedules.
#pragma once

#include "checkpoint/run_record.h"

enum { SECONDS_BETWEEN_SAVES = 15 * 60 }; // by the clock

typedef struct {
    ScheduleKind kind;
    double peak;
    double floor_ratio; // of the peak, reached after `steps` updates
    int64_t warmup_steps;
    int64_t decay_steps; // of SCHEDULE_WSD
    int64_t steps;       // AUTO if neither --steps nor the data gives an end

    // In a run of some tokens, the steps before its latest phase count as `shift` more, as if they
    // had had this phase's size. So the learning rate goes on from where it was.
    int64_t phase_step, shift;

    int64_t epoch_steps; // 0 if there is no data, or it has no end
    int64_t eval_every;  // in steps; 0 for never
    int64_t save_every;  // likewise, or AUTO to go by the clock
} Schedule;

// `options` have their --seq-len, and `data` may have no source. --epochs count from the phase's
// start, and --steps and --tokens from the run's.
Status schedule_make(Schedule *schedule, const Options *options, const Mixture *data, Phase phase,
                     Error *error);

// Returns the options with the schedule's --steps, --lr, --warmup-steps and --eval-every.
Options schedule_chosen_options(const Schedule *schedule, Options chosen);

// Whether the run may save after `step` and before its last, if a step takes about `seconds`.
bool schedule_saves_on_the_way(const Schedule *schedule, const Options *options, int64_t step,
                               double seconds);

// `updates` counts those completed, so with warm-up the first update's learning rate is 0.
double schedule_learning_rate(const Schedule *schedule, int64_t updates);
