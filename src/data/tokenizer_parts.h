// What a loaded tokenizer is made of, in the order in which text passes through.
#pragma once

#include "data/added_tokens.h"
#include "data/bpe.h"
#include "data/decoder.h"
#include "data/pre_tokenizer.h"
#include "data/tokenizer.h"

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
