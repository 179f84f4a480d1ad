// The tokenize command: opens the data as training would, then shows its rows or saves its tokens.
#include "cli/commands.h"
#include "cli/data_summary.h"
#include "cli/results.h"
#include "cli/row_view.h"
#include "cli/words.h"
#include "data/read/data_files.h"
#include "engine/inputs.h"
#include "engine/planning.h"
#include "format/npy.h"

#include <sys/stat.h>

typedef struct {
    Options *options;
    Display display;
    Inputs inputs;
    NpyFile out;
    Tokenizer *tokenizer; // for showing rows; may be NULL
} Job;

static bool is_same_file(const char *path, const char *other) {
    struct stat a;
    struct stat b;
    return stat(path, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static Status check_vacant(const Options *options, Error *error) {
    if (path_exists(options->out) && !options->overwrite)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--out %s exists; choose another name, or add --overwrite to replace it",
                    options->out);
    return STATUS_OK;
}

static Status check_source(const DataFile *file, const char *out, Error *error) {
    if (data_format_holds_examples(file->format))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s holds examples, whose bounds and masks a .npy file cannot keep; give it to "
                    "train as it is, which tokenises it once, or give --show N in place of --out",
                    file->path);
    if (is_same_file(file->path, out))
        return FAIL(error, STATUS_BAD_INPUT, "--out %s is one of the inputs; choose another name",
                    out);
    return STATUS_OK;
}

static Status check_out(const Options *options, Error *error) {
    DatasetOptions data = {
        .arguments = options->data.items,
        .argument_count = options->data.count,
        .option = "--data",
    };
    Pool pool = {0};
    DataFiles files;
    Status status = data_files_find(&pool, &files, &data, error);
    for (int32_t i = 0; i < files.list.count && status == STATUS_OK; i++)
        status = check_source(&files.list.items[i], options->out, error);
    pool_free(&pool);
    TRY(status);
    DataFormat format = DATA_TEXT;
    if (data_format_find(options->out, &format, error) != STATUS_OK || format != DATA_NPY ||
        path_is_folder(options->out))
        return FAIL(error, STATUS_BAD_INPUT, "--out %s must name a file that ends in .npy",
                    options->out);
    return check_vacant(options, error);
}

// Data that is ids already needs no tokenizer, but reads better with one that is at hand.
static void find_tokenizer(Job *job) {
    const Options *options = job->options;
    const char *path = options->tokenizer ? options->tokenizer : job->inputs.source.folder;
    TokenizerOptions wanted = {path, options->end_token, job->inputs.facts.eos_token, false};
    Error ignored;
    if (!path || tokenizer_load(&job->tokenizer, &wanted, &ignored) != STATUS_OK)
        display_line(&job->display, "Showing ids; for text, give a --tokenizer that fits them");
}

static Status set_up(Job *job, Error *error) {
    Options *options = job->options;
    Inputs *inputs = &job->inputs;
    TRY(options_check(options, error));
    if (options->out)
        TRY(check_out(options, error));
    TRY(inputs_open_config(inputs, error));
    if (options->out)
        TRY(npy_create(&job->out, options->out, (int32_t)inputs->facts.vocabulary, error));
    if (options->seq_len == AUTO)
        TRY(inputs_measure_examples(inputs, &options->seq_len, error));
    TRY(planning_settle_seq_len(options, &inputs->facts, error));
    return inputs_open_data(inputs, error);
}

static Status show_rows(Job *job, Error *error) {
    Dataset *data = job->inputs.data;
    data_summary_show(&job->display, "Data", data, job->options->seq_len, "");
    find_tokenizer(job);
    for (int64_t row = 0; row < size_min(job->options->show, dataset_facts(data).rows); row++) {
        RowTokens tokens;
        TRY(dataset_read_tokens(data, row, &tokens, error));
        TRY(row_view_print(row + 1, &tokens, job->tokenizer, error));
    }
    return report_flush(error);
}

// Each row of a stream starts with the token that ends the one before it.
static Status write_tokens(Job *job, Error *error) {
    DatasetFacts facts = dataset_facts(job->inputs.data);
    for (int64_t row = 0; row < facts.rows; row++) {
        RowTokens tokens;
        int32_t repeated = row > 0;
        TRY(dataset_read_tokens(job->inputs.data, row, &tokens, error));
        TRY(npy_append(&job->out, tokens.ids + repeated, tokens.count - repeated, error));
        progress_advance(&job->display.progress, "writing", PROGRESS_ITEMS, row + 1, facts.rows);
    }
    TRY(check_vacant(job->options, error)); // tokenising may have taken hours
    TRY(npy_commit(&job->out, error));
    display_line(&job->display, "Wrote %s tokens to %s", words_count(facts.targets + 1).text,
                 job->options->out);
    return STATUS_OK;
}

static Status work(Job *job, Error *error) {
    if (job->options->out)
        TRY(write_tokens(job, error));
    return job->options->show == AUTO ? STATUS_OK : show_rows(job, error);
}

int command_tokenize(Options *options) {
    World world = world_alone();
    Job job = {.options = options};
    display_open(&job.display, stderr);
    job.inputs = (Inputs){.world = &world, .options = options, .progress = &job.display.progress};

    Error error;
    int exit_status = EXIT_DONE;
    if (set_up(&job, &error) != STATUS_OK)
        exit_status = EXIT_BAD_INPUT;
    else if (work(&job, &error) != STATUS_OK)
        exit_status = EXIT_FAILED;
    display_clear(&job.display);
    if (exit_status != EXIT_DONE)
        command_print_error(&error);
    tokenizer_free(job.tokenizer);
    file_close(&job.out.file);
    inputs_close(&job.inputs);
    return exit_status;
}
