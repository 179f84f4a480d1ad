// Cuts a stream of tokens into rows, or draws rows at random.
#include "data/dataset.h"

#include "base/random.h"
#include "base/size.h"
#include "data/data_files.h"
#include "data/token_cache.h"

#include <string.h>
#include <xxhash.h>

struct Dataset {
    Pool pool;
    DatasetFacts facts;
    int32_t row_length, vocabulary;
    uint64_t random_key;
    TokenStream stream;
    int64_t *ids; // one row's tokens, and the one after them
};

static bool is_random(const DatasetOptions *options) {
    return options->argument_count == 1 && strcmp(options->arguments[0], "random") == 0;
}

Status dataset_needs_tokenizer(const DatasetOptions *options, bool *needed, Error *error) {
    Pool pool = {0};
    DataFiles files = {0};
    Status status = is_random(options) ? STATUS_OK : data_files_find(&pool, &files, options, error);
    *needed = files.has_text;
    pool_free(&pool);
    return status;
}

Status dataset_prepare(const DatasetOptions *options, const Progress *progress, Error *error) {
    return is_random(options) ? STATUS_OK : token_cache_prepare(options, progress, error);
}

static Status open_rows(Dataset *dataset, const DatasetOptions *options, Error *error) {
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
        TRY(token_cache_open(&dataset->pool, options, &dataset->stream, &contents, error));
        facts->targets = dataset->stream.count - 1;
    }
    facts->rows = divide_up(facts->targets, options->row_length);
    facts->longest_row = (int32_t)size_min(facts->targets, options->row_length);
    facts->fingerprint =
        XXH3_64bits_withSeed(&facts->longest_row, sizeof facts->longest_row, contents);
    dataset->ids = POOL_NEW(&dataset->pool, int64_t, (int64_t)facts->longest_row + 1);
    return POOL_STATUS(&dataset->pool, error);
}

Status dataset_open(Dataset **dataset, const DatasetOptions *options, Error *error) {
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

void dataset_close(Dataset *dataset) {
    if (!dataset)
        return;
    token_stream_close(&dataset->stream);
    pool_free(&dataset->pool);
}

DatasetFacts dataset_facts(const Dataset *dataset) {
    return dataset->facts;
}

RowShape dataset_row_shape(const Dataset *dataset, int64_t row) {
    int64_t remaining = dataset->facts.targets - row * dataset->row_length;
    int32_t length = (int32_t)size_min(remaining, dataset->row_length);
    return (RowShape){.length = length, .targets = length};
}

static int64_t random_token(const Dataset *dataset, int64_t row, int64_t position) {
    RandomBlock block = random_block(dataset->random_key, (uint32_t)row, (uint32_t)(row >> 32),
                                     (uint32_t)position, 0);
    uint64_t bits = (uint64_t)block.words[1] << 32 | block.words[0];
    return (int64_t)(bits % (uint64_t)dataset->vocabulary);
}

Status dataset_read_row(Dataset *dataset, int64_t row, int32_t example, Slot *slots, Error *error) {
    int64_t length = dataset_row_shape(dataset, row).length;
    int64_t *ids = dataset->ids;
    if (dataset->facts.endless) {
        for (int64_t position = 0; position <= length; position++)
            ids[position] = random_token(dataset, row, position);
    } else {
        TRY(token_stream_read(&dataset->stream, row * dataset->row_length, length + 1, ids, error));
    }
    for (int32_t position = 0; position < length; position++)
        slots[position] =
            (Slot){(int32_t)ids[position], (int32_t)ids[position + 1], position, example};
    return STATUS_OK;
}
