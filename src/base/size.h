// Arithmetic on 64-bit sizes and ranges.
#pragma once

#include "base/portable.h"

#include <stdbool.h>
#include <stdint.h>

#define COUNT_OF(array) ((int32_t)(sizeof(array) / sizeof((array)[0])))
#define KIB ((int64_t)1 << 10)
#define MIB ((int64_t)1 << 20)
#define GIB ((int64_t)1 << 30)

// Both return false on overflow. Use them for numbers that come from input.
static inline bool size_multiply(int64_t a, int64_t b, int64_t *product) {
    return !__builtin_mul_overflow(a, b, product);
}

static inline bool size_add(int64_t a, int64_t b, int64_t *sum) {
    return !__builtin_add_overflow(a, b, sum);
}

HOST_DEVICE static inline int64_t size_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

HOST_DEVICE static inline int64_t size_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

HOST_DEVICE static inline int64_t divide_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline int64_t round_up(int64_t value, int64_t multiple) {
    return divide_up(value, multiple) * multiple;
}

typedef struct {
    int64_t begin, end; // end is excluded
} Range;

static inline int64_t range_size(Range range) {
    return range.end - range.begin;
}

// The result has size 0 where the two do not meet.
static inline Range range_intersect(Range a, Range b) {
    int64_t begin = size_max(a.begin, b.begin);
    return (Range){begin, size_max(begin, size_min(a.end, b.end))};
}

static inline Range range_shift(Range range, int64_t distance) {
    return (Range){range.begin + distance, range.end + distance};
}
