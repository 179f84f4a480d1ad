// A run's loss, gradient norm and speed, in a fixed space however many steps it has.
#pragma once

#include "report/metrics.h"

#include <stdio.h>

typedef enum { CURVE_LOSS, CURVE_EVAL_LOSS, CURVE_NORM, CURVE_SPEED, CURVE_COUNT } CurveKind;

enum { CURVE_POINTS = 400 };

// The values of some consecutive steps.
typedef struct {
    int64_t count, not_finite; // the rest describes the `count` finite ones
    double step_sum, sum, least, most;
} CurvePoint;

// Empty when zeroed.
typedef struct {
    int64_t first_step, steps_per_point;
    double seconds;      // of all steps
    int64_t tokens;      // likewise
    int64_t peak_memory; // over all parts of a resumed run
    StepMetrics last;
    bool evaluated;
    double held_out; // the latest
    CurvePoint points[CURVE_COUNT][CURVE_POINTS];
} Curves;

void curves_add(Curves *curves, const StepMetrics *metrics); // in rising order of steps
void curves_draw(FILE *out, const Curves *curves);           // as sections of a page
