// Draws one run's curves, with the range of the steps behind each point.
#include "report/curve_plots.h"

#include "report/lines.h"
#include "report/page.h"

#include <inttypes.h>
#include <math.h>

enum { COLOUR_NOT_FINITE = 8, COLOUR_BEST = 10 };

static const struct {
    const char *id, *title, *name;
    AxisUnit unit;
    int32_t colour;
} styles[CURVE_COUNT] = {
    [CURVE_LOSS] = {"loss", "Loss by step", "training", AXIS_NUMBER, 0},
    [CURVE_EVAL_LOSS] = {NULL, NULL, "eval", AXIS_NUMBER, 2},
    [CURVE_LEARNING_RATE] = {"lr", "Learning rate by step", "learning rate", AXIS_NUMBER, 4},
    [CURVE_NORM] = {"norm", "Gradient norm by step", "before clipping", AXIS_NUMBER, 3},
    [CURVE_SPEED] = {"speed", "Speed by step", "tokens a second, prompts included", AXIS_COUNT, 6},
    [CURVE_ACCURACY] = {"accuracy", "Accuracy by step", "training", AXIS_NUMBER, 0},
    [CURVE_EVAL_ACCURACY] = {"eval-accuracy", "Eval accuracy by step", "eval", AXIS_NUMBER, 2},
    [CURVE_EXPERT_LOAD] = {"experts", "Expert load by step", "the busiest, over the mean",
                           AXIS_NUMBER, 4},
};

typedef struct {
    FILE *out;
    const Curves *curves;
    Axis x, y;
} Plot;

static CurvePoint whole_curve(const Curves *curves, CurveKind kind) {
    CurvePoint whole = {0};
    for (int32_t at = 0; at < CURVE_POINTS; at++)
        whole = point_join(whole, curves->points[kind][at]);
    return whole;
}

static void put_vertex(const Plot *plot, bool first, const CurvePoint *point, double value) {
    fprintf(plot->out, "%c%.1f %.0f", first ? 'M' : 'L',
            chart_x(plot->x, point_place(point, BY_STEP)), chart_y(plot->y, value));
}

// Draws consecutive points. The closing "h0" makes a lone point visible.
static void draw_stretch(const Plot *plot, int32_t colour, const CurvePoint *points,
                         int32_t count) {
    if (plot->curves->steps_per_point > 1) {
        fprintf(plot->out, "<path class=\"band c%d\" d=\"", colour);
        for (int32_t at = 0; at < count; at++)
            put_vertex(plot, at == 0, &points[at], points[at].most);
        for (int32_t at = count - 1; at >= 0; at--)
            put_vertex(plot, false, &points[at], points[at].least);
        fputs("Z\"/>\n", plot->out);
    }
    fprintf(plot->out, "<path class=\"curve%s c%d\" d=\"", count == 1 ? " lone" : "", colour);
    for (int32_t at = 0; at < count; at++)
        put_vertex(plot, at == 0, &points[at], point_mean(&points[at]));
    fputs("h0\"/>\n", plot->out);
}

static void draw_line(const Plot *plot, CurveKind kind) {
    const CurvePoint *points = plot->curves->points[kind];
    for (int32_t begin = 0, end = 0; begin < CURVE_POINTS; begin = end + 1) {
        for (end = begin; end < CURVE_POINTS && points[end].count > 0;)
            end++;
        if (end > begin)
            draw_stretch(plot, styles[kind].colour, points + begin, end - begin);
    }
}

// Under each point lies a strip whose tooltip is its value, and a mark if any was not finite.
static void draw_strips(const Plot *plot, CurveKind kind) {
    const Curves *curves = plot->curves;
    for (int32_t at = 0; at < CURVE_POINTS; at++) {
        const CurvePoint *point = &curves->points[kind][at];
        if (point->count + point->not_finite == 0)
            continue;
        int64_t first = curves->first_step + at * curves->steps_per_point;
        int64_t last = size_min(first + curves->steps_per_point - 1, curves->last.step);
        double left = chart_x(plot->x, (double)first - 0.5);
        double width = chart_x(plot->x, (double)last + 0.5) - left;
        if (point->not_finite > 0)
            fprintf(plot->out, "<path class=\"c%d\" d=\"M%.1f %dh%.1fv-30H%.1fZ\"/>",
                    COLOUR_NOT_FINITE, left, CHART_HEIGHT, width, left);
        fprintf(plot->out, "<rect x=\"%.1f\" width=\"%.1f\" height=\"%d\"><title>step %" PRId64,
                left, width, CHART_HEIGHT, first);
        if (last > first)
            fprintf(plot->out, " to %" PRId64, last);
        fprintf(plot->out, ": %s</title></rect>\n",
                axis_text(styles[kind].unit, point->count ? point_mean(point) : NAN).text);
    }
}

static CurvePoint initial_point(const Curves *curves) {
    return point_at_start(curves->has_initial_eval_loss, curves->initial_eval_loss);
}

static void draw_dot(const Plot *plot, CurveKind kind, CurvePoint point) {
    if (point.count > 0)
        fprintf(plot->out,
                "<circle class=\"c%d\" cx=\"%.2f%%\" cy=\"%.1f%%\" r=\"3.5\">"
                "<title>%s, step %.0f: %s</title></circle>\n",
                styles[kind].colour, 100 * axis_fraction(plot->x, point_place(&point, BY_STEP)),
                100 - 100 * axis_fraction(plot->y, point_mean(&point)), styles[kind].name,
                point_place(&point, BY_STEP),
                axis_text(styles[kind].unit, point_mean(&point)).text);
}

// Dots go outside the drawing, which would stretch them.
static void draw_evaluations(const Plot *plot) {
    const Curves *curves = plot->curves;
    if (curves->best_step >= curves->first_step)
        chart_add_mark(plot->out, "mark", plot->x, (double)curves->best_step);
    draw_dot(plot, CURVE_EVAL_LOSS, initial_point(curves));
    for (int32_t at = 0; at < CURVE_POINTS; at++)
        draw_dot(plot, CURVE_EVAL_LOSS, curves->points[CURVE_EVAL_LOSS][at]);
}

static void draw_section(FILE *out, const Curves *curves, CurveKind kind) {
    bool with_eval = kind == CURVE_LOSS && (curves->evaluated || curves->has_initial_eval_loss);
    CurvePoint whole = whole_curve(curves, kind);
    if (with_eval)
        whole = point_join(point_join(whole, initial_point(curves)),
                           whole_curve(curves, CURVE_EVAL_LOSS));
    int64_t first_step = curves->has_initial_eval_loss ? 0 : curves->first_step;
    Plot plot = {
        .out = out,
        .curves = curves,
        .x = {AXIS_COUNT, (double)first_step - 0.5, (double)curves->last.step + 0.5},
        .y = axis_around(styles[kind].unit, kind == CURVE_LOSS ? whole.least : 0, whole.most),
    };
    fprintf(out, "<section id=\"%s\">\n<h2>%s</h2>\n", styles[kind].id, styles[kind].title);
    if (curves->steps_per_point > 1)
        fprintf(out,
                "<p>The line is the mean of %" PRId64 " steps, and the band their range.</p>\n",
                curves->steps_per_point);
    chart_begin(out, styles[kind].title, kind == CURVE_LOSS ? 240 : 130, plot.x);
    chart_add_scale(out, plot.y);
    chart_begin_drawing(out);
    draw_line(&plot, kind);
    draw_strips(&plot, kind);
    chart_end_drawing(out);
    for (int32_t index = 0; index < curves->phase_count; index++)
        chart_add_mark(out, "phase", plot.x, curves->phases[index].by[BY_STEP] + 0.5);
    if (with_eval)
        draw_evaluations(&plot);
    chart_begin_legend(out);
    chart_add_key(out, styles[kind].colour, styles[kind].name, "");
    if (with_eval)
        chart_add_key(out, styles[CURVE_EVAL_LOSS].colour, styles[CURVE_EVAL_LOSS].name, "");
    if (with_eval && curves->best_step > 0) {
        char step[32];
        snprintf(step, sizeof step, "%" PRId64, curves->best_step);
        chart_add_key(out, COLOUR_BEST, "best step", step);
    }
    if (curves->phase_count > 0)
        chart_add_phase_key(out);
    if (whole.not_finite > 0)
        chart_add_key(out, COLOUR_NOT_FINITE, "not finite",
                      axis_text(AXIS_COUNT, (double)whole.not_finite).text);
    fputs("</ul>\n</section>\n", out);
}

static void draw_source_losses(FILE *out, const Curves *curves) {
    Line lines[CURVE_MAX_LINES];
    LineChart chart = {.id = "source-losses", .title = "Eval loss of each source", .lines = lines};
    for (int32_t index = 0; index < curves->sources.count; index++) {
        const SourceCurve *source = &curves->sources.items[index];
        if (source->points) {
            lines[chart.count] = line_of_source(curves, source, source->name, chart.count);
            chart.count++;
        }
    }
    lines_draw(out, &chart, (const Measure[]){BY_STEP}, 1);
}

static void put_source(FILE *out, const Curves *curves, const SourceCurve *source) {
    bool used = source->last_step > 0;
    fputs("<tr><th>", out);
    page_text(out, source->name);
    if (used && source->last_step < curves->last.step)
        fprintf(out, " <small>until step %" PRId64 "</small>", source->last_step);
    fputs("</th>", out);
    chart_put_cell(out, used, AXIS_COUNT, (double)source->tokens);
    chart_put_cell(out, used, AXIS_NUMBER, source->epochs);
    chart_put_cell(out, source->has_initial_loss, AXIS_NUMBER, source->initial_loss);
    chart_put_cell(out, source->evaluated && source->eval_step == curves->eval_step, AXIS_NUMBER,
                   source->loss);
    fputs("</tr>\n", out);
}

static void put_sources(FILE *out, const Curves *curves) {
    if (curves->sources.count == 0)
        return;
    fputs("<section id=\"sources\">\n<h2>Sources</h2>\n", out);
    if (curves->lacks_sources)
        fprintf(out, "<p>These are the first %d. The metrics have all.</p>\n", CURVE_MAX_SOURCES);
    if (curves->source_lines == CURVE_MAX_LINES)
        fprintf(out, "<p>The first %d with an eval loss have a curve.</p>\n", CURVE_MAX_LINES);
    fputs("<table>\n<tr><th>Path</th><th>Tokens</th><th>Epochs</th><th>Eval loss before</th>"
          "<th>Eval loss</th></tr>\n",
          out);
    for (int32_t index = 0; index < curves->sources.count; index++)
        put_source(out, curves, &curves->sources.items[index]);
    fputs("</table>\n</section>\n", out);
}

void curve_plots_draw(FILE *out, const Curves *curves) {
    if (curves->steps_per_point == 0)
        return;
    draw_section(out, curves, CURVE_LOSS);
    if (curves->last.has_accuracy)
        draw_section(out, curves, CURVE_ACCURACY);
    if (curves->last.has_accuracy && curves->evaluated)
        draw_section(out, curves, CURVE_EVAL_ACCURACY);
    draw_source_losses(out, curves);
    put_sources(out, curves);
    draw_section(out, curves, CURVE_LEARNING_RATE);
    draw_section(out, curves, CURVE_NORM);
    if (curves->has_experts)
        draw_section(out, curves, CURVE_EXPERT_LOAD);
    draw_section(out, curves, CURVE_SPEED);
}
