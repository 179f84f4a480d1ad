// The axes of an SVG chart on a page. Its drawing stretches to any width, and its text does not.
#pragma once

#include "base/text.h"

#include <stdio.h>

enum { CHART_WIDTH = 500, CHART_HEIGHT = 1000 }; // of the drawing, whose origin is at the top left

typedef enum { AXIS_NUMBER, AXIS_COUNT, AXIS_BYTES, AXIS_SECONDS } AxisUnit;

typedef struct {
    AxisUnit unit;
    double low, high; // finite, and not equal
} Axis;

// The axis for some finite values, with room around them. One that starts at 0 stays there.
Axis axis_around(AxisUnit unit, double least, double most);
double axis_fraction(Axis axis, double value);    // from 0 at `low` to 1 at `high`
ShortText axis_text(AxisUnit unit, double value); // "2.718", "1.5M", "1.5 GiB", "20 ms"

static inline double chart_x(Axis axis, double value) {
    return CHART_WIDTH * axis_fraction(axis, value);
}

static inline double chart_y(Axis axis, double value) {
    return CHART_HEIGHT * (1 - axis_fraction(axis, value));
}

// Call these in order. Outside the drawing, coordinates are percentages; within it, they are
// those of chart_x and chart_y. `label` and a legend's `name` are trusted text.
void chart_begin(FILE *out, const char *label, int32_t pixels_high, Axis x);
void chart_add_scale(FILE *out, Axis y); // optional
void chart_begin_drawing(FILE *out);
void chart_end_drawing(FILE *out);
void chart_add_mark(FILE *out, const char *classes, Axis x, double value); // an upright line
void chart_begin_legend(FILE *out); // ends the chart, and opens a list that the caller closes

// Adds an item to the legend, for what has the class c<colour>, from c0 to c10.
void chart_add_key(FILE *out, int32_t colour, const char *name, const char *figure);
void chart_add_phase_key(FILE *out); // for the marks of the class "phase"

// A table's cell with a figure as on an axis, or a dash if there is none.
void chart_put_cell(FILE *out, bool known, AxisUnit unit, double value);
