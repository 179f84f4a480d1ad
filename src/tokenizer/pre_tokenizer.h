// The "pre_tokenizer" of a tokenizer.json, which splits text into words: by a list of patterns that
// ends with ByteLevel, by Metaspace, or not at all.
#pragma once

#include "base/size.h"
#include "tokenizer/normalizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

typedef struct {
    pcre2_code *code;
    bool jit;
} Pattern;

enum { MOST_SPLITS = 16 };

// Which pieces between added tokens get a mark before them, unless they start with one.
typedef enum { MARK_NEVER, MARK_FIRST, MARK_ALWAYS } MarkScheme;

typedef struct {
    Mark mark; // none if there is no Metaspace
    MarkScheme scheme;
    bool splits; // each mark starts a word
} Metaspace;

typedef struct {
    bool byte_level; // if not, only `metaspace` is used
    Metaspace metaspace;

    // Each splits every piece from the one before into its matches and what lies between.
    Pattern splits[MOST_SPLITS];
    int32_t split_count;
    int32_t prefix_before; // pieces get a leading space before this split, or -1 if they never do

    // Matches just after places where the words on each side do not depend on the other side.
    // Without code if that is not known of these splits.
    Pattern word_break;
} PreTokenizer;

// `pre` must be zeroed, and be freed whatever the result. See TokenizerOptions for `literally`.
Status pre_tokenizer_load(PreTokenizer *pre, Fields *root, bool literally);
void pre_tokenizer_free(PreTokenizer *pre);

// Finds the first match at or after `from`, or gives {size, size} if there is none.
Status pattern_find(const Pattern *pattern, pcre2_match_data *scratch, const char *text,
                    int64_t size, int64_t from, Range *match, Error *error);
