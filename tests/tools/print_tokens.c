// Prints the stream of tokens that training would see, one id a line, or the error with status 2.
//
//     print_tokens TOKENIZER END_TOKEN VOCABULARY THREADS CACHE_FOLDER DATA...
//
// An empty END_TOKEN leaves the choice to the tokenizer's files. No start token is added.
#include "data/dataset.h"

#include <stdio.h>
#include <stdlib.h>

enum { ROW_LENGTH = 1000, FIRST_DATA = 6 };

static Status print_rows(Dataset *dataset, Error *error) {
    for (int64_t row = 0; row < dataset_facts(dataset).rows; row++) {
        RowTokens tokens;
        TRY(dataset_read_tokens(dataset, row, 0, &tokens, error));
        for (int32_t i = row > 0; i < tokens.count; i++)
            printf("%d\n", tokens.ids[i]);
    }
    return STATUS_OK;
}

static Status print_tokens(const DatasetOptions *options, Error *error) {
    Dataset *dataset = NULL;
    TRY(dataset_prepare(options, NULL, error));
    TRY(dataset_open(&dataset, options, error));
    Status status = print_rows(dataset, error);
    dataset_close(dataset);
    return status;
}

int main(int count, const char **arguments) {
    if (count <= FIRST_DATA)
        return 1;
    DatasetOptions options = {
        .tokenizer = {arguments[1], *arguments[2] ? arguments[2] : NULL, .fallback_end_token = -1},
        .vocabulary = (int32_t)strtol(arguments[3], NULL, 10),
        .threads = (int32_t)strtol(arguments[4], NULL, 10),
        .cache_folder = arguments[5],
        .arguments = arguments + FIRST_DATA,
        .argument_count = count - FIRST_DATA,
        .option = "--data",
        .without_bos = true,
        .row_length = ROW_LENGTH,
    };
    Error error;
    Status status = print_tokens(&options, &error);
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", error.message);
    return status == STATUS_OK ? 0 : status == STATUS_BAD_INPUT ? 2 : 1;
}
