// Adds up the routers' reports over micro-batches and ranks.
#include "engine/expert_load.h"

#include <math.h>

// Ranks add integers, in any order. An auxiliary loss is at most the number of experts.
static const double FIXED_POINT = 0x1p40;

static int32_t sum_count(const ExpertSums *sums) {
    return sums->layers * sums->experts + 1;
}

Status expert_sums_create(ExpertSums *sums, const Graph *graph, Pool *pool, Error *error) {
    *sums = (ExpertSums){0};
    for (const Op *op = graph->ops.items; op < graph->ops.items + graph->ops.count; op++) {
        if (op->kind == OP_ROUTE) {
            sums->layers++;
            sums->experts = op->attributes.experts;
        }
    }
    if (sums->layers > 0)
        sums->sums = POOL_NEW(pool, int64_t, sum_count(sums));
    return POOL_STATUS(pool, error);
}

void expert_sums_clear(ExpertSums *sums) {
    if (sums->sums)
        memset(sums->sums, 0, (size_t)sum_count(sums) * sizeof *sums->sums);
}

void expert_sums_add(ExpertSums *sums, Runtime *runtime, double share) {
    const Graph *graph = &runtime_plan(runtime)->model;
    int64_t *sum = sums->sums;
    for (const Op *op = graph->ops.items; sum && op < graph->ops.items + graph->ops.count; op++) {
        if (op->kind == OP_ROUTE) {
            int32_t counts[MAX_EXPERTS] = {0};
            runtime_read_report(runtime, op->outputs[3], counts);
            for (int32_t expert = 0; expert < sums->experts; expert++)
                *sum++ += counts[expert];
        } else if (op->kind == OP_BALANCE) { // if it is not finite, neither is the loss
            float loss = 0;
            runtime_read_report(runtime, op->outputs[0], &loss);
            *sum += isfinite(loss) ? llround(loss * share * FIXED_POINT) : 0;
        }
    }
}

Status expert_sums_finish(ExpertSums *sums, const World *world, ExpertLoad *load, Error *error) {
    if (!sums->sums)
        return STATUS_OK;
    TRY(world_combine(world, COMBINE_SUM, sums->sums, sum_count(sums), error));
    int64_t total = 0, most = 0, least = INT64_MAX, idle = 0;
    for (const int64_t *sum = sums->sums; sum < sums->sums + sum_count(sums) - 1; sum++) {
        total += *sum;
        most = size_max(most, *sum);
        least = size_min(least, *sum);
        idle += *sum == 0;
    }
    double mean = (double)total / (sum_count(sums) - 1); // which is the same in every layer
    *load = (ExpertLoad){.present = true,
                         .most = (double)most / mean,
                         .least = (double)least / mean,
                         .idle = idle,
                         .aux_loss = (double)sums->sums[sum_count(sums) - 1] / FIXED_POINT};
    return STATUS_OK;
}
