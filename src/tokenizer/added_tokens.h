// A tokenizer's added tokens, such as <|endoftext|>, which are found in the text before it is
// split into words.
#pragma once

#include "base/size.h"
#include "format/tokenizer_files.h"
#include "tokenizer/normalizer.h"

typedef struct {
    const char *content; // as it is looked for
    int32_t size, id;
    bool special, single_word, strips_left, strips_right;
} AddedToken;

// The first set is looked for in the text as given, the second in what is left, once normalised.
typedef enum { ADDED_RAW, ADDED_NORMALIZED, ADDED_STAGES } AddedStage;

typedef struct {
    ARRAY(AddedToken) sets[ADDED_STAGES]; // each in byte order
    bool is_first_byte[ADDED_STAGES][256];
    bool is_last_byte[256];
    bool binds[256][256]; // a match may depend on these two bytes' staying side by side
    bool splits_special;  // special tokens are treated as ordinary text
} AddedTokens;

// `added` must be zeroed.
Status added_tokens_load(Pool *pool, AddedTokens *added, const TokenizerFiles *files,
                         const Normalizer *normalizer, Error *error);

// Zero a match before the first search.
typedef struct {
    Range before; // the ordinary text between the last match and this one
    int32_t id;
    int64_t end;         // of this match, with any white space that it takes
    int64_t search_from; // the end of this match without that white space
} AddedMatch;

// Finds the next match, leftmost and then longest. If none is left, `before` is the rest.
bool added_tokens_next(const AddedTokens *added, AddedStage stage, const char *text, int64_t size,
                       AddedMatch *match);
