// Charts that lay several curves over each other: those of runs, or of one run's sources.
#pragma once

#include "report/chart.h"
#include "report/curves.h"

typedef struct {
    const char *name; // any bytes
    int32_t style;    // below CURVE_MAX_LINES
    const Curves *run;
    CurvePoint start;         // before the first step; may be empty
    const CurvePoint *points; // CURVE_POINTS of them
    int32_t smoothing;        // how many more of them are joined with each that is drawn
    ShortText figure;         // for the legend; may be empty
} Line;

typedef struct {
    const char *id, *title; // trusted text
    const char *subject;    // follows the title; any bytes, or NULL
    AxisUnit unit;
    bool from_zero;
    bool spread; // lines may well be far apart, as learning rates are
    const Line *lines;
    int32_t count; // at most CURVE_MAX_LINES
} LineChart;

// The source must have points.
Line line_of_source(const Curves *run, const SourceCurve *source, const char *name, int32_t style);

// Writes a section with a chart for each measure, unless there are no lines.
void lines_draw(FILE *out, const LineChart *chart, const Measure *measures, int32_t measure_count);

ShortText line_classes(int32_t style); // of a line, and of anything that shows its key
