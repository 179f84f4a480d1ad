// Chooses round values for a chart's axes, and draws them.
#include "report/chart.h"

#include <math.h>

Axis axis_around(AxisUnit unit, double least, double most) {
    double margin = fmax(0.05 * (most - least), 0.01 * fabs(most));
    if (margin < 1e-30)
        margin = 1;
    return (Axis){unit, least >= 0 ? fmax(0, least - margin) : least - margin, most + margin};
}

double axis_fraction(Axis axis, double value) {
    return (value - axis.low) / (axis.high - axis.low);
}

// The multiple of a unit in which a value reads best.
typedef struct {
    double size;
    const char *suffix;
} Multiple;

static Multiple multiple_for(AxisUnit unit, double value) {
    static const Multiple multiples[][7] = {
        [AXIS_NUMBER] = {{1, ""}},
        [AXIS_COUNT] = {{1, ""}, {1e3, "k"}, {1e6, "M"}, {1e9, "B"}, {1e12, "T"}},
        [AXIS_BYTES] =
            {{1, " B"}, {0x1p10, " KiB"}, {0x1p20, " MiB"}, {0x1p30, " GiB"}, {0x1p40, " TiB"}},
        [AXIS_SECONDS] = {{1e-6, " µs"}, {1e-3, " ms"}, {1, " s"}, {60, " min"}, {3600, " h"}},
    };
    const Multiple *multiple = multiples[unit];
    if (unit == AXIS_COUNT && value <= 9999) // 500 reads better than 0.5k
        return *multiple;
    while (multiple[1].suffix && value >= multiple[1].size)
        multiple++;
    return *multiple;
}

static ShortText text_in(Multiple multiple, int digits, double value) {
    ShortText out;
    snprintf(out.text, sizeof out.text, "%.*g%s", digits, value / multiple.size, multiple.suffix);
    return out;
}

ShortText axis_text(AxisUnit unit, double value) {
    if (!isfinite(value))
        return (ShortText){"not finite"};
    return text_in(multiple_for(unit, value), unit == AXIS_SECONDS ? 3 : 4, value);
}

enum { MOST_TICKS = 5 }; // as many as a phone has room for

typedef struct {
    int32_t count;
    double percents[MOST_TICKS];
    ShortText labels[MOST_TICKS];
} Ticks;

static Ticks choose_ticks(Axis axis) {
    Multiple multiple = multiple_for(axis.unit, axis.high);
    double least = (axis.high - axis.low) / multiple.size / (MOST_TICKS - 0.01);
    double power = pow(10, floor(log10(least)));
    double gap = multiple.size * power * (least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
    if (axis.unit == AXIS_COUNT)
        gap = fmax(gap, 1);
    Ticks ticks = {0};
    for (; ticks.count < MOST_TICKS; ticks.count++) {
        double value = (ceil(axis.low / gap) + ticks.count) * gap;
        if (value > axis.high)
            break;
        ticks.percents[ticks.count] = 100 * axis_fraction(axis, value);
        ticks.labels[ticks.count] = value == 0 ? (ShortText){"0"} : text_in(multiple, 7, value);
    }
    return ticks;
}

void chart_begin(FILE *out, const char *label, int32_t pixels_high, Axis x) {
    fprintf(out, "<svg class=\"chart\" height=\"%d\" role=\"img\" aria-label=\"%s\">\n",
            pixels_high, label);
    Ticks ticks = choose_ticks(x);
    for (int32_t index = 0; index < ticks.count; index++) {
        double at = ticks.percents[index];
        fprintf(out,
                "<line x1=\"%.2f%%\" x2=\"%.2f%%\" y2=\"100%%\"/>"
                "<text x=\"%.2f%%\" y=\"100%%\" dy=\"17\" text-anchor=\"middle\">%s</text>\n",
                at, at, at, ticks.labels[index].text);
    }
}

void chart_add_scale(FILE *out, Axis y) {
    Ticks ticks = choose_ticks(y);
    for (int32_t index = 0; index < ticks.count; index++) {
        double at = 100 - ticks.percents[index];
        fprintf(out,
                "<line x2=\"100%%\" y1=\"%.2f%%\" y2=\"%.2f%%\"/>"
                "<text x=\"-8\" y=\"%.2f%%\" dy=\"4\" text-anchor=\"end\">%s</text>\n",
                at, at, at, ticks.labels[index].text);
    }
}

void chart_begin_drawing(FILE *out) {
    fprintf(out, "<svg viewBox=\"0 0 %d %d\" preserveAspectRatio=\"none\">\n", CHART_WIDTH,
            CHART_HEIGHT);
}

void chart_end_drawing(FILE *out) {
    fputs("</svg>\n", out);
}

void chart_add_mark(FILE *out, const char *classes, Axis x, double value) {
    double at = 100 * axis_fraction(x, value);
    fprintf(out, "<line class=\"%s\" x1=\"%.2f%%\" x2=\"%.2f%%\" y2=\"100%%\"/>\n", classes, at,
            at);
}

void chart_begin_legend(FILE *out) {
    fputs("</svg>\n<ul class=\"legend\">\n", out);
}

void chart_add_key(FILE *out, int32_t colour, const char *name, const char *figure) {
    fprintf(out, "<li class=\"c%d\">%s <b>%s</b></li>\n", colour, name, figure);
}

void chart_add_phase_key(FILE *out) {
    fputs("<li class=\"phase\">new phase</li>\n", out);
}

void chart_put_cell(FILE *out, bool known, AxisUnit unit, double value) {
    fprintf(out, "<td>%s</td>", known ? axis_text(unit, value).text : "–");
}
