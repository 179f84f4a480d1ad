// What a loaded tokenizer is made of, in the order in which text passes through.
#pragma once

#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/decoder.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/tokenizer.h"

struct Tokenizer {
    Pool pool;
    int32_t end_token;
    bool plain_bytes; // each byte is its own id, and only the spellings are used
    AddedTokens added;
    Normalizer normalizer;
    PreTokenizer pre;
    Bpe bpe;
    Ids prefix;
    Spellings spellings;
};
