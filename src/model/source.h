// Turns what the user gave as --model into a config and a folder of files, fetching from the Hub
// only what is asked for.
#pragma once

#include "base/pool.h"
#include "base/progress.h"
#include "format/tokenizer_files.h"

#define CONFIG_FILE "config.json"
#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define GENERATION_FILE "generation_config.json"

// These are the files that a tokenizer may have: TOKENIZER_FILE first, and NULL last.
extern const char *const tokenizer_file_names[];

typedef struct {
    const char *name; // a folder, a config.json, a Hub name ("org/name[@revision]") or "gpt2"
    bool tokenizer;   // fetch the tokenizer's files, if the model has any
    bool weights;     // fetch the weights; a folder or Hub model without any is refused
    bool cache_only;  // never use the network: for the other ranks, once one has fetched
    bool no_retries;  // fail at once where the Hub does
    const Progress *progress;
} SourceRequest;

typedef struct {
    Pool pool;
    json_t *config;
    const char *config_name; // for messages: its path, or the name of a built-in shape
    // Holds tokenizer.json and the rest, if they exist and were asked for. NULL for a built-in
    // shape with nothing asked for, and for a config that is not named config.json.
    const char *folder;
    const char *name, *commit; // of a model from the Hub; else NULL
    bool has_weights;          // they were asked for, and `name` is not a lone config
} Source;

// The message contains "cannot reach" if the Hub is out of reach and the cache lacks the files.
// Several processes may do this at once: they share one download.
Status source_open(Source *source, const SourceRequest *request, Error *error);

// Opens it again for more of its files, which come from the same commit whatever the Hub has
// become. A zeroed source, or one of another name, is opened afresh.
Status source_reopen(Source *source, const SourceRequest *request, Error *error);

// Fetches only the tokenizer of the Hub's model `request->name`, which need have no config, and
// gives its folder in the cache. What looks like a mistyped path is refused.
Status source_fetch_tokenizer(Pool *pool, const SourceRequest *request, const char **folder,
                              Error *error);

bool source_is_checkpoint(const char *name); // whose config opens, but not its weights

void source_close(Source *source); // also of a zeroed one, or after a failure
