// Hashes that are the same on every machine. Apart from text.h, as the CUDA module has no xxHash.
#pragma once

#include <stdint.h>
#include <string.h>
#include <xxhash.h>

static inline uint64_t hash_text(const char *text, uint64_t seed) {
    return XXH3_64bits_withSeed(text, strlen(text), seed);
}
