// How tokenizer.json spells bytes: as one visible character each, or as tokens like <0x0A>.
#pragma once

#include <stdint.h>

// Writes the bytes of a byte-level token and counts them; 0 if it is not spelt in that alphabet.
int32_t byte_alphabet_read(const char *token, char *bytes);

// The byte for which a token like <0x0A> stands; -1 for any other token.
int32_t fallback_byte(const char *token);
