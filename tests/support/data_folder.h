// A temporary working folder for a test, and data files to put in it.
#pragma once

#include "data/dataset.h"

// For cmocka_unit_test_setup_teardown: makes an empty folder the current one, and removes it.
int data_folder_enter(void **state);
int data_folder_leave(void **state);

// Both create the file's folders.
void write_text(const char *path, const char *text);
void write_counting_tokens(const char *path, int32_t first, int32_t count);

// With the bytes tokenizer, 1000 tokens, rows of 4, and "out" as the run's folder.
DatasetOptions data_options(const char *const *arguments);
#define DATA(...) data_options((const char *const[]){__VA_ARGS__, NULL})

Dataset *prepare_and_open(const DatasetOptions *options);
