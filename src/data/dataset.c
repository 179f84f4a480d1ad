// Cuts a stream of tokens into rows, draws rows at random, or takes each example as one.
#include "data/dataset.h"

#include "base/random.h"
#include "base/size.h"
#include "data/cache/cache_folder.h"
#include "data/cache/examples.h"
#include "data/cache/token_cache.h"
#include "data/cache/tokenize_examples.h"
#include "data/read/data_files.h"

#include <string.h>
#include <xxhash.h>

struct Dataset {
    Pool pool;
    DatasetFacts facts;
    int32_t row_length, vocabulary;
    uint64_t random_key;
    CachedTokens tokens;
    int32_t *ids; // one row of the stream, and the token after it
    Examples examples;
};

static bool is_random(const DatasetOptions *options) {
    return options->argument_count == 1 && strcmp(options->arguments[0], "random") == 0;
}

// A survey says which files the data has. The caller frees its pool, whatever the status.
typedef struct {
    Pool pool;
    DataFiles files; // none for random tokens
    bool examples;
} Survey;

static Status survey_names(Survey *survey, const DatasetOptions *options, Error *error) {
    *survey = (Survey){0};
    if (is_random(options))
        return STATUS_OK;
    TRY(data_files_find(&survey->pool, &survey->files, options, error));
    const DataFile *first = survey->files.list.items;
    survey->examples = data_format_holds_examples(first->format);
    for (const DataFile *file = first; file < first + survey->files.list.count; file++)
        if (data_format_holds_examples(file->format) != survey->examples)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: %s holds examples and %s is a stream of text or tokens, and the two "
                        "do not mix; name files of one kind",
                        options->option, (survey->examples ? first : file)->path,
                        (survey->examples ? file : first)->path);
    return STATUS_OK;
}

static Status survey_contents(Survey *survey, const DatasetOptions *options, Error *error) {
    TRY(survey_names(survey, options, error));
    DataFiles *files = &survey->files;
    return survey->examples ? examples_have_text(files, options->fields, &files->has_text, error)
                            : STATUS_OK;
}

Status dataset_holds_examples(const DatasetOptions *options, bool *examples, Error *error) {
    Survey survey;
    Status status = survey_names(&survey, options, error);
    *examples = survey.examples;
    pool_free(&survey.pool);
    return status;
}

Status dataset_needs_tokenizer(const DatasetOptions *options, bool *needed, Error *error) {
    Survey survey;
    Status status = survey_contents(&survey, options, error);
    *needed = survey.files.has_text;
    pool_free(&survey.pool);
    return status;
}

// Copies the options with the cache moved into the run's folder. `folder` receives its path.
static bool move_cache(const DatasetOptions *options, char folder[PATH_MAX],
                       DatasetOptions *moved) {
    *moved = *options;
    moved->cache_folder = folder;
    return options->excluded_folder && path_is_folder(options->excluded_folder) &&
           path_join(folder, options->excluded_folder, "token-cache", IGNORED_ERROR) == STATUS_OK &&
           strcmp(folder, options->cache_folder) != 0;
}

static Status open_in_cache(Dataset **dataset, const DatasetOptions *options, Error *error);

static bool is_prepared(const DatasetOptions *options) {
    Dataset *dataset = NULL;
    bool opens = path_is_folder(options->cache_folder) &&
                 open_in_cache(&dataset, options, IGNORED_ERROR) == STATUS_OK;
    dataset_close(dataset);
    return opens;
}

static Status fill_cache(const Survey *survey, const DatasetOptions *options,
                         const Progress *progress, Error *error) {
    cache_folder_protect(options);
    return survey->examples ? examples_prepare(&survey->files, options, progress, error)
                            : token_cache_prepare(options, progress, error);
}

static Status fill_either_cache(const Survey *survey, const DatasetOptions *options,
                                const Progress *progress, Error *error) {
    char folder[PATH_MAX];
    DatasetOptions moved;
    bool can_move = move_cache(options, folder, &moved);
    if (!can_move || !is_prepared(&moved)) {
        Status status = fill_cache(survey, options, progress, error);
        if (status != STATUS_FAILED)
            return status;
        if (!can_move) {
            error_prefix(error, "cannot fill the token cache, which XDG_CACHE_HOME can move");
            return status;
        }
        progress_note(progress, "%s; caching the tokens in %s", error->message, folder);
    }
    return fill_cache(survey, &moved, progress, error);
}

Status dataset_prepare(const DatasetOptions *options, const Progress *progress, Error *error) {
    Survey survey;
    Status status = survey_contents(&survey, options, error);
    const RecordFields *fields = &options->fields;
    if (status == STATUS_OK && !survey.examples &&
        (fields->text || fields->prompt || fields->completion))
        progress_note(progress,
                      "%s is read as a stream, so the named fields do not apply to it; files of "
                      "examples end in .jsonl, .json, .csv or .tsv",
                      options->option);
    if (status == STATUS_OK && !is_random(options))
        status = fill_either_cache(&survey, options, progress, error);
    pool_free(&survey.pool);
    return status;
}

static Status open_stream(Dataset *dataset, const DatasetOptions *options, Error *error) {
    DatasetFacts *facts = &dataset->facts;
    uint64_t contents = 0;
    dataset->row_length = options->row_length;
    dataset->vocabulary = options->vocabulary;
    facts->endless = is_random(options);
    if (facts->endless) {
        dataset->random_key = random_key(options->seed, RANDOM_TOKENS, 0);
        contents = dataset->random_key + (uint64_t)options->vocabulary;
        facts->targets = round_up(INT64_MAX / 2, options->row_length);
    } else {
        TRY(token_cache_open(&dataset->tokens, &dataset->pool, options, error));
        contents = dataset->tokens.hash;
        facts->targets = dataset->tokens.stream.count - 1;
    }
    facts->rows = divide_up(facts->targets, options->row_length);
    facts->longest_row = (int32_t)size_min(facts->targets, options->row_length);
    facts->fingerprint =
        XXH3_64bits_withSeed(&facts->longest_row, sizeof facts->longest_row, contents);
    dataset->ids = POOL_NEW(&dataset->pool, int32_t, (int64_t)facts->longest_row + 1);
    return POOL_STATUS(&dataset->pool, error);
}

static Status open_rows(Dataset *dataset, const DatasetOptions *options, Error *error) {
    Survey survey;
    Status status = survey_contents(&survey, options, error);
    if (status == STATUS_OK && survey.examples) {
        status = examples_open(&dataset->examples, &dataset->pool, &survey.files, options, error);
        dataset->facts = dataset->examples.facts;
    } else if (status == STATUS_OK) {
        status = open_stream(dataset, options, error);
    }
    pool_free(&survey.pool);
    return status;
}

static Status open_in_cache(Dataset **dataset, const DatasetOptions *options, Error *error) {
    Pool pool = {0};
    *dataset = POOL_NEW(&pool, Dataset, 1);
    if (!*dataset)
        return FAIL_NO_MEMORY(error);
    (*dataset)->pool = pool;
    Status status = open_rows(*dataset, options, error);
    if (status != STATUS_OK) {
        dataset_close(*dataset);
        *dataset = NULL;
    }
    return status;
}

Status dataset_open(Dataset **dataset, const DatasetOptions *options, Error *error) {
    char folder[PATH_MAX];
    DatasetOptions moved;
    if (!is_random(options) && move_cache(options, folder, &moved) && is_prepared(&moved))
        return open_in_cache(dataset, &moved, error);
    return open_in_cache(dataset, options, error);
}

void dataset_close(Dataset *dataset) {
    if (!dataset)
        return;
    token_cache_close(&dataset->tokens);
    examples_close(&dataset->examples);
    pool_free(&dataset->pool);
}

DatasetFacts dataset_facts(const Dataset *dataset) {
    return dataset->facts;
}

static RowShape stream_row_shape(const Dataset *dataset, int64_t row) {
    int64_t remaining = dataset->facts.targets - row * dataset->row_length;
    int32_t length = (int32_t)size_min(remaining, dataset->row_length);
    return (RowShape){.length = length, .targets = length};
}

Status dataset_row_shape(const Dataset *dataset, int64_t row, RowShape *shape, Error *error) {
    if (dataset->facts.examples)
        return examples_row_shape(&dataset->examples, row, shape, error);
    *shape = stream_row_shape(dataset, row);
    return STATUS_OK;
}

static int64_t random_token(const Dataset *dataset, int64_t row, int64_t position) {
    RandomBlock block = random_block(dataset->random_key, (uint32_t)row, (uint32_t)(row >> 32),
                                     (uint32_t)position, 0);
    uint64_t bits = (uint64_t)block.words[1] << 32 | block.words[0];
    return (int64_t)(bits % (uint64_t)dataset->vocabulary);
}

Status dataset_read_tokens(Dataset *dataset, int64_t row, RowTokens *tokens, Error *error) {
    if (dataset->facts.examples)
        return examples_read(&dataset->examples, row, tokens, error);
    RowShape shape = stream_row_shape(dataset, row);
    int32_t count = shape.length + 1;
    bool endless = dataset->facts.endless;
    if (!endless)
        TRY(token_cache_read(&dataset->tokens, row * dataset->row_length, count, dataset->ids,
                             error));
    for (int32_t i = 0; endless && i < count; i++)
        dataset->ids[i] = (int32_t)random_token(dataset, row, i);
    *tokens = (RowTokens){shape, count, dataset->ids, dataset->ids};
    return STATUS_OK;
}
