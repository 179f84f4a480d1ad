// Lays out a comparison: results, the options that differ, and all runs' curves.
#include "report/comparison.h"

#include "options/table.h"
#include "report/lines.h"
#include "report/page.h"

#include <inttypes.h>
#include <math.h>

enum { SMOOTH_POINTS = 100 }; // with more, one run's noise hides the others

typedef struct {
    FILE *out;
    const ComparedRun *runs;
    int32_t count;
    size_t shared; // bytes at the start of all their paths, which the names leave out
} Comparison;

// Counts only whole folders, and leaves each run a name.
static size_t shared_start(const ComparedRun *runs, int32_t count) {
    size_t shared = 0;
    for (size_t at = 0; runs[0].path[at]; at++) {
        bool ends_folder = at > 0 && runs[0].path[at] == '/';
        for (const ComparedRun *run = runs; run < runs + count; run++) {
            if (run->path[at] != runs[0].path[at])
                return shared;
            ends_folder = ends_folder && run->path[at + strspn(run->path + at, "/")];
        }
        shared = ends_folder ? at + 1 : shared;
    }
    return shared;
}

static const char *name_of(const Comparison *all, int32_t index) {
    return all->runs[index].path + all->shared;
}

static void put_name(const Comparison *all, int32_t index) {
    fprintf(all->out, "<th class=\"key %s\">", line_classes(index).text);
    page_text(all->out, name_of(all, index));
    fputs("</th>", all->out);
}

static void put_result(const Comparison *all, int32_t index) {
    FILE *out = all->out;
    const Options *options = all->runs[index].options;
    const Curves *curves = &all->runs[index].curves;
    int64_t step = curves->last.step;
    fputs("<tr>", out);
    put_name(all, index);
    fprintf(out, "<td>%" PRId64, step);
    if (options && options->steps > step)
        fprintf(out, " <small>of %" PRId64 "</small>", options->steps);
    if (curves->first_step > 1)
        fprintf(out, " <small>from %" PRId64 "</small>", curves->first_step);
    fputs("</td>", out);
    chart_put_cell(out, step > 0, AXIS_COUNT, (double)curves->tokens);
    chart_put_cell(out, curves->seconds > 0, AXIS_SECONDS, curves->seconds);
    chart_put_cell(out, curves->seconds > 0, AXIS_COUNT,
                   (double)curves->input_tokens / curves->seconds);
    chart_put_cell(out, step > 0, AXIS_NUMBER, curves->last.outcome.loss);
    chart_put_cell(out, curves->evaluated, AXIS_NUMBER, curves->eval_loss);
    if (curves->best_step > 0)
        fprintf(out, "<td>%s</td><td>%" PRId64 "</td></tr>\n",
                axis_text(AXIS_NUMBER, curves->best_loss).text, curves->best_step);
    else
        fputs("<td>–</td><td>–</td></tr>\n", out);
}

static void put_results(const Comparison *all) {
    fputs(
        "<section id=\"results\">\n<h2>Results</h2>\n<table>\n"
        "<tr><th>Run</th><th>Steps</th><th>Tokens</th><th>Time</th><th>Tokens/s</th>"
        "<th>Last loss</th><th>Last eval loss</th><th>Best eval loss</th><th>Best step</th></tr>\n",
        all->out);
    for (int32_t index = 0; index < all->count; index++)
        put_result(all, index);
    fputs("</table>\n</section>\n", all->out);
}

// Unless it was given, the limit is the memory that happened to be free.
static bool is_chance(const Option *option, const Options *options) {
    return strcmp(option->name, "memory-limit") == 0 && !options_given(options, option->name);
}

static bool runs_differ_in(const Comparison *all, const Option *option) {
    if (text_is_among(option->name, (const char *const[]){"out", "overwrite", NULL}))
        return false;
    const Options *first = NULL;
    for (const ComparedRun *run = all->runs; run < all->runs + all->count; run++) {
        if (!run->options || !option_is_recorded(option, run->options))
            continue;
        first = first ? first : run->options;
        bool chance = is_chance(option, first);
        if (chance != is_chance(option, run->options) ||
            (!chance && !option_is_same(option, first, run->options)))
            return true;
    }
    return false;
}

static void put_value(FILE *out, const Option *option, const Options *options) {
    fputs("<td>", out);
    const void *field = options ? option_field(option, options) : NULL;
    if (!options) {
        fputs("<small>not known</small>", out);
    } else if (is_chance(option, options)) {
        fputs("auto", out);
    } else if (option_holds_text(option)) {
        Names texts = option_texts(option, options);
        fputs(texts.count == 0 ? "–" : "", out);
        for (int32_t item = 0; item < texts.count; item++) {
            fputs("<div>", out);
            page_text(out, texts.items[item]);
            fputs("</div>", out);
        }
    } else if (option->kind == VALUE_BYTES && *(const int64_t *)field > 0) {
        page_text(out, text_bytes(*(const int64_t *)field).text);
    } else {
        page_text(out, option_format_briefly(option, options).text);
    }
    fputs("</td>", out);
}

static void put_row_for_each_run(const Comparison *all, const Option **differing, int32_t count) {
    fputs("<tr><th>Run</th>", all->out);
    for (int32_t column = 0; column < count; column++)
        fprintf(all->out, "<th>--%s</th>", differing[column]->name);
    for (int32_t index = 0; index < all->count; index++) {
        fputs("</tr>\n<tr>", all->out);
        put_name(all, index);
        for (int32_t column = 0; column < count; column++)
            put_value(all->out, differing[column], all->runs[index].options);
    }
}

static void put_row_for_each_option(const Comparison *all, const Option **differing,
                                    int32_t count) {
    fputs("<tr><th>Option</th>", all->out);
    for (int32_t index = 0; index < all->count; index++)
        put_name(all, index);
    for (int32_t row = 0; row < count; row++) {
        fprintf(all->out, "</tr>\n<tr><th>--%s</th>", differing[row]->name);
        for (int32_t index = 0; index < all->count; index++)
            put_value(all->out, differing[row], all->runs[index].options);
    }
}

// Returns how many runs' options are known.
static int32_t note_unknown_options(const Comparison *all) {
    int32_t unknown = 0;
    for (int32_t index = 0; index < all->count; index++) {
        if (all->runs[index].options)
            continue;
        fputs(unknown++ == 0 ? "<p>The options are not known for " : ", ", all->out);
        page_text(all->out, name_of(all, index));
    }
    fputs(unknown > 0 ? ".</p>\n" : "", all->out);
    return all->count - unknown;
}

// The table is turned so that it is no wider than it is long.
static void put_differences(const Comparison *all) {
    const Option *differing[MAX_OPTIONS];
    int32_t count = 0;
    for (const Option *option = option_table; option < option_table + option_count; option++)
        if (runs_differ_in(all, option))
            differing[count++] = option;
    fputs("<section id=\"options\">\n<h2>Options that differ</h2>\n", all->out);
    int32_t known = note_unknown_options(all);
    if (count > 0) {
        fputs("<table class=\"values\">\n", all->out);
        (count > all->count ? put_row_for_each_option : put_row_for_each_run)(all, differing,
                                                                              count);
        fputs("</tr>\n</table>\n", all->out);
    } else if (known > 1) {
        fprintf(all->out, "<p>The %s have the same options.</p>\n",
                known < all->count ? "others" : "runs");
    }
    fputs("</section>\n", all->out);
}

static const Measure measures[] = {BY_TOKENS, BY_TIME};

static void draw_curves(const Comparison *all, CurveKind kind, LineChart chart) {
    Line lines[COMPARISON_MAX_RUNS];
    chart.lines = lines;
    for (int32_t index = 0; index < all->count; index++) {
        const Curves *curves = &all->runs[index].curves;
        Line line = {name_of(all, index), index, curves, .points = curves->points[kind]};
        bool shown = curves->last.step > 0;
        if (kind == CURVE_EVAL_LOSS) {
            shown = curves->evaluated || curves->has_initial_eval_loss;
            line.start = point_at_start(curves->has_initial_eval_loss, curves->initial_eval_loss);
            if (curves->evaluated)
                line.figure = axis_text(AXIS_NUMBER, curves->eval_loss);
        } else if (shown) {
            int64_t last_point = (curves->last.step - curves->first_step) / curves->steps_per_point;
            line.smoothing = (int32_t)(last_point / SMOOTH_POINTS);
        }
        if (shown)
            lines[chart.count++] = line;
    }
    lines_draw(all->out, &chart, measures, COUNT_OF(measures));
}

static void draw_source(const Comparison *all, const char *name, int32_t number) {
    char id[32];
    snprintf(id, sizeof id, "source-%d", number);
    Line lines[COMPARISON_MAX_RUNS];
    LineChart chart = {id, "Eval loss of", name, .lines = lines};
    for (int32_t index = 0; index < all->count; index++) {
        const Curves *curves = &all->runs[index].curves;
        const SourceCurve *source = curves_find_source(curves, name);
        if (source && source->points)
            lines[chart.count++] = line_of_source(curves, source, name_of(all, index), index);
    }
    lines_draw(all->out, &chart, measures, COUNT_OF(measures));
}

static void draw_sources(const Comparison *all) {
    const char *drawn[CURVE_MAX_LINES + 1] = {0};
    int32_t count = 0;
    bool lacks_some = false;
    for (const ComparedRun *run = all->runs; run < all->runs + all->count; run++)
        for (int32_t index = 0; index < run->curves.sources.count; index++) {
            const SourceCurve *source = &run->curves.sources.items[index];
            if (!source->evaluated && !source->has_initial_loss)
                continue;
            bool is_new = !text_is_among(source->name, drawn);
            if (!source->points || (is_new && count == CURVE_MAX_LINES)) {
                lacks_some = true;
            } else if (is_new) {
                drawn[count++] = source->name;
                draw_source(all, source->name, count);
            }
        }
    if (lacks_some)
        fprintf(all->out, "<p>Only the first %d sources are drawn. The metrics have all.</p>\n",
                CURVE_MAX_LINES);
}

static void put_introduction(const Comparison *all) {
    fputs("<p>", all->out);
    if (all->shared > 0) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)all->shared, all->runs[0].path);
        fputs("Names are relative to <b>", all->out);
        page_text(all->out, folder);
        fputs("</b>. ", all->out);
    }
    fprintf(all->out,
            "Tokens are those trained on, and the speed counts prompts too. Time is that of the "
            "steps, without evaluations and saves. Beyond %d steps, a point is the mean of "
            "several. Point at a name to pick out its lines.</p>\n",
            SMOOTH_POINTS);
}

Status comparison_write(const char *path, bool overwrite, const ComparedRun *runs, int32_t count,
                        Error *error) {
    Comparison all = {NULL, runs, count, shared_start(runs, count)};
    char title[32];
    snprintf(title, sizeof title, "%d runs", count);
    Page page;
    TRY(page_begin(&page, PAGE_OF_COMPARISON, count == 1 ? name_of(&all, 0) : title, error));
    all.out = page.out;
    put_introduction(&all);
    put_results(&all);
    if (count > 1)
        put_differences(&all);
    draw_curves(&all, CURVE_LOSS, (LineChart){.id = "loss", .title = "Training loss"});
    draw_curves(&all, CURVE_EVAL_LOSS, (LineChart){.id = "eval", .title = "Eval loss"});
    draw_sources(&all);
    draw_curves(&all, CURVE_LEARNING_RATE,
                (LineChart){"lr", "Learning rate", .from_zero = true, .spread = true});
    draw_curves(&all, CURVE_NORM, (LineChart){"norm", "Gradient norm", .from_zero = true});
    draw_curves(&all, CURVE_SPEED,
                (LineChart){"speed", "Speed in tokens/s", .unit = AXIS_COUNT, .from_zero = true,
                            .spread = true});
    return page_end(&page, STATUS_OK, path, overwrite, error);
}
