// The tokens at which a model stops generating, as its folder's files name them.
#pragma once

#include "model/source.h"

typedef ARRAY(int32_t) TokenList;

// Adds the ids in eos_token_id that the list lacks: generation_config.json's, then config.json's.
Status end_tokens_read(const Source *source, Pool *pool, TokenList *list, Error *error);

bool token_list_has(const TokenList *list, int32_t id);

// The token that a run put at the end of its texts.
typedef struct {
    bool known;
    int32_t id;
    const char *name; // if it is to become the tokenizer's eos_token; else NULL
} EndToken;

// Amends a folder that has copies of the source's files, so that its readers stop at `end`.
Status end_tokens_write(const Source *source, const char *folder, const EndToken *end,
                        Error *error);
