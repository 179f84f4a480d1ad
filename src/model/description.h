// A model's description: the files of its Hugging Face folder other than the weights that are
// trained.
#pragma once

#include "base/floats.h"
#include "graph/graph.h"
#include "model/end_tokens.h"

typedef struct {
    const char *folder;   // exists, and is empty
    const Source *source; // its config and generation_config.json
    const Graph *graph; // whose carried tensors the source's folder has; NULL if it has no weights
    // A folder with a tokenizer's files, a tokenizer's JSON file, or "bytes". NULL for the
    // source's, if it has one; "" for none.
    const char *tokenizer;
    Names new_tokens;          // as in TokenizerOptions
    const char *chat_template; // a text to replace the tokenizer's, or NULL
    const char *adapter;       // a folder whose end tokens count too, or NULL
    EndToken end_token;
    DataType type;         // of the weights
    bool scores;           // the model has a score head, whose classes the source's config names
    int32_t padding_token; // with that, as in ModelFacts
} DescriptionRequest;

// source_open can read the folder afterwards. Describing that source again gives the same files.
Status description_write(const DescriptionRequest *request, Error *error);
