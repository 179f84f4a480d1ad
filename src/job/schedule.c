// Learning-rate schedules.
#include "job/schedule.h"

#include "base/size.h"

#include <math.h>

double schedule_rate(const Schedule *schedule, int64_t updates) {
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
