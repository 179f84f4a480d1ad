// The learning rate at each update, as in transformers' schedules with warm-up.
#pragma once

#include "options/options.h"

typedef struct {
    ScheduleKind kind;
    double peak;
    double floor_ratio; // of the peak, reached after `steps` updates
    int64_t warmup_steps, steps;
} Schedule;

// `updates` counts those completed, so with warm-up the first update's rate is 0.
double schedule_rate(const Schedule *schedule, int64_t updates);
