// Counts the steps in some epochs, and computes the constant, linear and cosine schedules.
#include "job/schedule.h"

#include "base/size.h"

#include <math.h>

Status schedule_make(Schedule *schedule, const Options *options, const Dataset *data,
                     Error *error) {
    *schedule = (Schedule){
        .kind = (ScheduleKind)options->schedule,
        .peak = options_learning_rate(options),
        .floor_ratio = options->min_lr_ratio,
        .warmup_steps = options->warmup_steps,
        .steps = options->steps,
    };
    if (options->steps != AUTO || !data || dataset_facts(data).endless)
        return STATUS_OK;
    double epochs = options->epochs == AUTO ? 1 : options->epochs;
    double steps = epochs * (double)divide_up(dataset_facts(data).rows, options->batch_size);
    if (steps > INT32_MAX)
        return FAIL(error, STATUS_BAD_INPUT, "%g epochs make %.0f steps, too many; give --steps",
                    epochs, steps);
    // 1.1 epochs of 50 steps are 55, though their product in binary is a little more.
    schedule->steps = (int64_t)ceil(steps * (1 - 1e-12));
    return STATUS_OK;
}

Options schedule_chosen_options(const Schedule *schedule, Options chosen) {
    chosen.lr = schedule->peak; // its default depends on a file, which may since have gone
    chosen.steps = schedule->steps;
    if (schedule->steps != AUTO)
        chosen.epochs = AUTO;
    return chosen;
}

double schedule_learning_rate(const Schedule *schedule, int64_t updates) {
    if (updates < schedule->warmup_steps)
        return schedule->peak * ((double)updates / (double)schedule->warmup_steps);
    if (schedule->kind == SCHEDULE_CONSTANT)
        return schedule->peak;
    int64_t span = size_max(1, schedule->steps - schedule->warmup_steps);
    int64_t done = size_min(span, updates - schedule->warmup_steps);
    double factor = schedule->kind == SCHEDULE_LINEAR
                        ? (double)(span - done) / (double)span
                        : 0.5 * (1 + cos(M_PI * ((double)done / (double)span)));
    return schedule->peak * (schedule->floor_ratio + (1 - schedule->floor_ratio) * factor);
}
