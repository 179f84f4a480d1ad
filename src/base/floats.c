// Converts between fp32 and the 16-bit types in portable C, since C11 has neither type.
#include "base/floats.h"

const char *type_name(DataType type) {
    return type == TYPE_FP32 ? "fp32" : type == TYPE_BF16 ? "bf16" : "fp16";
}

float fp16_to_float(uint16_t value) {
    uint32_t sign = (uint32_t)(value & 0x8000) << 16;
    uint32_t magnitude = value & 0x7fffU;
    if (magnitude >= 0x7c00)
        return float_from_bits(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x400)
        return float_from_bits(sign | float_bits((float)magnitude * 0x1p-24F));
    return float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
}

uint16_t fp16_from_float(float value) {
    uint32_t sign = float_bits(value) >> 16 & 0x8000;
    uint32_t magnitude = float_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00);
    if (magnitude >= float_bits(65520.0F))
        return (uint16_t)(sign | 0x7c00);
    if (magnitude < float_bits(0x1p-14F)) // subnormal: adding a half rounds to units of 2^-24
        return (uint16_t)(sign |
                          (float_bits(float_from_bits(magnitude) + 0.5F) - float_bits(0.5F)));
    return (uint16_t)(sign | (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

void floats_from_stored(float *values, const void *stored, DataType type, int64_t count) {
    if (type == TYPE_FP32) {
        memcpy(values, stored, (size_t)count * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        uint16_t value;
        memcpy(&value, (const char *)stored + 2 * i, sizeof value);
        values[i] = type == TYPE_BF16 ? bf16_to_float(value) : fp16_to_float(value);
    }
}

void floats_to_stored(void *stored, const float *values, DataType type, int64_t count) {
    if (type == TYPE_FP32) {
        memcpy(stored, values, (size_t)count * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        uint16_t value =
            type == TYPE_BF16 ? bf16_from_float(values[i]) : fp16_from_float(values[i]);
        memcpy((char *)stored + 2 * i, &value, sizeof value);
    }
}
