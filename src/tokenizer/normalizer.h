// The "normalizer" of a tokenizer.json: NFC, or the marks that Llama 2 writes for spaces.
#pragma once

#include "format/json.h"
#include "tokenizer/unicode.h"

// A character that stands for a space, usually U+2581. There is none when zeroed.
typedef struct {
    int32_t point, size;
    char bytes[4];
} Mark;

Mark field_mark(Fields *fields, const char *name);

// Replaces `out` with `first` and the text, with any `space` for each space. Fails without memory.
bool mark_spaces(Pool *pool, Mark first, Mark space, const char *text, int64_t size, Bytes *out);

// NFC never comes with marks.
typedef struct {
    bool nfc;
    Mark first, space;
} Normalizer;

// `normalizer` must be zeroed.
Status normalizer_load(Normalizer *normalizer, Fields *root, bool byte_level);

// Moves *text and *size to the result, which may lie in `scratch`. Text that `continues` other text
// gets no first mark. Returns false if memory ran out.
bool normalize(const Normalizer *normalizer, Pool *pool, Normalized *scratch, bool continues,
               const char **text, int64_t *size);
