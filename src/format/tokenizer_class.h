// The classes that transformers loads a tokenizer with. The generic one obeys tokenizer.json. The
// others take only its vocabulary and merges, and rebuild the rest in their own way.
#pragma once

#include "format/json.h"

#define GENERIC_TOKENIZER_CLASS "PreTrainedTokenizerFast" // in transformers 4 and 5

enum { NAMED_TOKENS = 7 };
extern const char *const named_token_fields[NAMED_TOKENS]; // "bos_token" and the like, in order

typedef struct {
    const char *name;
    const char *defaults[NAMED_TOKENS]; // for those fields, where the settings lack them
    bool pads_left;
} TokenizerClass;

// Returns the class that AutoTokenizer takes, given tokenizer_config.json and config.json. Either
// may be NULL. The class's name may point into them.
TokenizerClass tokenizer_class_find(const json_t *settings, const json_t *model_config);

bool tokenizer_class_is(const TokenizerClass *class, const char *name); // with or without "Fast"

// Whether the class is known to give every text the ids that `tree`, a tokenizer.json, gives.
bool tokenizer_class_fits(const TokenizerClass *class, const json_t *tree, const json_t *settings);

// Whether the class is known to spell text in another alphabet than the tree's, and so to lose it.
bool tokenizer_class_garbles(const TokenizerClass *class, const json_t *tree);
