// The Unicode that tokenizers need. All text here is valid UTF-8.
#pragma once

#include "base/pool.h"

typedef struct {
    int32_t point, size;
} Character;

Character character_at(const char *text);
Character character_before(const char *text);

static inline bool starts_character(char byte) {
    return (byte & 0xc0) != 0x80;
}

bool is_white_space(int32_t point);
bool is_word_character(int32_t point); // \w, by Unicode's standard for regular expressions

// NFC leaves an inert character as it is, and joins it to nothing before it.
bool is_inert_in_nfc(int32_t point);

// A zeroed Normalized is ready for use.
typedef struct {
    Bytes text;
    ARRAY(int32_t) points;
} Normalized;

// Replaces out->text with the text in NFC. Returns false if memory ran out.
bool normalize_nfc(Pool *pool, const char *text, int32_t size, Normalized *out);
