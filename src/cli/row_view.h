// Prints a row so that a person can see which of its tokens are trained.
#pragma once

#include "data/dataset.h"

// `number` is from 1. Without a tokenizer, it prints ids.
Status row_view_print(int64_t number, const RowTokens *row, const Tokenizer *tokenizer,
                      Error *error);
