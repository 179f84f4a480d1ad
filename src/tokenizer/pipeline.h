// The stages of a tokenizer.json that turn text into ids, in the order in which text passes them.
#pragma once

#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/pre_tokenizer.h"

typedef struct Pipeline {
    bool plain_bytes; // each byte is its own id, and the stages are not used
    AddedTokens added;
    Normalizer normalizer;
    PreTokenizer pre;
    Bpe bpe;
} Pipeline;
