// A tiny model, rows for it, and checks of the library's statuses.
#pragma once

#include "support/check.h"
#include "support/data_folder.h"

#include <shardline.h>

enum { VOCABULARY = 50, WIDTH = 16, ROWS = 6, LENGTH = 8, TABLE_SIZE = VOCABULARY * WIDTH };

#define TABLE "transformer.wte.weight"

// As data_folder_enter, with the model's config in it, in "model".
int fixture_enter(void **state);

void check_call(sl_status status, sl_status expected, const char *words, const char *file,
                int line);

#define assert_done(call) check_call(call, SL_OK, "", __FILE__, __LINE__)
#define assert_refused(call, words) check_call(call, SL_BAD_INPUT, words, __FILE__, __LINE__)
#define assert_status(call, status, words) check_call(call, status, words, __FILE__, __LINE__)

// For that model with random weights, then each name and value up to a NULL.
sl_options *make_options(const char *const *pairs);
sl_trainer *make_trainer(const void *communicator, const char *const *pairs);
void assert_not_created(const void *communicator, const char *const *pairs, const char *words);
#define WITH(...) ((const char *const[]){__VA_ARGS__, NULL})

typedef struct {
    int64_t ids[ROWS * LENGTH];
} TokenRows;

TokenRows make_tokens(int32_t seed);
double step_on(sl_trainer *trainer, int32_t seed); // this rank's part of those; returns the loss
int64_t count_of(const sl_trainer *trainer, const char *name);

typedef struct {
    float values[TABLE_SIZE];
} Table;

Table read_table(sl_trainer *trainer);
void assert_same_tables(Table a, Table b); // to the bit
