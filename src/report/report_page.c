// Lays out the page: totals, a run's curves, the plan's plots, and the options.
#include "report/report_page.h"

#include "base/path.h"
#include "options/table.h"
#include "report/chart.h"
#include "report/curve_plots.h"
#include "report/page.h"
#include "report/plan_plots.h"

#include <inttypes.h>
#include <stdlib.h>

#define OPTIONS_OPENING "<!-- The run's options: "

enum { LARGEST_PAGE = 64 << 20 };

static void put_total(FILE *out, const char *label, ShortText figure) {
    fprintf(out, "<div><dt>%s</dt><dd>%s</dd></div>\n", label, figure.text);
}

static void put_run_totals(FILE *out, const Options *options, const Curves *curves) {
    const StepMetrics *last = &curves->last;
    if (last->step == 0) {
        fputs("<p>No steps are recorded yet.</p>\n", out);
        return;
    }
    fprintf(out, "<p>After step %" PRId64 " of %" PRId64 "</p>\n<dl class=\"totals\">\n",
            last->step, options->steps);
    put_total(out, "Last step's loss", axis_text(AXIS_NUMBER, last->outcome.loss));
    if (curves->has_initial_eval_loss)
        put_total(out, "Eval loss before", axis_text(AXIS_NUMBER, curves->initial_eval_loss));
    if (curves->evaluated)
        put_total(out, "Eval loss", axis_text(AXIS_NUMBER, curves->eval_loss));
    if (curves->best_step > 0) {
        ShortText step;
        snprintf(step.text, sizeof step.text, "%" PRId64, curves->best_step);
        put_total(out, "Best eval loss", axis_text(AXIS_NUMBER, curves->best_loss));
        put_total(out, options->keep_best ? "Best step, kept" : "Best step", step);
    }
    if (last->epoch > 0)
        put_total(out, "Epochs", axis_text(AXIS_NUMBER, last->epoch));
    put_total(out, "Tokens trained", axis_text(AXIS_COUNT, (double)curves->tokens));
    put_total(out, "Time in steps", axis_text(AXIS_SECONDS, curves->seconds));
    put_total(out, "Peak memory", text_bytes(curves->peak_memory));
    fputs("</dl>\n", out);
}

static void put_plan_totals(FILE *out, const Plan *plan) {
    const PlanTotals *totals = &plan->totals;
    double parameters = (double)graph_parameter_count(&plan->model, false);
    double trainable = (double)graph_parameter_count(&plan->model, true);
    fprintf(out,
            "<p>The plan for %d rank%s in %s, with steps of %" PRId64 " × %d tokens</p>\n"
            "<dl class=\"totals\">\n",
            plan->options.ranks, plan->options.ranks == 1 ? "" : "s",
            type_name(plan->options.precision), plan->options.batch_rows, plan->options.length);
    put_total(out, "Parameters", axis_text(AXIS_COUNT, parameters));
    if (trainable < parameters)
        put_total(out, "Trainable", axis_text(AXIS_COUNT, trainable));
    put_total(out, "Memory of a rank", text_bytes(totals->memory_bytes));
    put_total(out, "Gathered a step", text_bytes(totals->gathered_bytes));
    put_total(out, "Reduced a step", text_bytes(totals->reduced_bytes));
    if (totals->copied_bytes > 0) {
        put_total(out, "Offloaded", text_bytes(plan->space_bytes[SPACE_OFFLOAD]));
        put_total(out, "Copied a step", text_bytes(totals->copied_bytes));
    }
    put_total(out, "A step, estimated", axis_text(AXIS_SECONDS, totals->seconds));
    fputs("</dl>\n", out);
}

static void put_option(FILE *out, const Option *option, const char *value) {
    fprintf(out, "<div><dt>--%s</dt><dd>", option->name);
    page_text(out, value);
    fputs("</dd></div>\n", out);
}

static void put_options(FILE *out, const Options *options) {
    fputs("<section id=\"options\">\n<h2>Options, as chosen</h2>\n<dl class=\"options\">\n", out);
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        const void *field = option_field(option, options);
        if (!option_is_recorded(option, options))
            continue;
        Names texts = option_texts(option, options);
        for (int32_t item = 0; item < texts.count; item++)
            put_option(out, option, texts.items[item]);
        if (option->kind == VALUE_BYTES && *(const int64_t *)field > 0)
            put_option(out, option, text_bytes(*(const int64_t *)field).text);
        else if (!option_holds_text(option))
            put_option(out, option, option_format_briefly(option, options).text);
    }
    fputs("</dl>\n</section>\n", out);
}

// They go in a comment, which no value can end, as JSON allows angle brackets to be escaped.
static Status store_options(FILE *out, const Options *options, Error *error) {
    json_t *object = options_to_json(options);
    if (!options_given(options, "memory-limit"))
        json_object_del(object, "memory_limit");
    char *text = object ? json_print(object, 0) : NULL;
    json_decref(object);
    if (!text)
        return FAIL_NO_MEMORY(error);
    fputs(OPTIONS_OPENING, out);
    for (const char *at = text; *at; at++) {
        if (*at == '<' || *at == '>')
            fprintf(out, "\\u%04x", (unsigned)*at);
        else
            fputc(*at, out);
    }
    fputs(" -->\n", out);
    free(text);
    return STATUS_OK;
}

static Status parse_options(const char *page, const char *path, Options *options, Error *error) {
    const char *begin = strstr(page, OPTIONS_OPENING);
    const char *end = begin ? strstr(begin + strlen(OPTIONS_OPENING), " -->") : NULL;
    if (!end)
        return FAIL(error, STATUS_BAD_INPUT, "%s does not record a run's options", path);
    begin += strlen(OPTIONS_OPENING);
    json_t *object = NULL;
    TRY(json_parse(begin, end - begin, path, 0, &object, error));
    Status status = options_from_json(options, object, error);
    json_decref(object);
    return status;
}

Status report_page_read_options(const char *path, Options *options, Error *error) {
    Pool pool = {0};
    char *page = NULL;
    int64_t size = 0;
    Status status = file_read_whole(&pool, path, LARGEST_PAGE, &page, &size, error);
    if (status == STATUS_OK)
        status = parse_options(page, path, options, error);
    pool_free(&pool);
    return status;
}

static bool is_within_input(const char *path, const Options *options) {
    const char *inputs[] = {options->model, options->tokenizer, options->config};
    for (int32_t index = 0; index < COUNT_OF(inputs); index++)
        if (inputs[index] && path_lies_within(path, inputs[index]))
            return true;
    return false;
}

// A run's report holds curves, which a plan's page lacks and a finished run never draws again.
Status report_page_refuse_runs_report(const char *path, Error *error) {
    char folder[PATH_MAX], report[PATH_MAX];
    path_parent(folder, path);
    TRY(path_join(report, folder, REPORT_NAME, error));
    if (path_lies_within(path, report) && folder_has(folder, "metrics.jsonl"))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is a run's report; write elsewhere, or give --overwrite", path);
    return STATUS_OK;
}

// Of all inputs, only data could be an earlier page.
static Status refuse_data(const char *path, const Names *data, Error *error) {
    for (int32_t index = 0; index < data->count; index++)
        if (path_lies_within(data->items[index], path))
            return FAIL(error, STATUS_BAD_INPUT, "%s is an input; write elsewhere", path);
    return STATUS_OK;
}

Status report_page_write(const char *path, const Options *options, const Plan *plan,
                         const Curves *curves, Error *error) {
    TRY(refuse_data(path, &options->data, error));
    TRY(refuse_data(path, &options->eval_data, error));
    if (!curves && !options->overwrite)
        TRY(report_page_refuse_runs_report(path, error));
    // A run's --overwrite is about the run; the user did not name this file.
    bool overwrite = !curves && options->overwrite && !is_within_input(path, options);
    Page page;
    TRY(page_begin(&page, PAGE_OF_ONE, options->model, error));
    if (curves) {
        put_run_totals(page.out, options, curves);
        curve_plots_draw(page.out, curves);
    }
    put_plan_totals(page.out, plan);
    Status status = plan_plots_draw(page.out, plan, error);
    put_options(page.out, options);
    if (status == STATUS_OK && curves)
        status = store_options(page.out, options, error);
    return page_end(&page, status, path, overwrite, error);
}
