// The report command: reads runs' folders, which it neither locks nor changes, and compares them.
#include "cli/commands.h"
#include "cli/words.h"
#include "engine/resume.h"
#include "job/resume.h"
#include "report/comparison.h"
#include "report/page.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    Display display;
    const char *page; // its path
    bool overwrite;
    Pool pool;
    ComparedRun *runs;
    Options *run_options; // beside the runs
    int32_t count;
} Report;

static bool holds_metrics(const char *path) {
    RunFolder folder;
    return run_folder_name(&folder, path, IGNORED_ERROR) == STATUS_OK &&
           path_exists(folder.metrics);
}

static bool holds_runs(const char *path) {
    bool found = false;
    FolderWalk walk = {.folder = path};
    while (folder_next(&walk))
        found = found || holds_metrics(walk.path);
    return found;
}

// A checkpoint is two folders deep in its run.
static Status check_run(const char *path, Error *error) {
    char inner[PATH_MAX], outer[PATH_MAX];
    if (!realpath(path, inner))
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot open the run '%s'", path);
    if (holds_metrics(path))
        return STATUS_OK;
    for (int32_t depth = 0; depth < 2 && strcmp(inner, "/") != 0; depth++) {
        path_parent(outer, inner);
        if (holds_metrics(outer))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s is only a part of a run; give the run's folder, %s", path, outer);
        TRY(path_copy(inner, outer, error));
    }
    if (!path_is_folder(path))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is a file; give the folder of a run, and name the page with --out", path);
    if (holds_runs(path))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has no metrics.jsonl; for the runs in it, give %s%s*/", path, path,
                    text_ends_with(path, "/") ? "" : "/");
    return FAIL(error, STATUS_BAD_INPUT,
                "%s has no metrics.jsonl; give the folder that was train's --out", path);
}

static Status add_run(Report *report, const char *typed, Error *error) {
    char path[PATH_MAX];
    TRY(check_run(typed, error));
    TRY(path_trim(path, typed, error));
    for (const ComparedRun *run = report->runs; run < report->runs + report->count; run++)
        if (path_lies_within(path, run->path) && path_lies_within(run->path, path)) {
            display_line(&report->display, "%s is given twice, and is drawn once", run->path);
            return STATUS_OK;
        }
    if (report->count == COMPARISON_MAX_RUNS)
        return FAIL(error, STATUS_BAD_INPUT,
                    "a page can tell %d runs apart, and %s is one more; give fewer",
                    COMPARISON_MAX_RUNS, path);
    report->runs[report->count++].path = pool_copy_text(&report->pool, path);
    return POOL_STATUS(&report->pool, error);
}

// Even with --overwrite, nothing in a run's folder is replaced but a page, and nothing is put in
// the folders that the run moves and deletes.
static Status refuse_input(const char *page, const char *run, Error *error) {
    RunFolder folder;
    char parent[PATH_MAX];
    TRY(run_folder_name(&folder, run, error));
    TRY(path_copy(parent, page, error));
    for (char inner[PATH_MAX]; !path_exists(parent) && strchr(parent, '/');) {
        TRY(path_trim(inner, parent, error));
        path_parent(parent, inner);
    }
    bool is_input = path_lies_within(folder.metrics, page) ||
                    (path_lies_within(page, run) &&
                     page_check_place(page, PAGE_OF_ONE, false, IGNORED_ERROR) != STATUS_OK);
    if (is_input || path_lies_within(parent, folder.checkpoints) ||
        path_lies_within(parent, folder.model) || path_lies_within(parent, folder.adapter))
        return FAIL(error, STATUS_BAD_INPUT, "%s is a part of the run %s; give another --out", page,
                    run);
    return STATUS_OK;
}

static Status check_page(const Report *report, Error *error) {
    const char *page = report->page;
    if (path_is_folder(page) || text_ends_with(page, "/"))
        return FAIL(error, STATUS_BAD_INPUT, "%s is a folder; give --out a file such as runs.html",
                    page);
    for (int32_t index = 0; index < report->count; index++)
        TRY(refuse_input(page, report->runs[index].path, error));
    if (!report->overwrite)
        TRY(report_page_refuse_runs_report(page, error));
    return page_check_place(page, PAGE_OF_COMPARISON, report->overwrite, error);
}

static Status read_finished_options(const RunFolder *folder, Options *options, Error *error) {
    json_t *object = NULL;
    RunRecord record = {0};
    TRY(json_read_object(folder->finished, MANIFEST_MAX_BYTES, &object, error));
    Status status = run_record_read(&record, object, folder->finished, error);
    json_decref(object);
    *options = record.options;
    return status;
}

static Status read_saved_options(const RunFolder *folder, Options *options, Error *error) {
    SavedRun saved = {0};
    Status status = resume_peek(&(Options){.out = folder->out, .resume = "auto"}, &saved, error);
    *options = saved.record.options;
    saved.record.options = (Options){0};
    saved_run_close(&saved);
    return status;
}

static Status read_reported_options(const RunFolder *folder, Options *options, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder->out, REPORT_NAME, error));
    return report_page_read_options(path, options, error);
}

// Options that cannot be read stay unknown. While --overwrite is replacing a run, all that is saved
// is the earlier run's.
static Status find_options(const RunFolder *folder, ComparedRun *run, Options *options,
                           Error *error) {
    static Status (*const readers[])(const RunFolder *, Options *, Error *) = {
        read_finished_options, read_saved_options, read_reported_options};
    int32_t first = path_exists(folder->earlier_metrics) ? COUNT_OF(readers) - 1 : 0;
    for (int32_t index = first; index < COUNT_OF(readers) && !run->options; index++) {
        Status status = readers[index](folder, options, error);
        if (status == STATUS_NO_MEMORY)
            return status;
        if (status == STATUS_OK)
            run->options = options;
        else
            options_free(options);
    }
    return STATUS_OK;
}

static Status read_run(Report *report, int32_t index, Error *error) {
    ComparedRun *run = &report->runs[index];
    RunFolder folder;
    int64_t skipped = 0;
    TRY(run_folder_name(&folder, run->path, error));
    TRY(curves_read(&run->curves, folder.metrics, &skipped, error));
    if (run->curves.last.step == 0 && skipped > 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "no line of %s is a step, which is a JSON object that begins with \"step\"; "
                    "give the file as train wrote it",
                    folder.metrics);
    if (skipped > 0)
        display_line(&report->display,
                     "Left out %" PRId64 " line%s of %s: unfinished, damaged or out of order",
                     skipped, words_plural(skipped), folder.metrics);
    return find_options(&folder, run, &report->run_options[index], error);
}

static Status set_up(Report *report, const Options *options, Error *error) {
    TRY(options_check(options, error));
    int64_t most = size_min(options->runs.count, COMPARISON_MAX_RUNS);
    report->runs = POOL_NEW(&report->pool, ComparedRun, most);
    report->run_options = POOL_NEW(&report->pool, Options, most);
    TRY(POOL_STATUS(&report->pool, error));
    for (int32_t index = 0; index < options->runs.count; index++)
        TRY(add_run(report, options->runs.items[index], error));
    TRY(check_page(report, error));
    for (int32_t index = 0; index < report->count; index++) {
        progress_advance(&report->display.progress, "Reading runs", PROGRESS_ITEMS, index,
                         report->count);
        TRY(read_run(report, index, error));
    }
    return folder_create_parent(report->page, error);
}

int command_report(const Options *options) {
    Report report = {.page = options->out ? options->out : REPORT_NAME,
                     .overwrite = options->overwrite};
    display_open(&report.display, stdout);
    Error error;
    Status status = set_up(&report, options, &error);
    if (status == STATUS_OK)
        status = comparison_write(report.page, report.overwrite, report.runs, report.count, &error);
    if (status == STATUS_OK)
        display_line(&report.display, "The report is in %s", report.page);
    for (int32_t index = 0; index < report.count; index++) {
        curves_free(&report.runs[index].curves);
        options_free(&report.run_options[index]);
    }
    pool_free(&report.pool);
    return command_end(status, &report.display, &error);
}
