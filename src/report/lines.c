// Draws several curves on one scale, which a curve that diverges does not stretch.
#include "report/lines.h"

#include "report/page.h"

#include <math.h>
#include <stdlib.h>

_Static_assert(CURVE_MAX_LINES <= 2 * PAGE_LINE_COLOURS, "a colour has a plain and a dashed line");

enum { MOST_DOTS = 30 }; // a line with more points shows none of them apart

static const struct {
    const char *name;
    AxisUnit unit;
} measure_styles[MEASURE_COUNT] = {
    [BY_STEP] = {"by step", AXIS_COUNT},
    [BY_TOKENS] = {"by tokens", AXIS_COUNT},
    [BY_TIME] = {"by time", AXIS_SECONDS},
};

ShortText line_classes(int32_t style) {
    ShortText out;
    snprintf(out.text, sizeof out.text, "l%d%s", style % PAGE_LINE_COLOURS,
             style < PAGE_LINE_COLOURS ? "" : " dashed");
    return out;
}

Line line_of_source(const Curves *run, const SourceCurve *source, const char *name, int32_t style) {
    return (Line){
        .name = name,
        .style = style,
        .run = run,
        .start = point_at_start(source->has_initial_loss, source->initial_loss),
        .points = source->points,
        .figure = source->evaluated ? axis_text(AXIS_NUMBER, source->loss) : (ShortText){""},
    };
}

// A line's points go from -1, its start.
static CurvePoint point_at(const Line *line, int32_t at) {
    if (at < 0)
        return line->start;
    int32_t group = line->smoothing + 1;
    CurvePoint point = {0};
    for (int32_t part = at * group; part < (at + 1) * group && part < CURVE_POINTS; part++)
        point = point_join(point, line->points[part]);
    return point;
}

// Gives the finite values after the start, and their number.
static int32_t list_values(const Line *line, double values[CURVE_POINTS]) {
    int32_t count = 0;
    for (int32_t at = 0; at < CURVE_POINTS; at++) {
        CurvePoint point = point_at(line, at);
        if (point.count > 0)
            values[count++] = point_mean(&point);
    }
    return count;
}

static int compare_reals(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double quantile(double *values, int32_t count, double share) {
    qsort(values, (size_t)count, sizeof *values, compare_reals);
    return values[(int32_t)(share * (count - 1))];
}

// Finds the value above which a curve has run away: well above what is high for the median line,
// and above where any line began, unless that began far off too.
static double find_ceiling(const LineChart *chart) {
    double values[CURVE_POINTS], firsts[CURVE_MAX_LINES], highs[CURVE_MAX_LINES];
    int32_t count = 0;
    for (const Line *line = chart->lines; line < chart->lines + chart->count; line++) {
        int32_t value_count = list_values(line, values);
        if (value_count > 0) {
            firsts[count] = line->start.count > 0 ? line->start.sum : values[0];
            highs[count++] = quantile(values, value_count, 0.95);
        }
    }
    double usual = count > 0 ? quantile(highs, count, 0.5) : 0;
    if (usual <= 0)
        return INFINITY;
    double ceiling = (chart->spread ? 200 : 2) * usual;
    for (int32_t index = 0; index < count; index++)
        if (firsts[index] <= 20 * usual)
            ceiling = fmax(ceiling, 1.1 * firsts[index]);
    return ceiling;
}

typedef struct {
    Axis axis;
    bool clips_values, lacks_starts;
} Scale;

// The loss of random weights would leave the later ones only a strip, so a start counts only if it
// takes no more than half of the height, or if there is no course to show without it.
static Scale choose_scale(const LineChart *chart) {
    double ceiling = find_ceiling(chart), values[CURVE_POINTS];
    double least = INFINITY, most = -INFINITY, highest = -INFINITY, highest_start = -INFINITY;
    int32_t longest = 0;
    for (const Line *line = chart->lines; line < chart->lines + chart->count; line++) {
        int32_t count = list_values(line, values);
        longest = count > longest ? count : longest;
        for (int32_t at = 0; at < count; at++) {
            least = fmin(least, values[at]);
            most = values[at] <= ceiling ? fmax(most, values[at]) : most;
            highest = fmax(highest, values[at]);
        }
    }
    double reach = longest > 2 ? 2 * most - least : INFINITY;
    for (const Line *line = chart->lines; line < chart->lines + chart->count; line++) {
        if (line->start.count == 0)
            continue;
        least = fmin(least, line->start.sum);
        most = line->start.sum <= reach ? fmax(most, line->start.sum) : most;
        highest_start = fmax(highest_start, line->start.sum);
    }
    if (least > most)
        least = most = 0;
    Axis axis = axis_around(chart->unit, chart->from_zero ? fmin(0, least) : least, most);
    return (Scale){axis, highest > axis.high, highest_start > axis.high};
}

typedef struct {
    FILE *out;
    Measure measure;
    Axis x, y;
} Frame;

static double shown_value(const Frame *frame, const CurvePoint *point) {
    return fmin(point_mean(point), frame->y.high);
}

// Values that are not finite break a line. "h0" makes a lone point visible.
static void draw_path(const Frame *frame, const Line *line, bool dots) {
    fprintf(frame->out, "<path class=\"curve%s\" d=\"", dots ? " lone" : "");
    bool joined = false;
    for (int32_t at = line->start.sum > frame->y.high ? 0 : -1; at < CURVE_POINTS; at++) {
        CurvePoint point = point_at(line, at);
        if (point.count > 0)
            fprintf(frame->out, "%c%.1f %.0f%s", joined ? 'L' : 'M',
                    chart_x(frame->x, point_place(&point, frame->measure)),
                    chart_y(frame->y, shown_value(frame, &point)), joined ? "" : "h0");
        joined = !dots && (point.count > 0 || (joined && point.not_finite == 0));
    }
    fputs("\"/>", frame->out);
}

static void draw_line(const Frame *frame, const Line *line) {
    double values[CURVE_POINTS];
    fprintf(frame->out, "<g class=\"series %s\"><title>", line_classes(line->style).text);
    page_text(frame->out, line->name);
    fputs("</title>", frame->out);
    draw_path(frame, line, false);
    if (list_values(line, values) <= MOST_DOTS)
        draw_path(frame, line, true);
    fputs("</g>\n", frame->out);
}

// The last finite point of a line that goes on with values that are not finite, or an empty one.
static CurvePoint find_break(const Line *line) {
    bool broken = false, diverged = !isfinite(line->run->last.outcome.loss);
    for (int32_t at = CURVE_POINTS - 1; at >= -1; at--) {
        CurvePoint point = point_at(line, at);
        broken = broken || (point.not_finite > 0 && (point.count == 0 || diverged));
        if (point.count > 0)
            return broken ? point : (CurvePoint){0};
    }
    return (CurvePoint){0};
}

// These go outside the drawing, which would stretch them. Lines of one run share their phases.
static void draw_marks(const Frame *frame, const LineChart *chart) {
    bool one_run = chart->lines[0].run == chart->lines[chart->count - 1].run;
    for (const Line *line = chart->lines; line < chart->lines + chart->count; line++) {
        char classes[64];
        snprintf(classes, sizeof classes, "phase %s", line_classes(line->style).text);
        bool shows_phases = !one_run || line == chart->lines;
        for (int32_t index = 0; shows_phases && index < line->run->phase_count; index++)
            chart_add_mark(frame->out, one_run ? "phase" : classes, frame->x,
                           line->run->phases[index].by[frame->measure]);
        CurvePoint last = find_break(line);
        if (last.count > 0)
            fprintf(frame->out,
                    "<text class=\"cross %s\" x=\"%.2f%%\" y=\"%.1f%%\" dy=\"7\">×</text>\n",
                    line_classes(line->style).text,
                    100 * axis_fraction(frame->x, point_place(&last, frame->measure)),
                    100 - 100 * axis_fraction(frame->y, shown_value(frame, &last)));
    }
}

static void draw_chart(FILE *out, const LineChart *chart, Measure measure, Axis y) {
    double end = 0;
    for (int32_t index = 0; index < chart->count; index++)
        end = fmax(end, curves_end(chart->lines[index].run).by[measure]);
    Frame frame = {out, measure, {measure_styles[measure].unit, 0, end > 1e-9 ? end : 1}, y};
    char label[128];
    snprintf(label, sizeof label, "%s %s", chart->title, measure_styles[measure].name);
    fputs("<div>\n", out);
    chart_begin(out, label, chart->from_zero ? 150 : 300, frame.x);
    chart_add_scale(out, y);
    chart_begin_drawing(out);
    for (int32_t index = 0; index < chart->count; index++)
        draw_line(&frame, &chart->lines[index]);
    chart_end_drawing(out);
    draw_marks(&frame, chart);
    fprintf(out, "</svg>\n<p>%s</p>\n</div>\n", measure_styles[measure].name);
}

static void put_legend(FILE *out, const LineChart *chart) {
    bool phases = false, breaks = false;
    fputs("<ul class=\"legend\">\n", out);
    for (const Line *line = chart->lines; line < chart->lines + chart->count; line++) {
        fprintf(out, "<li class=\"key %s\">", line_classes(line->style).text);
        page_text(out, line->name);
        fprintf(out, " <b>%s</b></li>\n", line->figure.text);
        phases = phases || line->run->phase_count > 0;
        breaks = breaks || find_break(line).count > 0;
    }
    if (phases)
        chart_add_phase_key(out);
    if (breaks)
        fputs("<li class=\"broken\">not finite from here on</li>\n", out);
    fputs("</ul>\n", out);
}

void lines_draw(FILE *out, const LineChart *chart, const Measure *measures, int32_t measure_count) {
    if (chart->count == 0)
        return;
    Scale scale = choose_scale(chart);
    Axis y = scale.axis;
    fprintf(out, "<section id=\"%s\">\n<h2>%s", chart->id, chart->title);
    if (chart->subject) {
        fputc(' ', out);
        page_text(out, chart->subject);
    }
    fputs("</h2>\n", out);
    if (scale.lacks_starts)
        fputs("<p>The loss before training lies above the chart.</p>\n", out);
    if (scale.clips_values)
        fprintf(out, "<p>Values above %s are drawn along the top.</p>\n",
                axis_text(y.unit, y.high).text);
    fputs("<div class=\"charts\">\n", out);
    for (int32_t index = 0; index < measure_count; index++)
        draw_chart(out, chart, measures[index], y);
    fputs("</div>\n", out);
    put_legend(out, chart);
    fputs("</section>\n", out);
}
