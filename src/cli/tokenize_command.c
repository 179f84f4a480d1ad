// The tokenize command: opens the data as training would, then shows its rows or saves its tokens.
#include "cli/commands.h"
#include "cli/data_summary.h"
#include "cli/row_view.h"
#include "cli/words.h"
#include "data/examples_writer.h"
#include "data/read/data_files.h"
#include "format/npy.h"
#include "options/table.h"
#include "tokenizer/stamp.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

typedef struct {
    const Options *options;
    Display display;
    ModelFiles model;
    Datasets datasets;
    bool writes_rows; // as JSON Lines, to `out.file`
    NpyFile out;
    int64_t written;      // tokens
    Tokenizer *tokenizer; // for showing rows; may be NULL
} Tokenize;

static Dataset *data_of(const Tokenize *command) {
    return command->datasets.data.sources[0].dataset;
}

static bool is_same_file(const char *path, const char *other) {
    struct stat a, b;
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

static Status check_source(const char *path, const char *out, Error *error) {
    if (is_same_file(path, out))
        return FAIL(error, STATUS_BAD_INPUT, "--out %s is one of the inputs; choose another name",
                    out);
    return STATUS_OK;
}

static Status check_sources(Tokenize *command, const DataFiles *files, Error *error) {
    const char *out = command->options->out;
    for (int32_t i = 0; i < files->list.count; i++)
        TRY(check_source(files->list.items[i].path, out, error));
    const char *tokenizer = model_files_tokenizer(&command->model).path;
    if (!tokenizer)
        return STATUS_OK;
    char path[PATH_MAX];
    for (const char *const *name = tokenizer_file_names; *name; name++) {
        TRY(path_join(path, tokenizer, *name, error));
        TRY(check_source(path, out, error));
    }
    TRY(path_join(path, tokenizer, CONFIG_FILE, error));
    TRY(check_source(path, out, error));
    return check_source(tokenizer, out, error);
}

static bool ends_in(const char *path, const char *ending) {
    size_t size = strlen(path), wanted = strlen(ending);
    return size >= wanted && strcasecmp(path + size - wanted, ending) == 0;
}

static Status check_out(Tokenize *command, Error *error) {
    const Options *options = command->options;
    Pool pool = {0};
    DataFiles files = {0};
    Status status = datasets_find_files(&command->datasets, &pool, &files, error);
    if (status == STATUS_OK)
        status = check_sources(command, &files, error);
    command->writes_rows = files.examples;
    pool_free(&pool);
    TRY(status);
    const char *out = options->out;
    DataFormat format = DATA_TEXT;
    if (data_format_find(out, &format, error) != STATUS_OK || path_is_folder(out) ||
        format != (files.examples ? DATA_JSON : DATA_NPY) || ends_in(out, ".zst") ||
        ends_in(out, ".zstd"))
        return FAIL(error, STATUS_BAD_INPUT, "--out %s must name a file that ends in %s", out,
                    files.examples ? ".jsonl or .jsonl.gz, since --data holds examples, whose "
                                     "bounds and masks a .npy file cannot keep"
                                   : ".npy");
    return check_vacant(options, error);
}

// A link stays, and its target is replaced.
static Status create_out(Tokenize *command, Error *error) {
    const char *out = command->options->out;
    char real[PATH_MAX];
    TRY(check_out(command, error));
    if (command->writes_rows)
        return file_create_nameless(&command->out.file, realpath(out, real) ? real : out, error);
    return npy_create(&command->out, out, (int32_t)command->model.facts.vocabulary, error);
}

// Data that is ids already needs no tokenizer, but reads better with one that is at hand.
static void find_tokenizer(Tokenize *command) {
    TokenizerOptions wanted = model_files_tokenizer(&command->model);
    if (!wanted.path || tokenizer_load(&command->tokenizer, &wanted, IGNORED_ERROR) != STATUS_OK)
        display_line(&command->display, "Showing ids; for text, give a --tokenizer that fits them");
}

static Status set_up(Tokenize *command, const World *world, Error *error) {
    const Options *options = command->options;
    TRY(options_check(options, error));
    if (options->out && options->objective != OBJECTIVE_NEXT_TOKEN)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--out does not apply to --objective %s, since a file of ids keeps no pairs or "
                    "classes; give --show N, and train on the rows as they are",
                    option_format(option_named("objective"), options).text);
    TRY(model_files_open(&command->model, options, NULL, world, &command->display.progress, error));
    if (options->out)
        TRY(create_out(command, error));
    TRY(datasets_measure(&command->datasets, error));
    return datasets_open(&command->datasets, error);
}

static Status show_rows(Tokenize *command, Error *error) {
    Dataset *data = data_of(command);
    find_tokenizer(command);
    for (int64_t row = 0; row < size_min(command->options->show, dataset_facts(data).rows); row++)
        TRY(row_view_print(data, row, command->tokenizer, error));
    return result_flush(error);
}

// Each row of a stream starts with the token that ends the one before it.
static Status write_stream(Tokenize *command, Error *error) {
    DatasetFacts facts = dataset_facts(data_of(command));
    for (int64_t row = 0; row < facts.rows; row++) {
        RowTokens tokens;
        int32_t repeated = row > 0;
        TRY(dataset_read_tokens(data_of(command), row, 0, &tokens, error));
        TRY(npy_append(&command->out, tokens.ids + repeated, tokens.count - repeated, error));
        progress_advance(&command->display.progress, "writing", PROGRESS_ITEMS, row + 1,
                         facts.rows);
    }
    command->written = facts.targets + 1;
    return STATUS_OK;
}

static Status write_out(Tokenize *command, Error *error) {
    const char *out = command->options->out;
    Dataset *data = data_of(command);
    TokenizerOptions used = model_files_tokenizer(&command->model);
    TokenizerStamp stamp = {0};
    if (command->model.has_text || dataset_facts(data).origins.chats)
        TRY(tokenizer_stamp(&used, &stamp, error));
    snprintf(command->out.tokenizer, sizeof command->out.tokenizer, "%s", stamp.text);
    TRY(command->writes_rows
            ? examples_write(data, &command->out.file, ends_in(out, ".gz"), stamp.text,
                             &command->display.progress, &command->written, error)
            : write_stream(command, error));
    TRY(check_vacant(command->options, error)); // tokenising may have taken hours
    TRY(command->writes_rows ? file_commit(&command->out.file, error)
                             : npy_commit(&command->out, error));
    display_line(&command->display, "Wrote %s tokens to %s", words_count(command->written).text,
                 out);
    return STATUS_OK;
}

// Rows of ids do not say where a turn ends, so their run is told with --end-token.
static Status print_json(Tokenize *command, Error *error) {
    DatasetFacts facts = dataset_facts(data_of(command));
    TokenizerFiles files = {0};
    const char *end = NULL;
    if (facts.origins.chats &&
        tokenizer_files_open(&files, model_files_tokenizer(&command->model).path, false,
                             IGNORED_ERROR) == STATUS_OK)
        for (size_t i = 0; i < json_array_size(files.added); i++)
            if (json_id(json_object_get(json_array_get(files.added, i), "id")) ==
                facts.origins.turn_end)
                end = json_text(json_array_get(files.added, i), "content");
    json_t *result = json_pack("{sI sI sI ss?}", "rows", (json_int_t)facts.rows, "tokens",
                               (json_int_t)command->written, "targets", (json_int_t)facts.targets,
                               "end_token", end);
    tokenizer_files_close(&files);
    return result_print_json(result, error);
}

static Status work(Tokenize *command, Error *error) {
    const Options *options = command->options;
    if (command->writes_rows || options->show != AUTO)
        data_summary_show(&command->display, "Data", &command->datasets.data,
                          command->datasets.length, "", 0);
    if (options->out)
        TRY(write_out(command, error));
    if (options->json)
        return print_json(command, error);
    return options->show == AUTO ? STATUS_OK : show_rows(command, error);
}

int command_tokenize(const Options *options, const World *world) {
    Tokenize command = {.options = options, .datasets.model = &command.model};
    display_open(&command.display, stderr);
    Error error;
    int exit_status = set_up(&command, world, &error) != STATUS_OK ? EXIT_BAD_INPUT
                      : work(&command, &error) != STATUS_OK        ? EXIT_FAILED
                                                                   : EXIT_DONE;
    command_conclude(exit_status, &command.display, &error);
    tokenizer_free(command.tokenizer);
    file_close(&command.out.file);
    datasets_close(&command.datasets);
    model_files_close(&command.model);
    return exit_status;
}
