// Stochastic rounding to bf16, which both devices do alike. Sixteen random bits are added below the
// last bit that is kept, and the rest is cut off, so the mean of the results is the value itself.
#pragma once

#include <stdint.h>

// What is rounded. These values decide a run's numbers: add to the end, never reorder.
typedef enum {
    ROUNDED_MASTER,
    ROUNDED_FIRST_MOMENT,
    ROUNDED_SECOND_MOMENT,
    ROUNDED_GRADIENT,
    ROUNDED_KIND_COUNT
} RoundedKind;

// Element i of an array has the random bits of number `first` + i under `key`.
typedef struct {
    uint32_t first, key;
} Noise;

// Replaces numbers, in a uint32_t or a vector of them, by their random bits. Philox for each
// element would cost more than the update itself. Every line here is a bijection and Philox shifts
// the numbers, so an element's bits are still uniform, and independent from one step to the next.
#define NOISE_FROM_NUMBERS(words, key)                                                             \
    do {                                                                                           \
        (words) = ((words) ^ (words) >> 16) * 0x7feb352dU ^ (key);                                 \
        (words) = ((words) ^ (words) >> 15) * 0x846ca68bU >> 16;                                   \
    } while (0)
