// What a person sees while a command works: a bar that redraws itself on a terminal, and plain
// lines elsewhere.
#pragma once

#include "base/progress.h"
#include "report/metrics.h"

#include <stdio.h>

typedef struct {
    double loss, accuracy; // each step's, times its weight
    double weight, input_tokens, seconds;
} StepSums;

typedef struct {
    Progress progress; // for library code
    FILE *out;         // stdout or stderr; NULL shows nothing, as on every rank but the first
    bool terminal, unicode;
    bool bar_visible;
    double drawn_at; // the latest bar or progress line, in clock_seconds

    char task[128];
    double task_began;

    int64_t log_every; // the owner may set it; below 1, the log's lines go by the clock
    int64_t steps_shown;
    double step_seconds, tokens_per_second; // running means
    int32_t brevity;                        // of the steps' lines, which only ever get briefer
    int columns;                            // that they were fitted to
    StepSums unlogged;                      // since the log's last line, if that is thinned
} Display;

void display_open(Display *display, FILE *out); // it must not move afterwards
void display_clear(Display *display);           // removes the bar, before other output

void display_line(Display *display, const char *format, ...) PRINTF_LIKE(2);

// What a step's line shows besides its metrics.
typedef struct {
    int64_t steps;
    bool last;   // of the run, which may end early
    bool pauses; // the command ends here, and the run does not
    bool evaluated;
    double eval_loss;          // the latest
    double other_seconds_left; // in the evaluations and checkpoints to come
} RunView;

void display_step(Display *display, const StepMetrics *metrics, const RunView *run);
