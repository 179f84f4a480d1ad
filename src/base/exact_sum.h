// A sum of floats that is exact, so neither the order of its terms nor their division among
// threads and ranks can change it. Two sums are joined by adding their words.
#pragma once

#include "base/floats.h"

#include <math.h>

enum { EXACT_SUM_BINS = 64, EXACT_SUM_WORDS = EXACT_SUM_BINS + 1 };

// Word b counts multiples of 2^(4b - 150), and has room for 2^36 terms. The last word counts the
// terms that were infinite or NaN.
typedef struct {
    int64_t words[EXACT_SUM_WORDS];
} ExactSum;

// What one term adds to a sum.
typedef struct {
    uint32_t word;
    int64_t amount;
} ExactTerm;

HOST_DEVICE static inline ExactTerm exact_term(float term) {
    uint32_t bits = float_bits(term);
    uint32_t exponent = bits >> 23 & 0xff;
    if (exponent == 0xff)
        return (ExactTerm){EXACT_SUM_BINS, 1};
    int64_t mantissa = (bits & 0x7fffff) | (exponent ? 0x800000 : 0);
    exponent += exponent == 0;
    int64_t amount = mantissa << (exponent % 4);
    return (ExactTerm){exponent / 4, bits >> 31 ? -amount : amount};
}

static inline void exact_sum_add(ExactSum *sum, float term) {
    ExactTerm exact = exact_term(term);
    sum->words[exact.word] += exact.amount;
}

static inline void exact_sum_join(ExactSum *sum, const ExactSum *other) {
    for (int word = 0; word < EXACT_SUM_WORDS; word++)
        sum->words[word] += other->words[word];
}

// Returns NaN if any term was not finite.
HOST_DEVICE static inline double exact_sum_value(const ExactSum *sum) {
    if (sum->words[EXACT_SUM_BINS])
        return NAN;
    double value = 0;
    for (int bin = 0; bin < EXACT_SUM_BINS; bin++)
        value += ldexp((double)sum->words[bin], 4 * bin - 150);
    return value;
}
