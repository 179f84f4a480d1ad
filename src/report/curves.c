// Downsamples a run's metrics as they come. A point keeps its steps' range beside their mean, so
// that no spike is lost.
#include "report/curves.h"

#include <float.h>
#include <math.h>

CurvePoint point_join(CurvePoint a, CurvePoint b) {
    CurvePoint joined = {
        .count = a.count + b.count,
        .not_finite = a.not_finite + b.not_finite,
        .sum = a.sum + b.sum,
        .least = a.count && (!b.count || a.least < b.least) ? a.least : b.least,
        .most = a.count && (!b.count || a.most > b.most) ? a.most : b.most,
    };
    for (Measure measure = 0; measure < MEASURE_COUNT; measure++)
        joined.place_sum.by[measure] = a.place_sum.by[measure] + b.place_sum.by[measure];
    return joined;
}

// A value beyond a float's range counts as not finite, since it could overflow sums and axes.
static CurvePoint point_of(double value, RunPlace place) {
    return fabs(value) <= FLT_MAX ? (CurvePoint){1, 0, value, value, value, place}
                                  : (CurvePoint){.not_finite = 1};
}

CurvePoint point_at_start(bool known, double value) {
    CurvePoint point = point_of(value, (RunPlace){0});
    return known && point.count > 0 ? point : (CurvePoint){0};
}

static void halve_points(CurvePoint *points) {
    for (int64_t at = 0; points && at < CURVE_POINTS; at++)
        points[at] = at < CURVE_POINTS / 2 ? point_join(points[2 * at], points[2 * at + 1])
                                           : (CurvePoint){0};
}

static void halve(Curves *curves) {
    curves->steps_per_point *= 2;
    for (CurveKind kind = 0; kind < CURVE_COUNT; kind++)
        halve_points(curves->points[kind]);
    for (int32_t index = 0; index < curves->sources.count; index++)
        halve_points(curves->sources.items[index].points);
}

// The value is the last step's.
static void add_value(const Curves *curves, CurvePoint *points, double value) {
    CurvePoint *point = &points[(curves->last.step - curves->first_step) / curves->steps_per_point];
    *point = point_join(*point, point_of(value, curves_end(curves)));
}

const SourceCurve *curves_find_source(const Curves *curves, const char *name) {
    int32_t count = curves->sources.count;
    for (int32_t tried = 0; tried < count; tried++) {
        const SourceCurve *source = &curves->sources.items[(curves->next_source + tried) % count];
        if (strcmp(source->name, name) == 0)
            return source;
    }
    return NULL;
}

// NULL if there is no room for another.
static SourceCurve *take_source(Curves *curves, const char *name) {
    const SourceCurve *known = curves_find_source(curves, name);
    int32_t index = known ? (int32_t)(known - curves->sources.items) : curves->sources.count;
    if (index == CURVE_MAX_SOURCES) {
        curves->lacks_sources = true;
        return NULL;
    }
    if (!known) {
        SourceCurve source = {.name = pool_copy_text(&curves->pool, name)};
        if (!source.name || !ARRAY_PUSH(&curves->pool, &curves->sources, source))
            return NULL;
    }
    curves->next_source = index + 1;
    return &curves->sources.items[index];
}

static SourceCurve *take_evaluated_source(Curves *curves, const char *name) {
    SourceCurve *source = take_source(curves, name);
    if (source && !source->points && curves->source_lines < CURVE_MAX_LINES) {
        source->points = POOL_NEW(&curves->pool, CurvePoint, CURVE_POINTS);
        curves->source_lines += source->points != NULL;
    }
    return source;
}

static void add_sources(Curves *curves, const StepMetrics *metrics) {
    for (int32_t index = 0; index < metrics->source_count; index++) {
        SourceCurve *source = take_source(curves, metrics->sources[index].name);
        if (!source)
            continue;
        source->last_step = metrics->step;
        source->tokens = metrics->sources[index].tokens;
        source->epochs = metrics->sources[index].epochs;
    }
}

static void add_initial_evaluation(Curves *curves, const StepMetrics *metrics) {
    curves->has_initial_eval_loss = true;
    curves->initial_eval_loss = metrics->initial_eval_loss;
    for (int32_t index = 0; index < metrics->eval_loss_count; index++) {
        const NamedLoss *named = &metrics->initial_eval_losses[index];
        SourceCurve *source = take_evaluated_source(curves, named->name);
        if (!source)
            continue;
        source->has_initial_loss = true;
        source->initial_loss = named->loss;
    }
}

static void add_evaluation(Curves *curves, const StepMetrics *metrics) {
    double loss = metrics->eval_loss;
    add_value(curves, curves->points[CURVE_EVAL_LOSS], loss);
    curves->evaluated = true;
    curves->eval_loss = loss;
    curves->eval_step = metrics->step;
    if (isfinite(loss) && (curves->best_step == 0 || loss < curves->best_loss)) {
        curves->best_step = metrics->step;
        curves->best_loss = loss;
    }
    for (int32_t index = 0; index < metrics->eval_loss_count; index++) {
        SourceCurve *source = take_evaluated_source(curves, metrics->eval_losses[index].name);
        if (!source)
            continue;
        source->evaluated = true;
        source->eval_step = metrics->step;
        source->loss = metrics->eval_losses[index].loss;
        if (source->points)
            add_value(curves, source->points, source->loss);
    }
}

void curves_add(Curves *curves, const StepMetrics *metrics) {
    if (curves->steps_per_point == 0) {
        curves->first_step = metrics->step;
        curves->steps_per_point = 1;
    }
    while ((metrics->step - curves->first_step) / curves->steps_per_point >= CURVE_POINTS)
        halve(curves);
    if (metrics->begins_phase && curves->last.step > 0 && curves->phase_count < CURVE_MAX_PHASES)
        curves->phases[curves->phase_count++] = curves_end(curves);
    if (metrics->begins_phase)
        curves->best_step = 0;
    curves->seconds += metrics->seconds;
    curves->tokens += metrics->tokens;
    curves->input_tokens += metrics->input_tokens;
    curves->peak_memory = size_max(curves->peak_memory, metrics->peak_memory);
    curves->last = *metrics;
    curves->last.sources = NULL;
    curves->last.eval_losses = curves->last.initial_eval_losses = NULL;
    curves->last.source_count = curves->last.eval_loss_count = 0;

    add_value(curves, curves->points[CURVE_LOSS], metrics->outcome.loss);
    add_value(curves, curves->points[CURVE_NORM], metrics->outcome.gradient_norm);
    add_value(curves, curves->points[CURVE_SPEED],
              (double)metrics->input_tokens / metrics->seconds);
    add_value(curves, curves->points[CURVE_LEARNING_RATE], metrics->learning_rate);
    if (metrics->has_accuracy)
        add_value(curves, curves->points[CURVE_ACCURACY], metrics->outcome.accuracy);
    if (metrics->has_accuracy && metrics->evaluated)
        add_value(curves, curves->points[CURVE_EVAL_ACCURACY], metrics->eval_accuracy);
    curves->has_experts |= metrics->outcome.experts.present;
    if (metrics->outcome.experts.present)
        add_value(curves, curves->points[CURVE_EXPERT_LOAD], metrics->outcome.experts.most);
    add_sources(curves, metrics);
    if (metrics->has_initial_eval_loss)
        add_initial_evaluation(curves, metrics);
    if (metrics->evaluated)
        add_evaluation(curves, metrics);
}

void curves_free(Curves *curves) {
    pool_free(&curves->pool);
}

Status curves_read(Curves *curves, const char *path, int64_t *skipped_lines, Error *error) {
    MetricsWalk walk = {path, .error = error};
    int64_t steps = 0;
    for (; metrics_next(&walk); steps++)
        curves_add(curves, &walk.metrics);
    *skipped_lines = walk.lines - steps;
    TRY(walk.status);
    return POOL_STATUS(&curves->pool, error);
}
