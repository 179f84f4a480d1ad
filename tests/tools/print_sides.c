// Prints each side of each row as a line of JSON, [ids, labels], or the error with status 2.
//
//     print_sides dpo|reward|classify TOKENIZER PADDING_TOKEN DATE CACHE_FOLDER DATA [templated]
#include "data/dataset.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROW_LENGTH = 1000, VOCABULARY = 1 << 16, ARGUMENTS = 7 };

static void print_list(const char *before, const int32_t *ids, int32_t count) {
    printf("%s[", before);
    for (int32_t i = 0; i < count; i++)
        printf(i > 0 ? ",%d" : "%d", ids[i] == NO_TARGET ? LABEL_IGNORED : ids[i]);
    putchar(']');
}

static Status print_rows(Pool *pool, Dataset *dataset, Error *error) {
    DatasetFacts facts = dataset_facts(dataset);
    Names classes = {0};
    if (facts.objective == OBJECTIVE_CLASSIFY) {
        TRY(classes_choose(pool, dataset_labels(dataset), &classes, error));
        TRY(dataset_set_classes(dataset, classes, error));
    }
    for (int64_t row = 0; row < facts.rows; row++)
        for (int32_t side = 0; side < objective_sides(facts.objective); side++) {
            RowTokens tokens;
            TRY(dataset_read_tokens(dataset, row, side, &tokens, error));
            print_list("[", tokens.ids, tokens.count);
            print_list(",", tokens.labels, tokens.shape.length + 1);
            puts("]");
        }
    return STATUS_OK;
}

int main(int count, const char **arguments) {
    if (count < ARGUMENTS)
        return 1;
    Helper helper = {0};
    DatasetOptions options = {
        .objective = strcmp(arguments[1], "dpo") == 0      ? OBJECTIVE_DPO
                     : strcmp(arguments[1], "reward") == 0 ? OBJECTIVE_REWARD
                                                           : OBJECTIVE_CLASSIFY,
        .tokenizer = {arguments[2], .fallback_end_token = -1},
        .padding_token = (int32_t)strtol(arguments[3], NULL, 10),
        .chat = {count > ARGUMENTS, .date = (int32_t)strtol(arguments[4], NULL, 10)},
        .cache_folder = arguments[5],
        .arguments = arguments + 6,
        .argument_count = 1,
        .option = "--data",
        .vocabulary = VOCABULARY,
        .row_length = ROW_LENGTH,
        .overlong = OVERLONG_ERROR,
        .threads = 1,
        .helper = &helper,
    };
    Error error;
    Pool pool = {0};
    Dataset *dataset = NULL;
    Status status = dataset_prepare(&options, NULL, &error);
    if (status == STATUS_OK)
        status = dataset_open(&dataset, &options, &error);
    if (status == STATUS_OK)
        status = print_rows(&pool, dataset, &error);
    dataset_close(dataset);
    pool_free(&pool);
    helper_close(&helper);
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", error.message);
    return status == STATUS_OK ? 0 : status == STATUS_BAD_INPUT ? 2 : 1;
}
