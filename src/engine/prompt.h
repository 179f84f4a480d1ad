// --prompt as ids, which begin as a training example's do.
#pragma once

#include "model/end_tokens.h"
#include "model/model.h"
#include "tokenizer/tokenizer.h"

// Closed when zeroed.
typedef struct {
    Pool pool;
    Tokenizer *tokenizer; // its own
    TokenList ids;
} Prompt;

// Refuses a text that the model cannot continue. Call prompt_close whatever the status.
Status prompt_open(Prompt *prompt, const char *text, TokenizerOptions tokenizer,
                   const ModelFacts *facts, Error *error);
void prompt_close(Prompt *prompt);

// The most positions that the model reads while it adds `new_tokens`. It never reads the last.
int64_t prompt_row_length(const Prompt *prompt, int64_t new_tokens, const ModelFacts *facts);
