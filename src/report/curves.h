// A run's losses, learning rate, gradient norm, speed and sources, in a bounded space however many
// steps it has.
#pragma once

#include "report/metrics.h"

typedef enum {
    CURVE_LOSS,
    CURVE_EVAL_LOSS,
    CURVE_LEARNING_RATE,
    CURVE_NORM,
    CURVE_SPEED,
    CURVE_ACCURACY,
    CURVE_EVAL_ACCURACY,
    CURVE_EXPERT_LOAD,
    CURVE_COUNT
} CurveKind;

enum {
    CURVE_POINTS = 400,
    CURVE_MAX_PHASES = 64,               // later ones get no mark
    CURVE_MAX_SOURCES = 4 * MAX_SOURCES, // over all phases
    CURVE_MAX_LINES = 40,                // in one chart
};

// How far a run has come, by each measure.
typedef enum { BY_STEP, BY_TOKENS, BY_TIME, MEASURE_COUNT } Measure;
typedef struct {
    double by[MEASURE_COUNT];
} RunPlace;

// A point summarizes the values of some consecutive steps.
typedef struct {
    int64_t count, not_finite; // the other members describe the `count` finite ones
    double sum, least, most;
    RunPlace place_sum;
} CurvePoint;

// A path of --data, of --eval-data or of both. Its figures are the latest.
typedef struct {
    const char *name;
    int64_t last_step; // that drew rows from it; 0 if none did
    int64_t tokens;
    double epochs;
    bool evaluated, has_initial_loss;
    double loss, initial_loss;
    int64_t eval_step;  // of `loss`
    CurvePoint *points; // of its eval loss, for the first CURVE_MAX_LINES that have one; or NULL
} SourceCurve;

// A zeroed one is empty.
typedef struct {
    Pool pool; // if it has failed, some sources are missing
    int64_t first_step, steps_per_point;
    double seconds;       // summed over all steps
    int64_t tokens;       // summed over all steps
    int64_t input_tokens; // summed over all steps
    int64_t peak_memory;  // over all parts of a resumed run
    StepMetrics last;     // without its arrays
    bool evaluated, has_initial_eval_loss, has_experts;
    double initial_eval_loss, eval_loss; // the latest
    int64_t eval_step;                   // of that
    // The lowest eval loss of the latest phase, and 0 for its step if there is none. A run sets its
    // own, as metrics may hold losses on other rows.
    int64_t best_step;
    double best_loss;
    CurvePoint points[CURVE_COUNT][CURVE_POINTS];
    RunPlace phases[CURVE_MAX_PHASES]; // where the run was before each new phase
    int32_t phase_count;
    ARRAY(SourceCurve) sources; // in the order in which they appeared
    int32_t source_lines;       // how many of them have points
    int32_t next_source;        // where a search begins, since lines repeat their order
    bool lacks_sources;         // there were more than CURVE_MAX_SOURCES
} Curves;

void curves_add(Curves *curves, const StepMetrics *metrics); // in rising order of steps
void curves_free(Curves *curves);

// Adds all the steps of a metrics file, and counts the lines that could not be used.
Status curves_read(Curves *curves, const char *path, int64_t *skipped_lines, Error *error);

const SourceCurve *curves_find_source(const Curves *curves, const char *name); // or NULL

CurvePoint point_join(CurvePoint a, CurvePoint b);
CurvePoint point_at_start(bool known, double value); // before step 1; empty unless it can be drawn

static inline double point_mean(const CurvePoint *point) {
    return point->sum / (double)point->count;
}

static inline double point_place(const CurvePoint *point, Measure measure) {
    return point->place_sum.by[measure] / (double)point->count;
}

static inline RunPlace curves_end(const Curves *curves) {
    return (RunPlace){{(double)curves->last.step, (double)curves->tokens, curves->seconds}};
}
