// Finds each value's nearest level. The arithmetic is bitsandbytes', so ties fall as they do there.
#include "base/nf4.h"

#include "base/size.h"

#include <math.h>
#include <string.h>

static const float LEAST_SCALE = 1e-38F; // that is divided by

static float greatest_magnitude(const float values[NF4_BLOCK]) {
    enum { LANES = 8 }; // independent maxima, which the compiler can vectorise
    float greatest[LANES] = {0};
    for (int i = 0; i < NF4_BLOCK; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            greatest[lane] =
                fabsf(values[i + lane]) > greatest[lane] ? fabsf(values[i + lane]) : greatest[lane];
    for (int lane = 1; lane < LANES; lane++)
        greatest[0] = greatest[lane] > greatest[0] ? greatest[lane] : greatest[0];
    return greatest[0];
}

// A code is the number of midpoints between levels that lie below its value.
static void encode(Nf4Block *block, const float scaled[NF4_BLOCK]) {
    static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;
    int32_t codes[NF4_BLOCK];
    for (int i = 0; i < NF4_BLOCK; i++) {
        int32_t code = 0;
#pragma GCC unroll 16
        for (int level = 1; level < NF4_LEVEL_COUNT; level++)
            code += scaled[i] > (levels[level - 1] + levels[level]) / 2;
        codes[i] = code;
    }
    for (int64_t i = 0; i < NF4_BLOCK / 2; i++)
        block->codes[i] = (uint8_t)(codes[2 * i] << 4 | codes[2 * i + 1]);
}

void nf4_quantize(Nf4Block *blocks, const float *values, int64_t count) {
    for (Nf4Block *block = blocks; count > 0; block++, values += NF4_BLOCK, count -= NF4_BLOCK) {
        float scaled[NF4_BLOCK] = {0};
        memcpy(scaled, values, (size_t)size_min(count, NF4_BLOCK) * sizeof *values);
        block->scale = greatest_magnitude(scaled);
        float divisor = block->scale > LEAST_SCALE ? block->scale : LEAST_SCALE;
        // bitsandbytes multiplies a full block by the reciprocal, and divides a short one.
        for (int i = 0; count >= NF4_BLOCK && i < NF4_BLOCK; i++)
            scaled[i] *= 1 / divisor;
        for (int i = 0; count < NF4_BLOCK && i < count; i++)
            scaled[i] /= divisor;
        encode(block, scaled);
    }
}
