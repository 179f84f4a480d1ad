// Prints a row so that a person can see which of its tokens are trained.
#pragma once

#include "data/dataset.h"

// Prints each side. Without a tokenizer, it prints ids.
Status row_view_print(Dataset *data, int64_t row, const Tokenizer *tokenizer, Error *error);
