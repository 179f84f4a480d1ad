// The three storage types for real numbers, and conversions that round to nearest even.
#pragma once

#include "base/portable.h"

#include <stdint.h>
#include <string.h>

typedef enum { TYPE_FP32, TYPE_BF16, TYPE_FP16 } DataType;

HOST_DEVICE static inline int64_t type_size(DataType type) {
    return type == TYPE_FP32 ? 4 : 2;
}

const char *type_name(DataType type); // "fp32"

HOST_DEVICE static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

HOST_DEVICE static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float bf16_to_float(uint16_t value) {
    return float_from_bits((uint32_t)value << 16);
}

static inline uint16_t bf16_from_float(float value) {
    uint32_t bits = float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40); // rounding could turn a NaN into infinity
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

float fp16_to_float(uint16_t value);
uint16_t fp16_from_float(float value);

// Both convert whole arrays. The stored side need not be aligned.
void floats_from_stored(float *values, const void *stored, DataType type, int64_t count);
void floats_to_stored(void *stored, const float *values, DataType type, int64_t count);
