// Turns text into token ids and back, by Hugging Face's tokenizer.json with BPE, or as plain bytes.
// It is written here because the tokenizers library has no C interface.
#pragma once

#include "base/pool.h"
#include "tokenizer/encoder.h"

#include <stdbool.h>

typedef struct {
    const char *path;           // a folder, a tokenizer.json, or "bytes" (0-255, end token 256)
    const char *end_token;      // its text; NULL for tokenizer_config.json's eos_token
    int32_t fallback_end_token; // the model's id, used if neither names one; -1 for none
    // Read the files as release 0.1.0 did, to resume a run that it began: take only
    // tokenizer.json's added tokens, with their listed ids, and its patterns in PCRE2's meaning.
    bool literally;
    Names new_tokens; // those of them that the vocabulary lacks are added: see tokenizer_files_add
} TokenizerOptions;

enum { BYTES_END_TOKEN = 256 };

bool tokenizer_is_plain_bytes(const TokenizerOptions *options);

// A tokenizer never changes once it is loaded, so threads may share it.
typedef struct Tokenizer Tokenizer;

Status tokenizer_load(Tokenizer **tokenizer, const TokenizerOptions *options, Error *error);
void tokenizer_free(Tokenizer *tokenizer); // NULL is allowed

// Each thread needs an encoder of its own, which the tokenizer must outlive.
Status tokenizer_new_encoder(const Tokenizer *tokenizer, Encoder **encoder, Error *error);

int32_t tokenizer_end_token(const Tokenizer *tokenizer);

// The ids, such as a BOS, that the post-processor puts before a text. There are none for a text
// that starts with them already, as one from a chat template does.
Tokens tokenizer_missing_prefix(const Tokenizer *tokenizer, Tokens text);

Tokens tokenizer_suffix(const Tokenizer *tokenizer); // those that it puts after a text

// It lasts as long as the tokenizer, has no NUL after it, and may start or end inside a character.
typedef struct {
    const char *bytes;
    int32_t size;
} TokenText;

// Returns a token's bytes in the middle of a text, or none for an id that the tokenizer lacks.
TokenText tokenizer_decode(const Tokenizer *tokenizer, int32_t id);

bool tokenizer_is_space(const Tokenizer *tokenizer, int32_t id); // nothing but ASCII white space

// Hashes all that decides the ids, without building the tokenizer.
Status tokenizer_fingerprint(const TokenizerOptions *options, uint64_t *fingerprint, Error *error);
