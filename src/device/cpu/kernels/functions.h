// Elementary functions of vectors. They are short enough to inline, which keeps a kernel's other
// values in registers.
#pragma once

#include "device/cpu/kernels/vector.h"

// Computes e^x to within 2 units in the last place. It is 0 below -87.7 and infinite above 88.4.
INLINE Vector exponential(Vector x) {
    x = lesser(splat(89), greater(splat(-88), x));
    // x = n·ln 2 + r. Adding 1.5·2^23 rounds to an integer, and leaves n + 127 in the low bits.
    Vector shift = splat(0x1.8p23F + 127);
    Vector shifted = multiply_add(x, splat((float)M_LOG2E), shift);
    Vector n = shifted - shift;
    Vector r = multiply_add(n, splat(-0x1.62e4p-1F), x); // ln 2 in two parts; this one is exact
    r = multiply_add(n, splat(-0x1.7f7d1cp-20F), r);
    Vector series = multiply_add(r, splat(1.0F / 5040), splat(1.0F / 720));
    series = multiply_add(series, r, splat(1.0F / 120));
    series = multiply_add(series, r, splat(1.0F / 24));
    series = multiply_add(series, r, splat(1.0F / 6));
    series = multiply_add(series, r, splat(0.5F));
    series = multiply_add(series, r, splat(1));
    series = multiply_add(series, r, splat(1));
    return series * (Vector)((Words)shifted << 23);
}

// Computes 2^x for x below 127, to within 2 units in the last place. It is 0 below -126.5.
INLINE Vector power_of_two(Vector x) {
    x = greater(splat(-127), x);
    Vector shift = splat(0x1.8p23F + 127);
    Vector shifted = x + shift;
    Vector r = x - (shifted - shift);
    // These coefficients have the least greatest relative error between -1/2 and 1/2.
    Vector series = multiply_add(r, splat(1.32647272e-3F), splat(9.67151264e-3F));
    series = multiply_add(series, r, splat(5.55073374e-2F));
    series = multiply_add(series, r, splat(0.240222421F));
    series = multiply_add(series, r, splat(0.693146978F));
    series = multiply_add(series, r, splat(1));
    return series * (Vector)((Words)shifted << 23);
}

INLINE Vector sigmoid(Vector x) {
    return 1.0F / (1.0F + exponential(-x));
}

// Computes cap·tanh(x / cap). Near 0 the quotient would cancel, so Taylor's series serves there.
INLINE Vector soft_cap(Vector x, float cap) {
    Vector u = x * (1 / cap), square = u * u;
    Vector series = multiply_add(square, splat(62.0F / 2835), splat(-17.0F / 315));
    series = multiply_add(series, square, splat(2.0F / 15));
    series = multiply_add(series, square, splat(-1.0F / 3));
    return choose(square < 0.0625F, multiply_add(series * square, x, x),
                  cap - 2 * cap / (1.0F + exponential(u + u)));
}

// Gives soft_cap's slope from its result. It is 0 for -∞, which stands for a masked score.
INLINE Vector soft_cap_slope(Vector capped, float cap) {
    Vector ratio = capped * (1 / cap);
    return greater(splat(0), multiply_add(-ratio, ratio, splat(1)));
}

// The values must have room for whole vectors. A cap of 0 is none.
INLINE void soft_cap_all(float *values, int64_t count, float cap) {
    for (int64_t i = 0; cap > 0 && i < count; i += LANES)
        vector_put(values + i, soft_cap(vector_at(values + i), cap));
}

INLINE Vector unit_step(Vector x) {
    return choose(x > 0.0F, splat(1), splat(0));
}

// The standard normal distribution function, given bell = e^(-x²/2). This is formula 7.1.26 of
// Abramowitz and Stegun, which is off by less than 1e-7.
INLINE Vector normal_distribution(Vector x, Vector bell) {
    Vector t = 1.0F / multiply_add(greater(-x, x), splat(0.3275911F * (float)M_SQRT1_2), splat(1));
    Vector series = multiply_add(t, splat(1.061405429F), splat(-1.453152027F));
    series = multiply_add(series, t, splat(1.421413741F));
    series = multiply_add(series, t, splat(-0.284496736F));
    series = multiply_add(series, t, splat(0.254829592F));
    Vector tail = 0.5F * t * series * bell;
    return choose(x < 0.0F, tail, 1.0F - tail);
}
