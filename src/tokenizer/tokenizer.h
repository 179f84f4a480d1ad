// Text to token ids and back: Hugging Face's tokenizer.json with BPE, or plain bytes.
#pragma once

#include "base/pool.h"

typedef struct {
    const char *path;           // a folder, a tokenizer.json, or "bytes" (0-255, end token 256)
    const char *end_token;      // its text; NULL for tokenizer_config.json's eos_token
    int32_t fallback_end_token; // the model's id, used if neither names one; -1 for none
    // As release 0.1.0 read the files: only tokenizer.json's added tokens, with their listed ids,
    // and its patterns in PCRE2's meaning. For resuming a run that was trained so.
    bool literally;
} TokenizerOptions;

// Never changes once loaded, so threads may share it.
typedef struct Tokenizer Tokenizer;

Status tokenizer_load(Tokenizer **tokenizer, const TokenizerOptions *options, Error *error);
void tokenizer_free(Tokenizer *tokenizer); // NULL is allowed

typedef struct {
    const int32_t *ids;
    int64_t count;
} Tokens;

int32_t tokenizer_end_token(const Tokenizer *tokenizer);

// The ids that the post-processor puts before a text: a BOS, or nothing.
Tokens tokenizer_prefix(const Tokenizer *tokenizer);

// Likewise, but nothing for a text that starts with them, as one from a chat template does.
Tokens tokenizer_missing_prefix(const Tokenizer *tokenizer, Tokens text);

// Lasts as long as the tokenizer. It has no NUL after it, and may start or end inside a character.
typedef struct {
    const char *bytes;
    int32_t size;
} TokenText;

// A token's bytes; none for an id that the tokenizer lacks. A text is its tokens' bytes end to end.
// `opens_text` is for its first token, and drops the space that some tokenizers put before a text.
TokenText tokenizer_decode(const Tokenizer *tokenizer, int32_t id, bool opens_text);

// Whether it is a marker, such as BOS or the end of a turn, rather than text.
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);

// A hash of all that decides the ids, got without building the tokenizer.
Status tokenizer_fingerprint(const TokenizerOptions *options, uint64_t *fingerprint, Error *error);

// One thread's scratch memory and cache of words.
typedef struct Encoder Encoder;

Status encoder_create(Encoder **encoder, const Tokenizer *tokenizer, Error *error);
void encoder_free(Encoder *encoder); // NULL is allowed

// The ids of valid UTF-8, with no BOS or end token added. They last until the next call.
Status encoder_encode(Encoder *encoder, const char *text, int64_t size, Tokens *tokens,
                      Error *error);

// Likewise for text that follows other text, and so must not get the space that some tokenizers put
// before a text.
Status encoder_continue(Encoder *encoder, const char *text, int64_t size, Tokens *tokens,
                        Error *error);

// A place from the character at `from` on where any text that starts like this one can be cut in
// two, for encoder_encode and encoder_continue, without changing its ids; 0 if none is known.
int64_t encoder_find_cut(Encoder *encoder, const char *text, int64_t size, int64_t from);
